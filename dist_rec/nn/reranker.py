"""The second stage of a search: small networks that correct the first stage's score of each candidate."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.core.devices import Values, copy_to_device
from dist_rec.core.errors import Diverged
from dist_rec.core.ragged import Ragged

MEMBERS = 4  # networks that are fitted apart and averaged, since validation lists are often few
_HIDDEN = 32
_MOST_DEVIATIONS = 6  # a feature is held within these, since the network has seen nothing beyond
_BLOCK_ROWS = 1024  # candidates whose hidden layer stays in a CPU's cache
_DEVICE_BLOCK_ROWS = 2**19


def on_host(values: Values) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def beside(other: Values, values: Values) -> Values:
    """Return float32 `values` in the form of `other`: as an array, or as a tensor on its device."""
    if isinstance(other, np.ndarray):
        return on_host(values)
    return copy_to_device(other.device, values)[0] if isinstance(values, np.ndarray) else values


class Candidates(NamedTuple):
    """The candidates of a block of queries. The arrays have a row for each of `items.values`."""

    items: Ragged
    scores: np.ndarray  # the first stage's
    features: Values  # those of many queries stay on a GPU


class Correction(nn.Module):
    """One of the networks. It starts at 0."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1, bias=False)
        self.hidden = nn.Linear(features, _HIDDEN)
        self.last = nn.Linear(_HIDDEN, 1, bias=False)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.last.weight)

    def forward(self, standardised: Tensor) -> Tensor:
        return (self.linear(standardised) + self.last(nn.functional.silu(self.hidden(standardised))))[..., 0]


class Reranker(nn.Module):
    """It is fitted on validation rows, apart from the loop. Until then it changes no score."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.zeros(features))
        self.scales = nn.Parameter(torch.zeros(features))  # 0 for a feature that never varied
        self.members = nn.ModuleList(Correction(features) for _ in range(MEMBERS))
        self.requires_grad_(False)

    def reset(self, seed: int) -> None:
        """Make it blank again, so that a fit does not depend on an earlier one."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.load_state_dict(Reranker(len(self.means)).state_dict())

    def shrink(self, factor: float) -> None:
        """Scale its correction."""
        for name, weight in self.members.named_parameters():
            if "hidden" not in name:
                weight.mul_(factor)

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.means).mul_(self.scales).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def forward(self, scores: Tensor, features: Tensor) -> Tensor:
        standardised = self.standardised(features)
        return scores + sum(member(standardised) for member in self.members) / len(self.members)

    def folded(self) -> "FoldedReranker":
        """Return its present weights as one network on the host."""
        weights = {name: weight.detach().cpu().double().numpy() for name, weight in self.named_parameters()}

        def joined(name: str) -> np.ndarray:
            return np.concatenate([weights[f"members.{member}.{name}"] for member in range(MEMBERS)])

        scales = weights["scales"]
        # silu(x) is h + h * tanh(h) for h = x / 2. The first term is linear, and joins the linear layer.
        hidden = joined("hidden.weight").T * scales[:, None] / 2
        bias = joined("hidden.bias") / 2
        output = joined("last.weight").ravel() / MEMBERS
        linear = joined("linear.weight").mean(0) * scales + hidden @ output
        limits = _MOST_DEVIATIONS / np.where(scales > 0, scales, np.inf)
        arrays = weights["means"], -limits, limits, hidden, bias, output, linear, bias @ output
        return FoldedReranker(*(np.array(array, np.float32, order="C") for array in arrays))


class FoldedReranker(NamedTuple):
    """A `Reranker` for inference, with its members side by side and the features' scales in their weights."""

    means: np.ndarray  # they stay apart, since folding them in would lose digits of a nearly constant feature
    lowest: np.ndarray
    highest: np.ndarray
    hidden: np.ndarray
    bias: np.ndarray
    output: np.ndarray
    linear: np.ndarray
    constant: np.ndarray

    def __call__(self, scores: np.ndarray, features: Values) -> np.ndarray:
        """It runs where the features are."""
        weights: Any = self
        library: Any = np
        step = _BLOCK_ROWS
        if isinstance(features, Tensor):
            weights = weights._make(copy_to_device(features.device, *self))
            library = torch
            step = _DEVICE_BLOCK_ROWS
        corrected = scores + self.constant
        for start in range(0, len(scores), step):
            rows = slice(start, start + step)
            centred = features[rows] - weights.means
            library.minimum(centred, weights.highest, out=centred)
            library.maximum(centred, weights.lowest, out=centred)
            halves = centred @ weights.hidden
            halves += weights.bias
            halves *= library.tanh(halves)
            corrected[rows] += on_host(halves @ weights.output + centred @ weights.linear)
        if not np.isfinite(corrected).all():
            raise Diverged("the model's scores are NaN or infinite; try a lower lr")
        return corrected
