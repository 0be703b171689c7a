"""Training `polar_hybrid` on episodes, and fitting its blends on validation lists."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.config import RunOptions, TrainConfig
from dist_rec.data.device_triples import DeviceTriples
from dist_rec.data.lists import Lists
from dist_rec.data.ragged import Ragged
from dist_rec.data.scorer import PairScorer
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.articles import support_source
from dist_rec.models.polar_hybrid.device_episodes import CatalogueBags, EpisodeLists
from dist_rec.models.polar_hybrid.episodes import MOST_SUPPORT, draw_episodes
from dist_rec.models.polar_hybrid.graph import Graph
from dist_rec.models.polar_hybrid.model import USES, HybridBatch, PolarHybrid
from dist_rec.retrieval.related import CandidateSource, lexical_stage, propose, query_scores, support_scores
from dist_rec.retrieval.torch_index import TorchIndex
from dist_rec.training.article_task import ArticleTask
from dist_rec.training.blending import Judged, shared_blend
from dist_rec.training.world import World

_BLEND_LISTS = 2048
_BLOCK = {"cpu": 2**10, "cuda": 2**13}  # articles whose stand-ins are searched for at once
_LEAST_SUPPORT = 0.1  # of the query's weights, so that feedback always has an effect
_RIVALS = 24  # sampled from a search's candidates


class PolarHybridTask(ArticleTask):
    lists_class = EpisodeLists
    model: PolarHybrid

    def __init__(self, model: PolarHybrid, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        if model.config.links:  # as any list may name any article, each rank holds all the links
            tables = chain.from_iterable(data.shards(split).read() for split in data.splits)
            model.measure(self.corpus, Graph.of(tables, data.sizes.items))

    def batch(self, rows: pa.Table, rng: np.random.Generator) -> Any:
        lists, config = Lists.from_table(rows), self.model.config
        triples, drawn = self.triples(rows, rng), self.sampler.by_popularity(config.negatives, rng)
        episodes = draw_episodes(
            lists, triples, drawn, config.episodes, config.dislike, len(self.corpus), rng
        )
        return self.model.batch(self.corpus, episodes, rng)

    def plan(
        self, lists: EpisodeLists, rows: Tensor, triples: DeviceTriples, generator: torch.Generator
    ) -> Callable[[int, torch.Generator], HybridBatch]:
        config, polar, (steps, width) = self.model.config, self.model.polar, rows.shape
        drawn = self.device_sampler.by_popularity((steps, config.negatives), generator)
        support, weights = lists.support(rows, triples, config.episodes, config.dislike, generator)
        candidates = torch.cat([*triples.articles[1:], drawn], 1)
        articles = torch.cat([triples.articles[0], candidates, support.flatten(1)], 1)
        capacity = self._bags.capacity(articles)
        owners = torch.arange(width * MOST_SUPPORT, device=rows.device) // MOST_SUPPORT
        for_cnn = math.ceil(width * config.cnn_share)

        def batch(step: int, generator: torch.Generator) -> HybridBatch:
            labels, pairs = triples.worse_labels[step], None
            if polar is not None:
                pairs = self.pair_batch(
                    polar, triples.articles[:, step, :for_cnn], labels[:for_cnn], generator
                )
            bags = self._bags.of(articles[step], capacity)
            masked = lists.masked(rows[step], candidates[step], labels)
            return HybridBatch(bags, owners, weights[step].flatten(), masked, pairs)

        return batch

    @cached_property
    def _bags(self) -> CatalogueBags:
        return CatalogueBags(self.corpus, self.model.rarity, self.world.device)

    @torch.no_grad()
    def validation(self) -> dict[str, Any]:
        if self.model.config.blend:
            self._fit_query("listed", self.model.eval().part_scorers(self.corpus), self._valid())
        return super().validation()

    @torch.no_grad()
    def finish(self) -> None:
        """What would cost too much after every epoch: the stand-in links, and all four blends."""
        self.model.eval()
        if self.model.config.links and self.model.config.stand_ins:
            self.model.add_stand_ins(self.corpus, self._stand_ins())
        if not (self.model.config.blend and self.validates):
            return
        scorers, valid = self.model.part_scorers(self.corpus), self._valid()
        self._fit_query("listed", scorers, valid)
        divide = support_source(self.data.manifest, "valid") == "divided"
        supported = [(lists.divided()[0] if divide else lists).without_answers() for lists in valid]
        self._fit_support("listed", scorers, supported)
        self._fit_query("searched", scorers, self._searched(lists.with_support(False) for lists in valid))
        self._fit_support("searched", scorers, self._searched(supported))

    def _stand_ins(self) -> csr_array:
        """Articles x articles: for each one without a link, the nearest by its trained vector."""
        vectors, alone = self.model.own_vectors(self.corpus), self.model.unlinked_articles()
        index, count = TorchIndex(vectors.to(self.world.device)), len(vectors)

        def nearest(numbers: np.ndarray) -> np.ndarray:
            itself = Ragged.singles(numbers)
            found = index.search(vectors.numpy()[numbers], self.model.config.stand_ins, itself)
            alike = found.items.where(found.scores > 0)  # none, for an article without text
            return np.stack([numbers[alike.owners], alike.values]).astype(np.int32)

        size = _BLOCK[self.world.device.type]
        blocks = np.split(alone, range(size, len(alone), size))[self.world.rank :: self.world.size]
        found = chain.from_iterable(self.world.gather([nearest(block) for block in blocks]))
        rows, columns = np.concatenate(list(found), axis=1)
        return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(count, count))

    def _valid(self) -> list[Lists]:
        return list(self.held_out_lists("valid", _BLEND_LISTS))

    def _searched(self, blocks: Iterable[Lists]) -> Iterator[Lists]:
        """Each list's positives that a corpus search finds, among a sample of the rest that it finds."""
        vectors, lexicon = self.model.embedding(self.corpus), self.model.lexicon(self.corpus)
        stages = [CandidateSource(TorchIndex(torch.from_numpy(vectors).to(self.world.device)), vectors)]
        stages += [lexical_stage(*lexicon)] if lexicon else []
        for lists in blocks:
            found = propose(stages, lists, RunOptions.pool, self.model.config.dislike)
            places = lists.articles.find(found.owners, found.values)
            labels = np.where(places >= 0, lists.labels[places], 0)
            # Articles are numbered in hash order, so this sample is random, and the same on any rank.
            sampled = (found.values + lists.queries[found.owners]) % -(-found.lengths // _RIVALS)[
                found.owners
            ] == 0
            keep = sampled | (labels > 0)
            yield replace(lists, articles=found.where(keep), labels=labels[keep])

    def _fit_query(self, candidates: str, scorers: list[PairScorer], blocks: Iterable[Lists]) -> None:
        """Priors count only in a search. In judged lists they would learn how the negatives were chosen."""
        used = np.flatnonzero(~self.model.priors | (candidates == "searched"))

        def judged(lists: Lists) -> Judged:
            scores = np.column_stack([query_scores(scorers[n], lists, lists.articles) for n in used])
            return Judged.of(lists.articles, scores.astype(np.float32), lists.labels)

        row = USES.index((candidates, "query"))
        weights = self.model.usual_blend()[row].numpy()
        weights[used] = shared_blend(self.world, map(judged, blocks), weights[used], self.model.priors[used])
        self.model.blend[row] = torch.from_numpy(weights)

    def _fit_support(self, candidates: str, scorers: list[PairScorer], blocks: Iterable[Lists]) -> None:
        """The support term is fitted beside the query's score, on the lists whose user liked something."""
        blended = self.model.blended(scorers, candidates == "searched")
        weights = self.model.blend[USES.index((candidates, "query"))].cpu().numpy() * ~self.model.priors
        used = np.flatnonzero(~self.model.priors)

        def judged(lists: Lists) -> Judged:
            terms = [support_scores(scorers[n], blended.dislike, lists, lists.articles) for n in used]
            scores = np.column_stack([query_scores(blended.query, lists, lists.articles), *terms])
            informed = lists.support.where(lists.support_labels > 0).lengths > 0
            return Judged.of(lists.articles, scores, lists.labels * informed[lists.articles.owners])

        fitted = shared_blend(self.world, map(judged, blocks), np.array([1, *weights[used]]))
        weights[used] = np.maximum(fitted[1:] / fitted[0], _LEAST_SUPPORT * weights[used])
        self.model.blend[USES.index((candidates, "support"))] = torch.from_numpy(weights)
