"""Training and scoring an item model that has vectors: its searches, its index, and their saving."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import proxy

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.config import RunOptions
from dist_rec.core.device_ragged import DeviceRagged, DeviceSets
from dist_rec.core.devices import copy_to_device, drawn_ahead, moved_to
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.evaluation.items import DEPTH
from dist_rec.models.base import finite
from dist_rec.models.item_scoring import VectorModel
from dist_rec.parallel.array_writing import Computed
from dist_rec.parallel.partition import Partition
from dist_rec.recommend.engine import Engine, Retriever
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.calibration import EXACT
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import Exclusions
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.search.shortlist_index import is_worth_an_index
from dist_rec.storage.shards import ROW_GROUP, Share, regrouped
from dist_rec.storage.storage import Location
from dist_rec.training.item_index import ItemIndex
from dist_rec.training.item_task import ItemTask

_MOST_KEPT_USERS = 2**15  # of a validation sample that stays on the device between epochs
# Every new row moves every item's trend a little. So small a change of a logit moves the odds by 0.5%.
BIAS_TOLERANCE = 0.005
_ROUNDING = 1e-6  # a product of matrices rounds by the shape of its block


class ResidentUsers(NamedTuple):
    """A block of validation users that stays on the device, so that an epoch's validation copies nothing."""

    store: UserStore
    encode: Callable[[], Tensor]  # their vectors under the model's present weights
    excluded: Exclusions
    wanted: DeviceSets

    def retrieve(
        self, index: ShardedIndex, users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask
    ) -> Ranking:
        """With `index` bound, this is a retriever for the one search that scoring makes: of all the users."""
        assert len(rows) == len(self.store) and allowed is None
        return index.top_k(finite(self.encode()), k, self.excluded).ranking()


class VectorTask(ItemTask):
    model: VectorModel

    def batch(self, rows: pa.Table, rng: np.random.Generator | None) -> Any:
        return self.model.batch(self.data.histories(rows), rng)

    @property
    def scored_at_once(self) -> int:
        """Users. A GPU needs many to be kept busy."""
        return 2**10 if self.world.device.type == "cpu" else 2**13

    def blocks(self, tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
        return regrouped(tables, rows)

    def encoder(self, users: pa.Table, last_split: str) -> Callable[[], Tensor]:
        """Encodes these users, read up to `last_split`. Their batches are copied to the device only once."""
        model = self.model
        size = max(128, self.config.batch_size // self.world.size)
        slices = (users.slice(start, size) for start in range(0, len(users), size))
        blocks = [model.rows_read(Histories.from_table(block), last_split) for block in slices]
        if last_split != self.data.last_split or self.targets.event_by_event:
            return lambda: torch.cat([model.new_queries(block) for block in blocks])
        batches = [moved_to(self.world.device, model.batch(block, None)) for block in blocks]
        return lambda: torch.cat([model.queries(batch) for batch in batches])

    def own_items(self) -> tuple[Callable[[slice], Tensor], Partition]:
        """Return what gives the vectors of a range of this rank's items, and which items those are."""
        items = self.model.item_matrix()
        return items.__getitem__, Partition(len(items))

    @cached_property
    def vector_width(self) -> int:
        return sum(self.model.vector_layout(self.model.config, self.model.sizes).widths.values())

    @property
    def search_depth(self) -> int:
        """The items that the search finds for a list that is scored."""
        return DEPTH

    @cached_property
    def item_index(self) -> ItemIndex | None:
        """Only a large catalogue has one."""
        if not is_worth_an_index(self.model.sizes.items, self.vector_width):
            return None
        return ItemIndex(proxy(self))  # a circle would keep the model in memory beside its refit

    def index(self, scored: str | None = None) -> ShardedIndex:
        """Return the index of the present weights, which on a GPU is exact. Every rank calls this.

        For the lists that a split is `scored` on, an approximate one has the recall of a saved model's.
        """
        if self.item_index is None or self.world.device.type != "cpu":
            vectors, partition = self.own_items()
            return ShardedIndex(lambda rows: finite(vectors(rows)), self.vector_width, partition, keep=True)
        if scored is None:
            return self.item_index.current()
        length, recall = self.item_index.calibration(RunOptions.recall).chosen(RunOptions.recall)
        if length != EXACT:
            self.scoring.setdefault(scored, {}).update(shortlist=length, recall=recall)
        return self.item_index.current().with_length(length)

    def validation(self) -> dict[str, Any]:
        record = super().validation()
        if self.item_index:
            self.item_index.forget()  # the next epoch needs the memory
        return record

    def retriever(self, index: ShardedIndex) -> Retriever:
        """Return the search of this model's items. Every rank must call it equally often."""
        return partial(self.nearest_items, index)

    def nearest_items(
        self, index: ShardedIndex, users: UserStore, rows: np.ndarray, k: int, excluded: Ragged, allowed: Mask
    ) -> Ranking:
        assert users.vectors is not None and allowed is None
        arrays = users.vectors[rows], excluded.owners, excluded.values
        queries, *hidden = copy_to_device(self.world.device, *arrays)
        return index.top_k(queries, k, Exclusions(*hidden)).ranking()

    def held_out_blocks(self, share: Share, split: str) -> Iterator[pa.Table]:
        """Yield the cases of `split`."""
        cases = (self.targets.cases(table, split) for table in share.in_order())
        next_block = drawn_ahead(cases, self.world.device, 1 + self.scored_at_once // ROW_GROUP)
        return self.blocks(next_block, self.scored_at_once)

    def user_stores(self, share: Share, split: str) -> Iterator[UserStore]:
        """Yield the cases of `split`, with the vectors that score them."""
        last_split = self.data.query_rows.last_split(split)
        for table in self.held_out_blocks(share, split):
            vectors = finite(self.encoder(table, last_split)()).cpu().numpy()
            yield UserStore.of(table, last_split, split, vectors)

    def resident_users(self, share: Share, only_new: bool = False) -> list[ResidentUsers]:
        targets = replace(self.targets, seen="hide") if only_new else self.targets
        device = self.world.device
        last_split = self.data.query_rows.last_split("valid")
        blocks = []
        for table in self.held_out_blocks(share, "valid"):
            store = UserStore.of(table.select(HISTORY_COLUMNS), last_split, "valid")
            hidden = targets.hidden(store.stored, "valid")
            excluded = Exclusions(*copy_to_device(device, hidden.owners, hidden.values))
            wanted = DeviceSets(DeviceRagged.of(targets.wanted(store.stored, "valid"), device))
            blocks.append(ResidentUsers(store, self.encoder(table, last_split), excluded, wanted))
        return blocks

    @cached_property
    def _kept_sample(self) -> list[ResidentUsers]:
        return self.resident_users(self.scored_users("valid", quick=True))

    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        share = self.scored_users(split, quick)
        most_cases = self.data.manifest["positives"]["valid"] if self.targets.event_by_event else share.total
        is_small = min(self.config.valid_sample or most_cases, most_cases) <= _MOST_KEPT_USERS
        index = self.index(scored=split)
        if quick and split == "valid" and is_small and not self.model.reranks:
            return (self.engine(partial(users.retrieve, index), users.store) for users in self._kept_sample)
        retriever = self.retriever(index)
        return (self.engine(retriever, users) for users in self.user_stores(share, split))

    def with_vectors(self, last_splits: list[str]) -> Iterator[tuple[pa.Table, dict[str, np.ndarray]]]:
        for table in self.blocks(self.everyone.in_order(), 1):
            vectors = {split: finite(self.encoder(table, split)()) for split in last_splits}
            yield table, {split: rows.float().cpu().numpy() for split, rows in vectors.items()}

    def save_arrays(self, draft: Location) -> None:
        super().save_arrays(draft)
        if self.item_index:
            self.item_index.save(draft)

    def saved_vectors(self) -> Computed:
        matrix = self.model.item_matrix()
        own = matrix[Partition(len(matrix), self.world.rank, self.world.size).own]
        return Computed(len(own), own.__getitem__)

    def saved_tolerances(self) -> dict[str, float | np.ndarray]:
        layout = self.model.vector_layout(self.model.config, self.model.sizes)
        tolerances = np.full(sum(layout.widths.values()), BIAS_TOLERANCE if self.model.scores_logits else 0.0)
        tolerances[layout.taste_columns] = _ROUNDING
        return {"vectors": tolerances}
