"""Choosing each query's best items on the device that holds their scores, without a sync.

`topk` breaks ties as it likes, so it is given int64 keys: the score in the high half, and the item's
number, reversed, in the low half. A higher key is then a higher score, or an equal score of an earlier item.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_host
from dist_rec.core.ragged import Ragged
from dist_rec.search.ranking import Ranking, without_padding

_LOW_HALF = 2**32 - 1
_MAGNITUDE = 2**31 - 1  # a float's bits without its sign
_FEW_SCORES = 2**11  # keys for all of them cost less than narrowing them down first


class Exclusions(NamedTuple):
    """Query `queries[i]` must not get item `items[i]`. The two broadcast, and a negative item is padding."""

    queries: Tensor
    items: Tensor


class TopK(NamedTuple):
    """[queries, k], best first. A short list is padded with item -1 and score -inf."""

    items: Tensor
    scores: Tensor

    @classmethod
    def of_keys(cls, keys: Tensor) -> "TopK":
        scores = _flip_negatives((keys >> 32).int()).view(torch.float32)
        items = _LOW_HALF - (keys & _LOW_HALF)
        return cls(items.masked_fill_(scores == -torch.inf, -1), scores)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        items, scores = copy_to_host(self.items, self.scores)
        return items, scores

    def ranking(self) -> Ranking:
        return without_padding(*self.arrays())


def best_keys(scores: Tensor, k: int, first_item: int = 0) -> Tensor:
    """The sorted keys of each row's `k` best columns, which are the items from `first_item` on."""
    rows, width = scores.shape
    size = math.isqrt(width // k)
    if size < 2 or scores.numel() <= _FEW_SCORES:
        return highest(_keys(scores, torch.arange(first_item, first_item + width, device=scores.device)), k)
    # The best k columns lie in the k groups with the best maxima, so most scores are read only once.
    groups = width // size
    maxima = scores[:, : groups * size].unflatten(1, (groups, size)).amax(2)
    chosen = _keys(maxima, torch.arange(groups, device=scores.device)).topk(k, sorted=False).indices
    members = chosen[:, :, None] * size + torch.arange(size, device=scores.device)
    ungrouped = torch.arange(groups * size, width, device=scores.device).expand(rows, -1)
    columns = torch.cat([members.flatten(1), ungrouped], 1)
    return highest(_keys(scores.gather(1, columns), columns + first_item), k)


def best_candidates(items: Tensor, scores: Tensor, k: int, excluded: Exclusions) -> TopK:
    """Of [queries, depth] candidates, the best `k` that are neither excluded nor padding (-1)."""
    items = items.long()
    ineligible = items < 0
    if excluded.items.numel():
        pairs = ((excluded.queries.long() << 32) + excluded.items).flatten().sort().values
        asked = (torch.arange(len(items), device=items.device)[:, None] << 32) + items
        ineligible |= pairs[torch.searchsorted(pairs, asked).clamp_(max=len(pairs) - 1)] == asked
    return TopK.of_keys(highest(_keys(scores.masked_fill(ineligible, -torch.inf), items.clamp(min=0)), k))


def best_of_few(items: np.ndarray, scores: np.ndarray, k: int, excluded: Ragged) -> TopK:
    """`best_candidates` in NumPy, whose calls cost less than torch's for a query or two on the host."""
    eligible = (items >= 0) & ~excluded.contains(np.arange(len(items))[:, None], items)
    scores = np.where(eligible, scores, np.float32(-np.inf))
    order = np.lexsort((items, -scores))[:, :k]
    parts = np.where(eligible, items, -1), scores
    return TopK(*(torch.from_numpy(np.take_along_axis(part, order, 1)) for part in parts))


def highest(keys: Tensor, k: int) -> Tensor:
    return keys.topk(min(k, keys.shape[1])).values


def _keys(scores: Tensor, items: Tensor) -> Tensor:
    bits = (scores.float() + 0.0).view(torch.int32)  # the sum turns -0.0 into 0.0, which it ties with
    return _flip_negatives(bits).long().mul_(2**32).add_(_LOW_HALF - items)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Makes the bits of floats sort as the floats do, and is its own inverse."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)
