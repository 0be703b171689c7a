"""`tafa_next`'s second stage: counted and fitted once, after the vectors' best epoch is known."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.evaluation.items import DEPTH, ITEM_METRICS, left_out, ranking_metrics, with_a_positive
from dist_rec.evaluation.tally import Tally
from dist_rec.models.base import finite
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.ranking_task import RankingTask
from dist_rec.nn.reranker import Candidates
from dist_rec.recommend.reranking import SecondStage
from dist_rec.search.selection import Exclusions
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.storage.shards import Share
from dist_rec.training.reranker_fit import JudgedLists, fit_reranker

_MOST_FITTED_USERS = 2**15


class TafaNextTask(RankingTask):
    model: TafaNext

    @torch.no_grad()
    def finish(self) -> None:
        model, world = self.model, self.world
        if not model.config.rerank:
            return
        scale = model.rating_scale if model.config.ratings else None
        with world.waiting_for_first():
            arrays = FeatureStore.measure(model.feature_spec, self.data, scale).arrays if world.leads else {}
        model.feature_store = FeatureStore(world.from_first(arrays))
        if not self.validates:
            return
        lists = list(chain.from_iterable(world.gather_on_first(list(self._judged_lists()))))
        if world.leads:
            model.fit_report = fit_reranker(model.reranker, lists, self.config.seed)
        for weight in model.reranker.parameters():
            world.take_first(weight)

    def _judged_lists(self) -> Iterator[JudgedLists]:
        for wanted, candidates in self._candidates(self.validation_sample(_MOST_FITTED_USERS), "valid"):
            lists = candidates.items
            gains = wanted.contains(lists.owners, lists.values) / np.sqrt(wanted.lengths)[lists.owners]
            yield JudgedLists.of(lists, candidates.scores, candidates.features, gains)

    def _candidates(self, share: Share, split: str) -> Iterator[tuple[Ragged, Candidates]]:
        """For blocks of users who have a positive in `split`: those positives, and their candidates."""
        index = self.index()
        generator = self.model.candidate_generator()
        last_split = self.data.query_rows.last_split(split)
        tables = (with_a_positive(table, split) for table in share.in_order())
        for table in self.blocks(tables, self.scored_at_once):
            users = Histories.from_table(table)
            hidden = left_out(users, split, self.config.hide)
            queries = finite(self.encoder(table, last_split)())
            excluded = Exclusions(*copy_to_device(self.world.device, hidden.owners, hidden.values))
            found = index.top_k(queries, max(DEPTH, self.model.pool), excluded).ranking().items
            part_scores = partial(self._part_scores, index, queries)
            candidates = generator(users.through(last_split), found, part_scores, hidden)
            if len(users):
                yield users.liked_in(split), candidates

    def _part_scores(self, index: ShardedIndex, queries: Tensor, items: Ragged) -> np.ndarray:
        listed, is_real = items.padded()
        widths = list(self.model.widths.values())
        scores = index.part_scores(queries, torch.from_numpy(listed).to(queries.device), widths)
        return scores.cpu().numpy()[is_real]

    def tally(self, split: str, quick: bool) -> Tally:
        if not self.model.reranks:
            return super().tally(split, quick)
        second = SecondStage(self.model)
        tally = Tally(ITEM_METRICS)
        for wanted, candidates in self._candidates(self.everyone, split):
            tally.add(ranking_metrics(second.best(candidates, DEPTH), wanted))
        return tally
