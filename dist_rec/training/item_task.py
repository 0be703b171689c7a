"""Training and scoring an item model on users' histories."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple
from weakref import proxy

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.config import RunOptions, TrainConfig
from dist_rec.core.device_ragged import DeviceRagged, DeviceSets
from dist_rec.core.devices import copy_to_device, drawn_ahead, moved_to
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.items import DEPTH, ITEM_METRICS
from dist_rec.evaluation.loop import score_users
from dist_rec.evaluation.scope import held_out_rows, shortcuts
from dist_rec.evaluation.tally import Tally
from dist_rec.models.base import finite
from dist_rec.models.item_scoring import HistoryModel, ItemModel, VectorModel
from dist_rec.parallel.array_writing import Computed
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.world import World
from dist_rec.recommend.by_profile import ByProfile
from dist_rec.recommend.engine import Engine, Retriever, by_history
from dist_rec.recommend.user_store import UserStore
from dist_rec.recommend.visitors import by_popularity, with_visitors
from dist_rec.search.calibration import EXACT
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import Exclusions
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.search.shortlist_index import is_worth_an_index
from dist_rec.storage.shards import ROW_GROUP, Share, regrouped
from dist_rec.storage.storage import Location
from dist_rec.training.case_counts import CaseCounts
from dist_rec.training.item_index import ItemIndex
from dist_rec.training.task import Task
from dist_rec.training.user_files import UserWriter

_MOST_SCORED_CASES = 2**17  # of a split that is scored whole
_SAMPLED_CASES = 2**15  # of a larger one
_MOST_KEPT_USERS = 2**15  # of a validation sample that stays on the device between epochs
# Every new row moves every item's trend a little. So small a change of a logit moves the odds by 0.5%.
BIAS_TOLERANCE = 0.005
_ROUNDING = 1e-6  # a product of matrices rounds by the shape of its block


class ItemTask(Task):
    goal = "ndcg"
    model: ItemModel

    def __init__(self, model: ItemModel, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        self.everyone = self.first_users(None)
        self.training = self.first_users(data.user_span)
        self._case_counts = cache(partial(CaseCounts, data, world=world))
        self._samples: dict[tuple[str, int, bool], Share] = {}
        # For each split, how its latest scores were made cheaper.
        self.scoring: dict[str, dict[str, Any]] = {}

    def first_users(self, most: int | None) -> Share:
        """Users are in hash order, so these are a random sample of those who have a training row."""
        columns = self.model.user_columns
        return Share(self.data.shards("users"), columns, self.world.rank, self.world.size, most)

    def validation_sample(self, cases: int) -> Share:
        """Return the first users who have that many validation cases. Every rank calls this."""
        return self._sample("valid", cases, is_stratified=False)

    def scored_users(self, split: str, quick: bool) -> Share:
        """Return those whose cases of `split` are scored: everyone, or a sample if there are very many."""
        if quick and self.config.valid_sample:
            return self.validation_sample(self.config.valid_sample)
        is_large = self._most_cases(split) > _MOST_SCORED_CASES
        if is_large and self._case_counts(split, True).users_with(_MOST_SCORED_CASES + 1):
            return self._sample(split, _SAMPLED_CASES, is_stratified=True)
        return self.everyone

    def _most_cases(self, split: str) -> int:
        positives = self.data.manifest["positives"][split]
        return positives if self.targets.event_by_event else min(positives, self.everyone.total)

    def _sample(self, split: str, cases: int, is_stratified: bool) -> Share:
        """A share keeps the rows that it has read, so each is made once."""
        if cases > self._most_cases(split):
            return self.everyone
        key = split, cases, is_stratified
        if key not in self._samples:
            self._samples[key] = self.everyone
            if users := self._case_counts(split, is_stratified).users_with(cases):
                self._samples[key] = Share(users, self.everyone.columns, self.world.rank, self.world.size)
        return self._samples[key]

    @cached_property
    def for_visitors(self) -> Retriever:
        """It gives the list that the saved model gives an unknown user."""
        popular = [self.data.item_weights(recent=True), self.data.item_weights()]
        if self.lifts is not None:
            return ByProfile(ProfileLifts(self.lifts), *popular).of_users
        return by_popularity(popular)

    def engine(self, retriever: Retriever, users: UserStore) -> Engine:
        return Engine(with_visitors(retriever, self.for_visitors), users)

    @abstractmethod
    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        """Yield the model's engine over each block of this rank's cases of `split`."""

    def tally(self, split: str, quick: bool) -> Tally:
        tally = Tally(ITEM_METRICS)
        self.scoring.pop(split, None)
        if (users := self.scored_users(split, quick).total) < self.everyone.total:
            self.scoring[split] = {"sampled_users": users, "users": self.everyone.total}
        for block in score_users(self.engines(split, quick), split, self.targets):
            tally.add(block.values, block.users.numbers)
        return tally

    def described(self) -> dict[str, Any]:
        said = " ".join([held_out_rows(self.data.manifest, self.targets), *shortcuts(self.scoring)])
        return {"scored_against": said} | ({"scoring": dict(self.scoring)} if self.scoring else {})

    def validation(self) -> dict[str, Any]:
        record = super().validation()
        return record | self.scoring.pop("valid", {})

    def saved_tables(self) -> dict[str, Iterator[pa.Table]]:
        return {}

    def save_arrays(self, draft: Location) -> None:
        super().save_arrays(draft)
        is_held_out = not (self.data.is_refit or self.is_update)
        scored = [split for split in ("valid", "test") if is_held_out and self.data.scorable(split)]
        last_splits = sorted({self.data.query_rows.last_split(use) for use in (None, *scored)})
        fitted_through = "train" if is_held_out else "test"
        writer = UserWriter(draft / "users", self.model, self.world, last_splits, fitted_through)
        if self.model.stores_user_vectors:
            writer.write(self.with_vectors(last_splits))
        elif not (self.increment and writer.append(self.increment)):
            writer.write((table, {}) for table in self.everyone.in_order())

    def with_vectors(self, last_splits: list[str]) -> Iterator[tuple[pa.Table, dict[str, np.ndarray]]]:
        """Yield this rank's users, with their vectors as they are read up to each of the `last_splits`."""
        raise NotImplementedError


class HistoryTask(ItemTask):
    model: HistoryModel

    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        retriever = by_history(self.model)
        last_split = self.data.query_rows.last_split(split)
        for table in self.scored_users(split, quick).in_order():
            if len(users := self.targets.cases(table, split)):
                yield self.engine(retriever, UserStore.of(users, last_split, split))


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
