"""`tafa_next`'s task, which adds the second stage to the first: its counts, its re-ranker and its lists."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.evaluation.items import DEPTH
from dist_rec.models.tafa_next.counted_data import Change, CountedData, Parts
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.task.earlier_periods import fit_count_network
from dist_rec.models.tafa_next.task.first_stage import MOST_UNVALIDATED_EPOCHS, FirstStageTask
from dist_rec.nn.reranker import Candidates
from dist_rec.parallel.background import in_background
from dist_rec.parallel.world import World
from dist_rec.recommend.engine import Retriever
from dist_rec.recommend.reranking import SecondStage
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.part_scores import of_lists
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import Share
from dist_rec.storage.storage import Location
from dist_rec.training.increment import Increment
from dist_rec.training.reranker_fit import MOST_STEPS, JudgedLists, fit_reranker, users_of

_RERANKER_USERS = 2**15
_QUICK_RERANKER_USERS = 4096
_LOG_STEPS = 4000  # at most; a step on thinned lists is cheap
_PRIOR_LISTS = 400
_MANY_ITEMS = 2**18  # beside their tables, the first rank has no room for whole lists
_LEAST_GAIN = 0.003  # a served score that rises by less is within the noise of fitting the re-ranker


class TafaNextTask(FirstStageTask):
    _counting: Future[tuple[Parts, FeatureStore]] | None = None

    @property
    def least_gain(self) -> float:
        return _LEAST_GAIN if self.model.config.rerank else 0

    def validates_after(self, epoch: int) -> bool:
        """Fitting a re-ranker takes long."""
        if self.model.config.rerank:
            return epoch == 2 or epoch % MOST_UNVALIDATED_EPOCHS == 0
        return super().validates_after(epoch)

    @property
    def search_depth(self) -> int:
        return max(DEPTH, self.model.pool) if self.model.reranks else DEPTH

    @torch.no_grad()
    def validation(self) -> dict[str, Any]:
        """Score the list that would be served, which takes a quick fit of the re-ranker."""
        self.model.eval()
        if self.model.config.blend:
            self.fit_blend()
        if self.model.config.rerank:
            self._count()
            self._fit_reranker(quick=True)
        return super().validation()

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
        thins = self.model.reads_repeats or self.data.sizes.items >= _MANY_ITEMS
        for users in self.user_stores(share, "valid"):
            # A user without rows gets the list for visitors, which the re-ranker has no part in.
            rows = np.flatnonzero(users.seen.lengths)
            hidden = self.targets.hidden(users.stored, "valid").take(rows)
            candidates = candidates_of(users, rows, DEPTH, hidden)
            wanted = self.targets.wanted(users.stored, "valid").take(rows)
            if len(rows):
                lists = JudgedLists.wanting(candidates, wanted, users.stored.numbers[rows])
                yield lists.thinned(rng) if thins else lists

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
