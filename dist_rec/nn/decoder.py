"""The two heads' layers, targets (equations 7 and 8) and errors (equations 9 and 10)."""

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.nn.bags import ItemBags


def nce_targets(counts: np.ndarray, users: int, form: str, root: float) -> Tensor:
    """The optimum of the NCE objective (equations 4 to 6) for a positive of each item."""
    seen = np.maximum(counts, 1).astype(np.float64)
    targets = np.log(counts.sum() / seen) if form == "paper" else np.log(users / seen**root).clip(min=0)
    return torch.from_numpy(targets).float()


class Head(nn.Module):
    def __init__(self, dim: int, items: int, layers: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(dim, dim), nn.ReLU()) if layers == 2 else nn.Identity()
        self.out = nn.Linear(dim, items)

    def forward(self, fused: Tensor, positives: ItemBags, targets: Tensor) -> Tensor:
        """Each user's distance from the row that holds `targets` at their positives and 0 elsewhere."""
        residual = self.out(self.hidden(fused)).float()
        residual.view(-1).index_add_(0, positives.places(residual.shape[1]), targets, alpha=-1)
        return torch.linalg.vector_norm(residual, dim=1)

    def queries(self, fused: Tensor) -> Tensor:
        return nn.functional.pad(self.hidden(fused), (0, 1), value=1.0)

    def item_matrix(self) -> Tensor:
        return torch.cat([self.out.weight, self.out.bias.unsqueeze(1)], dim=1)
