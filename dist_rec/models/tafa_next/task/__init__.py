"""`tafa_next`'s task, which adds the second stage to the first: its counts, its re-ranker and its lists."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from dist_rec.config import TrainConfig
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
from dist_rec.recommend.engine import Engine, Retriever
from dist_rec.recommend.reranking import SecondStage
from dist_rec.recommend.user_store import UserStore
from dist_rec.search.part_scores import of_lists
from dist_rec.search.ranking import Ranking
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location
from dist_rec.training.increment import Increment
from dist_rec.training.reranker_fit import Effort, JudgedLists, fit_reranker, users_of
from dist_rec.training.schedules import fewest_epochs

_RERANKER_USERS = 2**15
_QUICK_RERANKER_USERS = 2**13
_QUICK_EFFORT = Effort(members=1, most_steps=400)
# Many steps on short lists fit better than few on whole ones. A customer's many own items need long ones.
_SHORT_LIST = 12, 20  # its leading entries, and its sample of the others
_EFFORT = Effort(epochs=24, most_steps=4000)
_LOG_EFFORT = Effort(most_steps=4000)
_MOST_KEPT_BYTES = 2**30
_PRIOR_LISTS = 400
_REFIT_EPOCHS = 0.25  # of the tested model's
_REFIT_RATE = 0.5
_LEAST_GAIN = 0.01  # a served score that rises by less is near its best, and varies as much by chance
# Without a transformer the closed-form score is wide, and hides the learned one's gains for several epochs.
_SLOW_EPOCHS = 8
_SLOW_GAIN = 0.003


class TafaNextTask(FirstStageTask):
    _counting: Future[tuple[Parts, FeatureStore]] | None = None
    _kept: list[tuple[UserStore, Candidates]] | None = None  # from a fit of the re-ranker, for its scoring

    @property
    def least_gain(self) -> float:
        if not self.model.config.rerank:
            return 0
        return _SLOW_GAIN if self.model.sequence is None else _LEAST_GAIN

    @property
    def least_patience(self) -> int:
        return max(super().least_patience, _SLOW_EPOCHS if self.model.sequence is None else 1)

    def validates_after(self, epoch: int) -> bool:
        """Fitting a re-ranker takes long. A growing patience needs no score before it runs out."""
        if self.model.config.rerank:
            return self.config.patience != 0 and (epoch == 2 or epoch % MOST_UNVALIDATED_EPOCHS == 0)
        return super().validates_after(epoch)

    def continued_refit(self, best_epoch: int) -> TrainConfig | None:
        if not self.model.config.rerank:
            return None
        return replace(
            self.config,
            epochs=min(best_epoch, max(math.ceil(best_epoch * _REFIT_EPOCHS), fewest_epochs(self.steps))),
            lr=self.config.lr * _REFIT_RATE,
            lr_schedule="linear",
            warmup_steps=0,
            averaging=0.0,
        )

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
        lists = world.joined_on_first(list(self._judged_lists(quick)))
        if world.leads:
            effort = _QUICK_EFFORT if quick else _EFFORT if model.count_network is None else _LOG_EFFORT
            model.fit_report |= fit_reranker(
                model.reranker, lists, self.config.seed, users_of(lists), effort=effort
            )
            if model.count_network is not None:
                # Held-out users cannot tell what is true of one period alone, so few lists are trusted less.
                model.reranker.shrink(model.fit_report["lists"] / (model.fit_report["lists"] + _PRIOR_LISTS))
        for weight in model.reranker.parameters():
            world.take_first(weight)

    def _judged_lists(self, quick: bool) -> Iterator[JudgedLists]:
        """If the same users are scored next, and their candidates are not too many, those are kept for it."""
        share = self.validation_sample(_QUICK_RERANKER_USERS if quick else _RERANKER_USERS)
        is_scored = share is self.scored_users("valid", quick) and self.item_index is None
        room = _MOST_KEPT_BYTES if is_scored else -1
        kept: list[tuple[UserStore, Candidates]] = []
        candidates_of = self._candidates(self.index())
        rng = np.random.default_rng([self.config.seed, self.world.rank])
        for users in self.user_stores(share, "valid"):
            hidden = self.targets.hidden(users.stored, "valid")
            candidates = candidates_of(users, np.arange(len(users)), DEPTH, hidden)
            room -= candidates.features.nbytes
            kept = [*kept, (users, candidates)] if room >= 0 else []
            wanted = self.targets.wanted(users.stored, "valid")
            # A user without rows gets the list for visitors, which the re-ranker has no part in.
            wanted = wanted.where(users.seen.lengths[wanted.owners] > 0)
            if len(users):
                lists = JudgedLists.wanting(candidates, wanted, users.stored.numbers)
                yield lists.thinned(rng, *(_SHORT_LIST if self.model.count_network is None else ()))
        self._kept = None if self.world.any(room < 0) else kept

    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        kept, self._kept = self._kept, None
        if kept is None or split != "valid":
            return super().engines(split, quick)
        second = SecondStage(self.model)

        def best(candidates: Candidates, *_: Any) -> Ranking:
            return second.best(candidates, DEPTH)

        return (self.engine(partial(best, candidates), users) for users, candidates in kept)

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
