"""Top-k. The higher score wins, and of equal scores the lower item number.

Arrays on the host go through the heap of `kernels/top_k.py`. Tensors stay on their device, without a sync.
`topk` breaks ties as it likes, so it is given int64 keys: the score in the high half, and the item's
number, reversed, in the low half. A higher key is then a higher score, or an equal score of an earlier item.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device, copy_to_host
from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import HAS_NUMBA
from dist_rec.search.ranking import Mask, Ranking, without_padding

NO_MASK = np.zeros(0, bool)  # what the kernels take for None
_LOW_HALF = 2**32 - 1
_MAGNITUDE = 2**31 - 1  # a float's bits without its sign
_FEW_SCORES = 2**11  # keys for all of them cost less than narrowing them down first


class Exclusions(NamedTuple):
    """Query `queries[i]` must not get item `items[i]`. The two broadcast, and a negative item is padding."""

    queries: Tensor
    items: Tensor

    def lists(self, count: int) -> Ragged:
        """Return the items of each of so many queries, on the host."""
        owners, items = (part.flatten().long().cpu().numpy() for part in torch.broadcast_tensors(*self))
        is_real = items >= 0
        owners = owners[is_real]
        return Ragged.from_lengths(items[is_real][owners.argsort()], np.bincount(owners, minlength=count))


class TopK(NamedTuple):
    """[queries, k], best first. A short list is padded with item -1 and score -inf."""

    items: Tensor
    scores: Tensor

    @classmethod
    def of_keys(cls, keys: Tensor) -> "TopK":
        scores = _flip_negatives((keys >> 32).int()).view(torch.float32)
        items = _LOW_HALF - (keys & _LOW_HALF)
        return cls(items.masked_fill_(scores == -torch.inf, -1), scores)

    @classmethod
    def merged(cls, lists: list["TopK"], k: int) -> "TopK":
        keys = [_keys(scores, items.clamp(min=0)) for items, scores in lists]
        return cls.of_keys(highest(torch.cat(keys, 1), k))

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        items, scores = copy_to_host(self.items, self.scores)
        return items, scores

    def ranking(self) -> Ranking:
        return without_padding(*self.arrays())


def best_listed(
    candidates: Ragged, scores: np.ndarray, k: int, excluded: Ragged | None = None, allowed: Mask = None
) -> Ranking:
    """Return the best `k` of each list. `scores` runs parallel to the candidates, of which -1 is padding."""
    from dist_rec.kernels.top_k import best_of_lists

    if excluded is None:
        exclusions = np.zeros(0, np.int64), np.zeros(len(candidates.offsets), np.int64)
    else:
        exclusions = sorted_exclusions(excluded)
    # These are copies, since Numba would compile again for each read-only or strided array.
    lists = candidates.values.astype(np.int64), candidates.offsets.astype(np.int64), scores.astype(np.float32)
    mask = NO_MASK if allowed is None else allowed.copy()
    items, offsets, best = best_of_lists(lists, k, mask, *exclusions)
    return Ranking(Ragged(items, offsets), best)


def best_scored(
    scores: np.ndarray | Tensor, k: int, excluded: Ragged | None = None, allowed: Mask = None
) -> Ranking:
    """Return the best `k` columns of each row of [queries, items] scores, which it may overwrite."""
    rows, count = scores.shape
    if (allowed is not None and len(allowed) < count) or (excluded is not None and len(excluded) != rows):
        raise ValueError(f"the mask or the exclusions do not fit {rows} x {count} scores")
    excluded = Ragged.empty(rows) if excluded is None else excluded
    if HAS_NUMBA and (isinstance(scores, np.ndarray) or scores.is_cpu):
        from dist_rec.kernels.top_k import empty_heaps, offer_tile, sorted_lists

        heaps = empty_heaps(rows, min(k, count))
        mask = NO_MASK if allowed is None else allowed[:count].copy()
        tile = np.ascontiguousarray(scores if isinstance(scores, np.ndarray) else scores.numpy(), np.float32)
        offer_tile(tile, np.arange(count), mask, *sorted_exclusions(excluded), *heaps)
        items, offsets, best = sorted_lists(*heaps)
        return Ranking(Ragged(items, offsets), best)
    scores = torch.as_tensor(scores)
    excluded = excluded.where(excluded.values < count)
    denied = NO_MASK if allowed is None else ~allowed[:count]
    owners, hidden, is_denied = copy_to_device(scores.device, excluded.owners, excluded.values, denied)
    scores.index_put_((owners, hidden), scores.new_full((), -torch.inf))
    if allowed is not None:
        scores.masked_fill_(is_denied.bool(), -torch.inf)
    return TopK.of_keys(best_keys(scores, k)).ranking()


def sorted_exclusions(excluded: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, with each list in ascending order, and the offsets."""
    offsets = excluded.offsets.astype(np.int64)
    if len(offsets) == 2:
        return np.sort(excluded.values.astype(np.int64)), offsets
    return np.sort((excluded.owners << 32) + excluded.values) & _LOW_HALF, offsets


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


def highest(keys: Tensor, k: int) -> Tensor:
    return keys.topk(min(k, keys.shape[1])).values


def _keys(scores: Tensor, items: Tensor) -> Tensor:
    bits = (scores.float() + 0.0).view(torch.int32)  # the sum turns -0.0 into 0.0, which it ties with
    return _flip_negatives(bits).long().mul_(2**32).add_(_LOW_HALF - items)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Makes the bits of floats sort as the floats do, and is its own inverse."""
    return bits ^ ((bits >> 31) & _MAGNITUDE)
