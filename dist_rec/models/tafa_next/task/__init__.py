"""`tafa_next`'s steps, its blend and its re-ranker, on one rank or with its item tables sharded."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.config import TrainConfig
from dist_rec.core.devices import copy_to_device, moved_to
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.items import DEPTH
from dist_rec.models.base import Model, finite
from dist_rec.models.tafa_next.batch import Step
from dist_rec.models.tafa_next.counted_data import Change, CountedData, Parts
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.feed import Block, Feed
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.rows import RatingScale
from dist_rec.models.tafa_next.statistics import ItemTables, catalogue_vectors, measure
from dist_rec.models.tafa_next.task import warm_start
from dist_rec.models.tafa_next.task.earlier_periods import fit_count_network
from dist_rec.nn.reranker import Candidates
from dist_rec.parallel.array_writing import Computed
from dist_rec.parallel.background import in_background
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowGradient, RowTable, SampledRows, ShardedRows
from dist_rec.parallel.world import World
from dist_rec.recommend.engine import Retriever
from dist_rec.recommend.reranking import SecondStage
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.part_scores import of_lists
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import Share
from dist_rec.storage.storage import Location
from dist_rec.training.blending import Judged, shared_blend
from dist_rec.training.checkpoints import Sharding
from dist_rec.training.increment import Increment
from dist_rec.training.item_task import BIAS_TOLERANCE, ResidentUsers, VectorTask
from dist_rec.training.reranker_fit import MOST_STEPS, JudgedLists, fit_reranker, users_of
from dist_rec.training.resident import ResidentShare

_SHORTLIST = 128  # items of each user that the blend is fitted on
_BLEND_USERS = 4096
_RERANKER_USERS = 2**15
_QUICK_RERANKER_USERS = 4096
_LOG_STEPS = 4000  # at most; a step on thinned lists is cheap
_PRIOR_LISTS = 400
_LEAST_POPULARITY = 0.05  # it must order the items for a user without any
_MOST_UNVALIDATED_EPOCHS = 4
_LEAST_GAIN = 0.003  # a served score that rises by less is within the noise of fitting the re-ranker
# With fewer users, a GPU ends a step before the host has sent the next.
_FULL_BATCH = {"cpu": 256, "cuda": 8192}


class TafaNextTask(VectorTask):
    model: TafaNext
    _counting: Future[tuple[Parts, FeatureStore]] | None = None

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
        total_bytes = self.data.sizes.rows * self.feed.row_bytes * self.training.total // self.data.user_span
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

    @property
    def least_gain(self) -> float:
        return _LEAST_GAIN if self.model.config.rerank else 0

    def validates_after(self, epoch: int) -> bool:
        """Validating should take no more than the training in between, and fitting a re-ranker takes long."""
        if self.model.config.rerank:
            return epoch == 2 or epoch % _MOST_UNVALIDATED_EPOCHS == 0
        sizes = self.data.sizes
        scored = min(
            self.config.valid_sample or math.inf, sizes.users, self.data.manifest["positives"]["valid"]
        )
        validating = (scored + min(scored, _BLEND_USERS) / 2) * sizes.items * sum(self.model.widths.values())
        training = (
            3 * self.training.total * min(self.drawn or sizes.items, sizes.items) * self.model.config.dim
        )
        return epoch % min(_MOST_UNVALIDATED_EPOCHS, max(1, round(validating / training))) == 0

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

    @property
    def search_depth(self) -> int:
        return max(DEPTH, self.model.pool) if self.model.reranks else DEPTH

    def saved_vectors(self) -> Computed:
        if not self.sharding.names and self.world.size > 1:
            return super().saved_vectors()
        return Computed(self.model.partition.own_count, self.model.item_block)

    def saved_tolerances(self) -> dict[str, float | np.ndarray]:
        """`popularity=` may scale that column up to a weight of 1 or so, and its error with it."""
        vectors = np.array(super().saved_tolerances()["vectors"])
        vectors[-1] *= min(1, self.model.described_blend()["popularity"])
        return {"vectors": vectors, "statistics.trend": BIAS_TOLERANCE}

    @torch.no_grad()
    def validation(self) -> dict[str, Any]:
        """Score the list that would be served, which takes a quick fit of the re-ranker."""
        model = self.model
        if model.config.blend:
            model.eval()
            start = model.usual_blend()
            self._set_blend(start.clamp(min=_LEAST_POPULARITY).numpy())
            fitted = shared_blend(self.world, self._shortlists(), start.numpy())
            popularity = model.parts.index("popularity")
            fitted[popularity] = max(fitted[popularity], _LEAST_POPULARITY)
            self._set_blend(fitted)
        if model.config.rerank:
            model.eval()
            self._count()
            self._fit_reranker(quick=True)
        return super().validation()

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

    @torch.no_grad()
    def finish(self) -> None:
        """Fit the re-ranker in full, once the vectors' best epoch is known."""
        if self.model.config.rerank:
            self._count()
            if self.validates:
                self._fit_reranker(quick=False)

    def _count(self) -> None:
        """Give the model its feature store and its count network, which no epoch changes.

        A refit and an update keep the network that the re-ranker was fitted beside. One that had learned from
        the validation period too would make the re-ranker's correction a second time.
        """
        model = self.model
        world = self.world
        if model.reranks:
            return
        network = None if self.data.is_refit or self.is_update else model.count_network
        folder = self.scratch / "signals"
        store = None if self.increment is None else self._added(self.increment, folder)
        if store is None:
            catalogue, store = self._counting.result() if self._counting else self._counted(folder, world)
            if network is not None:
                data = CountedData.viewing(self.data, model.feature_spec, world=world)
                periods = self.scratch / "periods"
                report = fit_count_network(network, model, catalogue, data, self.config.seed, periods)
                model.fit_report["count_network"] = report
        model.set_signals({name: cast(StoredArrays, part).hold() for name, part in store.parts.items()})
        for weight in () if network is None else network.parameters():
            world.take_first(weight)

    @contextmanager
    def beside_epochs(self) -> Iterator[None]:
        """The host counts while a GPU trains. On a CPU that would take cores and memory from the steps."""
        model = self.model
        if self.world.device.type == "cpu" or not model.config.rerank or model.reranks or self.increment:
            yield
            return
        with in_background(self.world, partial(self._counted, self.scratch / "signals")) as self._counting:
            yield

    def _counted(self, folder: Location, world: World) -> tuple[Parts, FeatureStore]:
        """Return the catalogue's parts, and the whole store."""
        from dist_rec.models.tafa_next.counting import count_catalogue, count_rows  # it loads Numba

        data = CountedData.viewing(self.data, self.model.feature_spec, world=world)
        catalogue = count_catalogue(data, folder)
        return catalogue, count_rows(catalogue, data, self.model.rating_scale, folder)

    def _added(self, increment: Increment, folder: Location) -> FeatureStore | None:
        from dist_rec.models.tafa_next.counting import add_rows

        if not (parts := increment.earlier.signals()):
            return None
        spec = self.model.feature_spec
        users = increment.own_users(self.world)
        before = increment.rows_before(users, HISTORY_COLUMNS)
        after = increment.rows_after(users, HISTORY_COLUMNS)
        change = Change(
            CountedData.viewing(increment.before, spec, world=self.world, chosen=before),
            CountedData.viewing(increment.after, spec, world=self.world, chosen=after),
        )
        earlier = FeatureStore(parts, FeatureSpec.of(self.model.config, increment.before.sizes))
        return add_rows(earlier, change, self.model.rating_scale, folder)

    def save_arrays(self, draft: Location) -> None:
        super().save_arrays(draft)
        if self.world.leads:
            for name, part in self.model.signals.items():
                cast(StoredArrays, part).share_to(draft / "signals" / name)

    def _fit_reranker(self, quick: bool) -> None:
        model = self.model
        world = self.world
        model.forget_generator()
        share = self.validation_sample(_QUICK_RERANKER_USERS if quick else _RERANKER_USERS)
        lists = world.joined_on_first(list(self._judged_lists(share)))
        if world.leads:
            steps = _LOG_STEPS if model.reads_repeats else MOST_STEPS
            model.fit_report |= fit_reranker(
                model.reranker, lists, self.config.seed, users_of(lists), quick=quick, most_steps=steps
            )
            if model.count_network is not None:
                # Held-out users cannot tell what is true of one period alone, so few lists are trusted less.
                model.reranker.shrink(model.fit_report["lists"] / (model.fit_report["lists"] + _PRIOR_LISTS))
        for weight in model.reranker.parameters():
            world.take_first(weight)

    def _judged_lists(self, share: Share) -> Iterator[JudgedLists]:
        candidates_of = self._candidates(self.index())
        rng = np.random.default_rng([self.config.seed, self.world.rank])
        for users in self.user_stores(share, "valid"):
            # A user without rows gets the list for visitors, which the re-ranker has no part in.
            rows = np.flatnonzero(users.seen.lengths)
            hidden = self.targets.hidden(users.stored, "valid").take(rows)
            candidates = candidates_of(users, rows, DEPTH, hidden)
            wanted = self.targets.wanted(users.stored, "valid").take(rows)
            if len(rows):
                lists = JudgedLists.wanting(candidates, wanted, users.stored.numbers[rows])
                yield lists.thinned(rng) if self.model.reads_repeats else lists

    def retriever(self, index: ShardedIndex) -> Retriever:
        if not self.model.reranks:
            return super().retriever(index)
        candidates_of = self._candidates(index)
        second = SecondStage(self.model)
        return lambda users, rows, k, excluded, _: second.best(candidates_of(users, rows, k, excluded), k)

    def _candidates(self, index: ShardedIndex) -> Callable[[UserStore, np.ndarray, int, Ragged], Candidates]:
        """Return what finds the candidates that a saved model would, in tables that may be sharded."""
        model = self.model
        generator = model.candidate_generator()
        widths = list(model.widths.values())

        def candidates(users: UserStore, rows: np.ndarray, k: int, excluded: Ragged) -> Candidates:
            assert users.vectors is not None
            of_padded = partial(index.part_scores, widths=widths)
            part_scores = partial(of_lists, of_padded, users.vectors[rows], device=self.world.device)
            histories = users.read_by(model.reads_repeats, rows)
            unsearched = excluded.union(histories.items) if model.reads_repeats else excluded
            found = self.nearest_items(index, users, rows, max(k, model.pool), unsearched, None)
            return generator(histories, found.items, part_scores, excluded, None, k)

        return candidates
