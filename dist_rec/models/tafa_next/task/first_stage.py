"""The steps and the blend of `tafa_next`'s vectors, on one rank or with its item tables sharded."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.config import TrainConfig
from dist_rec.core.devices import copy_to_device, moved_to
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Model, finite
from dist_rec.models.tafa_next.batch import Step
from dist_rec.models.tafa_next.counted_data import CountedData
from dist_rec.models.tafa_next.feed import Block, Feed, bytes_of_a_row
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.rows import RatingScale
from dist_rec.models.tafa_next.statistics import ItemTables, catalogue_vectors, measure
from dist_rec.models.tafa_next.task import warm_start
from dist_rec.parallel.array_writing import Computed
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowGradient, RowTable, SampledRows, ShardedRows
from dist_rec.parallel.world import World
from dist_rec.training.blending import Judged, shared_blend
from dist_rec.training.checkpoints import Sharding
from dist_rec.training.increment import Increment
from dist_rec.training.resident import ResidentShare
from dist_rec.training.vector_task import BIAS_TOLERANCE, ResidentUsers, VectorTask

_SHORTLIST = 128  # items of each user that the blend is fitted on
_BLEND_USERS = 4096
_LEAST_POPULARITY = 0.05  # it must order the items for a user without any
MOST_UNVALIDATED_EPOCHS = 4
# With fewer users, a GPU ends a step before the host has sent the next.
_FULL_BATCH = {"cpu": 256, "cuda": 8192}


class FirstStageTask(VectorTask):
    model: TafaNext

    def __init__(
        self,
        model: TafaNext,
        data: TrainingData,
        config: TrainConfig,
        world: World,
        earlier: TafaNext | None = None,
        increment: Increment | None = None,
    ) -> None:
        super().__init__(model, data, config, world)
        self.increment = increment
        self.drawn = model.config.drawn(data.sizes) if data.sizes.items >= world.size else 0
        if model.config.ratings and "rating_scale" not in model.statistics:  # an update may keep it
            scale = RatingScale.of(CountedData.viewing(data, model.feature_spec, world=world), world)
            model.statistics.keep(rating_scale=torch.tensor(scale, dtype=torch.float64))
        self._make_item_tables(earlier)
        sharded = model.item_tables() if model.partition.ranks > 1 else {}
        self.sharding = Sharding(model.partition, frozenset(sharded))
        # Machines may round differently, and all must serve one model.
        for name, value in model.tensors().items():
            if name not in sharded:
                world.take_first(value)
        self.feed = Feed(model, data, self.drawn)

    @classmethod
    def continuing(
        cls,
        model: Model,
        data: TrainingData,
        config: TrainConfig,
        world: World,
        earlier: Model,
        increment: Increment | None,
    ) -> Self:
        model = cast(TafaNext, model)
        earlier = cast(TafaNext, earlier)
        if increment is not None and model.config.ratings:  # the counts that are added to were made with it
            model.statistics.keep(rating_scale=earlier.statistics["rating_scale"])
        model.initialise(data)
        warm_start.take_shared_weights(model, earlier)
        return cls(model.to(world.device), data, config, world, earlier, increment)

    def _make_item_tables(self, earlier: TafaNext | None) -> None:
        model = self.model
        seed = self.config.seed
        tables = ItemTables(
            model, Partition(model.sizes.items, self.world.rank, self.world.size), self.drawn > 0
        )
        if earlier is not None and self.increment is not None:
            warm_start.add_to_statistics(tables, earlier, self.increment, self.world, seed)
        else:
            measure(tables, self.data, self.training, seed)
        if earlier is not None:
            warm_start.take_learned_tables(model, earlier)
            warm_start.take_catalogue_vectors(tables, earlier, self.data, self.increment)
        elif model.catalogue_vectors is not None:
            dim = model.config.catalogue_dim
            tables.keep_catalogue(catalogue_vectors(self.data, dim, model.partition, model.device))

    @cached_property
    def resident(self) -> ResidentShare[Block]:
        """It waits for the first step, when the batch size is settled and a checkpoint is loaded."""
        total_bytes = (
            self.data.sizes.rows * bytes_of_a_row(self.model) * self.training.total // self.data.user_span
        )
        return ResidentShare(self.training, self.steps, total_bytes, self.feed.load, self.world)

    @property
    def full_batch(self) -> int:
        return _FULL_BATCH[self.world.device.type] if self.model.lstm is None else super().full_batch

    def batches(self, epoch: int, start: int = 0) -> Iterator[tuple[Step, float]]:
        seed = self.config.seed
        for block, steps in self.resident.epoch(np.random.default_rng([seed, epoch]), start):
            own = [seed, self.world.rank + 1, epoch, steps.start]
            common = [seed, 0, epoch, steps.start]
            for batch in self.feed.steps(block, own, common, max(0, start - steps.start)):
                yield batch, self.training.total / self.steps

    def batch(self, rows: pa.Table, rng: np.random.Generator | None) -> Any:
        """With `rng`, return one step of just these users."""
        if rng is None:
            return super().batch(rows, None)
        own, common = rng.integers(2**31, size=2).tolist()
        return next(self.feed.steps(self.feed.load([rows], 1), [own], [common]))

    def row_gradients(self, batch: Step) -> dict[RowTable, RowGradient]:
        gradients = batch.users.rows.gradients() if isinstance(batch.users.rows, SampledRows) else {}
        if self.is_update:
            # The others are only ever negatives here, so they would sink, and have to be written again.
            for gradient in gradients.values():
                gradient.values.mul_(self._is_trained[gradient.rows, None])
        return gradients

    @cached_property
    def _is_trained(self) -> Tensor:
        """Which of this rank's items the users of an update have."""
        counts = torch.zeros(self.model.sizes.items, dtype=torch.int32)
        for table in self.training.in_order():
            counts.numpy()[self.data.histories(table).items.values] = 1
        return (self.world.add_up(counts)[self.model.partition.own] > 0).to(self.world.device)

    def validates_after(self, epoch: int) -> bool:
        """Validating should take no more than the training in between."""
        sizes = self.data.sizes
        scored = min(
            self.config.valid_sample or math.inf, sizes.users, self.data.manifest["positives"]["valid"]
        )
        validating = (scored + min(scored, _BLEND_USERS) / 2) * sizes.items * sum(self.model.widths.values())
        training = (
            3 * self.training.total * min(self.drawn or sizes.items, sizes.items) * self.model.config.dim
        )
        return epoch % min(MOST_UNVALIDATED_EPOCHS, max(1, round(validating / training))) == 0

    def blocks(self, tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
        """All ranks read sharded tables at once, so one that has run out of users takes empty turns."""
        blocks = super().blocks(tables, rows)
        if not self.sharding.names:
            yield from blocks
            return
        while True:
            block = next(blocks, None)
            if not self.world.any(block is not None):
                return
            yield self.everyone.no_rows() if block is None else block

    def encoder(self, users: pa.Table, last_split: str) -> Callable[[], Tensor]:
        model = self.model
        if model.lstm is not None and not self.sharding.names:  # it needs smaller batches
            return super().encoder(users, last_split)
        batch = moved_to(
            model.device, model.batch(model.rows_read(Histories.from_table(users), last_split), None)
        )
        batch = batch._replace(rows=ShardedRows(cast(Tensor, batch.rows.numbers), model.partition))
        return lambda: model.queries(batch)

    @property
    def scored_at_once(self) -> int:
        return super().scored_at_once if self.model.lstm is None else 1

    def own_items(self) -> tuple[Callable[[slice], Tensor], Partition]:
        return self.model.item_block, self.model.partition

    def saved_vectors(self) -> Computed:
        if not self.sharding.names and self.world.size > 1:
            return super().saved_vectors()
        return Computed(self.model.partition.own_count, self.model.item_block)

    def saved_tolerances(self) -> dict[str, float | np.ndarray]:
        """`popularity=` may scale that column up to a weight of 1 or so, and its error with it."""
        vectors = np.array(super().saved_tolerances()["vectors"])
        vectors[-1] *= min(1, self.model.described_blend()["popularity"])
        return {"vectors": vectors, "statistics.trend": BIAS_TOLERANCE}

    def fit_blend(self) -> None:
        model = self.model
        start = model.usual_blend()
        self._set_blend(start.clamp(min=_LEAST_POPULARITY).numpy())
        fitted = shared_blend(self.world, self._shortlists(), start.numpy())
        popularity = model.parts.index("popularity")
        fitted[popularity] = max(fitted[popularity], _LEAST_POPULARITY)
        self._set_blend(fitted)

    def _set_blend(self, weights: np.ndarray) -> None:
        self.model.blend.copy_(copy_to_device(self.world.device, weights)[0])

    @cached_property
    def _blend_users(self) -> list[ResidentUsers]:
        return self.resident_users(self.validation_sample(_BLEND_USERS), only_new=self.model.reads_repeats)

    def _shortlists(self) -> Iterator[Judged]:
        """Yield validation users' best items under the usual blend, scored by each part."""
        index = self.index()
        widths = list(self.model.widths.values())
        for users in self._blend_users:
            vectors = finite(users.encode())
            listed = index.top_k(vectors, _SHORTLIST, users.excluded).items
            scores = index.part_scores(vectors, listed, widths) / self.model.blend
            rows = torch.arange(len(listed), device=listed.device)[:, None]
            yield Judged.of_matrix(scores, users.wanted.contains(rows, listed), listed >= 0)
