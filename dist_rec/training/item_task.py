"""Training and scoring an item model on users' histories."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.config import TrainConfig
from dist_rec.core.device_ragged import DeviceRagged, DeviceSets
from dist_rec.core.devices import copy_to_device, moved_to
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.profiles.measuring import measure_lifts
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.items import ITEM_METRICS
from dist_rec.evaluation.loop import score_users
from dist_rec.evaluation.scope import held_out_rows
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
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import Exclusions
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.storage.shards import Share, regrouped
from dist_rec.storage.storage import Location
from dist_rec.training.task import Task
from dist_rec.training.user_files import UserWriter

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
        self.sample = self.validation_sample(config.valid_sample) if config.valid_sample else self.everyone

    def first_users(self, most: int | None) -> Share:
        """Users are in hash order, so these are a random sample."""
        columns = self.model.user_columns
        return Share(self.data.shards("users"), columns, self.world.rank, self.world.size, most)

    def validation_sample(self, scored: int) -> Share:
        """The first users, as far as the one who has the `scored`-th validation case."""
        passed = 0
        for table in self.data.shards("users").read(HISTORY_COLUMNS):
            owners = self.targets.cases(table, "valid")["user"]
            if len(owners) >= scored:
                return self.first_users(passed + table["user"].index(owners[scored - 1]).as_py() + 1)
            scored -= len(owners)
            passed += len(table)
        return self.everyone

    @cached_property
    def for_visitors(self) -> Retriever:
        """It gives the list that the saved model gives an unknown user."""
        popular = [self.data.item_weights(recent=True), self.data.item_weights()]
        if "profiles" in self.data.manifest:
            return ByProfile(measure_lifts(self.data), *popular).of_users
        return by_popularity(popular)

    def engine(self, retriever: Retriever, users: UserStore) -> Engine:
        return Engine(with_visitors(retriever, self.for_visitors), users)

    @abstractmethod
    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        """Yield the model's engine over each block of this rank's cases of `split`."""

    def tally(self, split: str, quick: bool) -> Tally:
        tally = Tally(ITEM_METRICS)
        for block in score_users(self.engines(split, quick), split, self.targets):
            tally.add(block.values, block.users.numbers)
        return tally

    def described(self) -> dict[str, Any]:
        return {"scored_against": held_out_rows(self.data.manifest, self.targets)}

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
        for table in (self.sample if quick else self.everyone).in_order():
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

    def index(self) -> ShardedIndex:
        items = finite(self.model.item_matrix())
        return ShardedIndex(items.__getitem__, items.shape[1], Partition(len(items)))

    def retriever(self) -> Retriever:
        """Return the search of this model's items. Every rank must call it equally often."""
        return partial(self.nearest_items, self.index())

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
        return self.blocks(cases, self.scored_at_once)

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
        return self.resident_users(self.sample)

    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        share = self.sample if quick else self.everyone
        most_cases = self.data.manifest["positives"]["valid"] if self.targets.event_by_event else share.total
        is_small = min(self.config.valid_sample or most_cases, most_cases) <= _MOST_KEPT_USERS
        if quick and split == "valid" and is_small and not self.model.reranks:
            index = self.index()
            return (self.engine(partial(users.retrieve, index), users.store) for users in self._kept_sample)
        retriever = self.retriever()
        return (self.engine(retriever, users) for users in self.user_stores(share, split))

    def with_vectors(self, last_splits: list[str]) -> Iterator[tuple[pa.Table, dict[str, np.ndarray]]]:
        for table in self.blocks(self.everyone.in_order(), 1):
            vectors = {split: finite(self.encoder(table, split)()) for split in last_splits}
            yield table, {split: rows.float().cpu().numpy() for split, rows in vectors.items()}

    def saved_vectors(self) -> Computed:
        matrix = self.model.item_matrix()
        own = matrix[Partition(len(matrix), self.world.rank, self.world.size).own]
        return Computed(len(own), own.__getitem__)

    def saved_tolerances(self) -> dict[str, float | np.ndarray]:
        layout = self.model.vector_layout(self.model.config, self.model.sizes)
        tolerances = np.full(sum(layout.widths.values()), BIAS_TOLERANCE if self.model.scores_logits else 0.0)
        tolerances[layout.taste_columns] = _ROUNDING
        return {"vectors": tolerances}
