"""Exact search of items that are too many for one device: each block is searched, and the lists merged."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.core.devices import copy_to_device, has_room
from dist_rec.core.ragged import Ragged
from dist_rec.parallel.partition import Partition
from dist_rec.search.part_scores import part_scores
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import Exclusions, TopK
from dist_rec.search.torch_index import TorchIndex, in_blocks

_BLOCK_CELLS = 2**26
_KEPT_HOST_BLOCKS = 2
_STREAMED_QUERIES = 2**15  # that share one copy of the items to the device


class ShardedIndex:
    """Each rank searches its own items for the queries of all ranks, so all must call at the same time.

    `block` gives the vectors of some of this rank's items. With `keep` they are worked out once, if
    there is room. Otherwise only one block is on the device at a time.
    """

    def __init__(
        self, block: Callable[[slice], Tensor], width: int, partition: Partition, keep: bool = False
    ) -> None:
        self._block = block
        self._partition = partition
        self._slices = list(partition.own_blocks(max(1, _BLOCK_CELLS // width)))
        self._kept: list[Tensor] = []
        if len(self._slices) == 1 or (keep and self._has_room(4 * partition.own_count * width)):
            self._keep()

    def _keep(self) -> None:
        """A GPU scores every listed item against each block, so it does far less work with just one."""
        if len(self._slices) < 2 or (like := self._block(slice(0, 0))).is_cpu:
            self._kept = list(map(self._block, self._slices))
            return
        whole = like.new_empty(self._partition.own_count, like.shape[1])
        for rows in self._slices:
            whole[rows] = self._block(rows)
        self._slices = [slice(0, len(whole))]
        self._kept = [whole]

    def _has_room(self, size: int) -> bool:
        device = self._block(slice(0, 0)).device
        return len(self._slices) <= _KEPT_HOST_BLOCKS if device.type == "cpu" else has_room(device, size)

    def _blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Each with the number of its first item."""
        for number, rows in enumerate(self._slices):
            items = self._kept[number] if self._kept else self._block(rows)
            yield self._partition.own.start + rows.start, items

    def top_k(self, queries: Tensor, k: int, excluded: Exclusions) -> TopK:
        """[queries, min(k, items)] results for this rank's queries."""
        partition = self._partition
        if partition.ranks == 1 and len(self._kept) == 1:
            return TorchIndex(self._kept[0]).top_k(queries, k, excluded)
        k = min(k, partition.rows)
        lengths = partition.lengths(queries)
        everyones = partition.joined(queries, lengths)
        owners, hidden = (part.flatten().long() for part in torch.broadcast_tensors(*excluded))
        owners, hidden = partition.joined(
            torch.stack([owners + sum(lengths[: partition.rank]), hidden], dim=1)
        ).T
        best = TopK(
            owners.new_full((len(everyones), k), -1), everyones.new_full((len(everyones), k), -torch.inf)
        )
        for first, items in self._blocks():
            inside = torch.where(hidden < first + len(items), hidden - first, -1)
            found = TorchIndex(items).top_k(everyones, k, Exclusions(owners, inside))
            best = TopK.merged(
                [best, TopK(torch.where(found.items < 0, -1, found.items + first), found.scores)], k
            )
        expected = [len(queries)] * partition.ranks
        received = (partition.send(part, lengths, expected).split(expected) for part in best)
        return TopK.merged(list(map(TopK, *received)), k)

    def part_scores(self, queries: Tensor, listed: Tensor, widths: list[int]) -> Tensor:
        """[queries, listed, parts]: each listed item's score, split by ranges of columns. Padding gets 0."""
        partition = self._partition
        if partition.ranks == 1:
            return self._own_part_scores(queries, listed, widths)
        # Each rank is asked only for its own items. Padding goes to one more, which does not exist.
        owners, order = torch.where(listed < 0, partition.ranks, partition.owners(listed)).sort(
            dim=1, stable=True
        )
        places = torch.arange(listed.shape[1], device=listed.device) - torch.searchsorted(owners, owners)
        places.masked_fill_(owners == partition.ranks, 0)
        most = int(partition.largest(F.pad(places.flatten(), (0, 1)).max()[None])) + 1
        rows = torch.arange(len(listed), device=listed.device)[:, None]
        asking = listed.new_full((partition.ranks + 1, len(listed), most), -1)
        asking[owners, rows, places] = listed.gather(1, order)
        lengths = partition.lengths(queries)
        own = [len(queries)] * partition.ranks
        asked = partition.send(asking[:-1].flatten(0, 1), own, lengths)
        answers = self._own_part_scores(partition.joined(queries, lengths), asked, widths)
        answered = F.pad(partition.send(answers, lengths, own), (0, 0, 0, 0, 0, len(queries)))
        scores = answered.new_empty(*listed.shape, len(widths))
        scores[rows, order] = answered[owners * len(queries) + rows, places]
        return scores

    def _own_part_scores(self, queries: Tensor, listed: Tensor, widths: list[int]) -> Tensor:
        scores = queries.new_zeros(*listed.shape, len(widths))
        for first, items in self._blocks():
            rows = torch.where(listed < first + len(items), listed - first, -1)
            scores += part_scores(queries, items, rows, widths)
        return scores


class StreamedIndex:
    """The items stay on the host. Each search copies the allowed ones to the device, a shard at a time."""

    def __init__(self, items: Tensor, device: torch.device) -> None:
        self._items = items
        self._device = device

    def search(self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        count, width = self._items.shape
        numbers = np.arange(count) if allowed is None else np.flatnonzero(allowed[:count])
        if not len(numbers):
            return Ranking.in_order(Ragged.empty(len(queries)))

        def shard(rows: slice) -> Tensor:
            return self._items[rows if allowed is None else torch.from_numpy(numbers[rows])].to(self._device)

        shards = ShardedIndex(shard, width, Partition(len(numbers)))

        def search_block(block: np.ndarray, hidden: Ragged) -> TopK:
            places = np.searchsorted(numbers, hidden.values).clip(max=len(numbers) - 1)
            places[numbers[places] != hidden.values] = -1
            rows, *pairs = copy_to_device(self._device, block, hidden.owners, places)
            return shards.top_k(rows, k, Exclusions(*pairs))

        found = in_blocks(search_block, _STREAMED_QUERIES, queries, excluded)
        return Ranking(found.items.with_values(numbers[found.items.values]), found.scores)
