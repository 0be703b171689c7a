"""The scores of listed items, split by the parts of the vectors."""

import numpy as np
import torch
from torch import Tensor

from dist_rec.kernels.compiled import HAS_NUMBA

_BLOCK_QUERIES = 256


def part_scores(queries: Tensor, items: Tensor, listed: Tensor, widths: list[int]) -> Tensor:
    """Return [queries, listed, parts]. A negative entry of `listed` is padding, and gets 0."""
    if queries.is_cpu and HAS_NUMBA:
        from dist_rec.kernels.top_k import part_products

        arrays = [
            tensor.detach().contiguous().numpy() for tensor in (queries, items, listed.long().flatten())
        ]
        offsets = np.arange(len(listed) + 1) * listed.shape[1]
        scores = part_products(*arrays, offsets, np.cumsum([0, *widths]))
        return torch.from_numpy(scores).view(*listed.shape, len(widths))
    of_part = torch.block_diag(*(queries.new_ones(width, 1) for width in widths))
    blocks = zip(queries.split(_BLOCK_QUERIES), listed.clamp(min=0).split(_BLOCK_QUERIES), strict=True)
    parts = [torch.embedding(items, some) @ (block[:, :, None] * of_part) for block, some in blocks]
    return torch.cat(parts) * (listed >= 0)[:, :, None]
