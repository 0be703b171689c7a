"""Training `polar_hybrid` on episodes. What is fitted on validation lists has modules of its own here."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.config import TrainConfig
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.dates import publication_dates
from dist_rec.data.articles.graph import Graph
from dist_rec.data.articles.lists import Lists
from dist_rec.data.views import TrainingData
from dist_rec.models.polar_hybrid.clicks import MODES
from dist_rec.models.polar_hybrid.model import PolarHybrid
from dist_rec.models.polar_hybrid.network import HybridBatch
from dist_rec.models.polar_hybrid.representations import Representations
from dist_rec.models.polar_hybrid.scoring import EncodedCorpus, SecondStage
from dist_rec.models.polar_hybrid.tables import LinkTables, unlinked_articles
from dist_rec.models.polar_hybrid.task.calibration import Calibration, recent_articles
from dist_rec.models.polar_hybrid.task.episodes import MOST_SUPPORT, CatalogueBags, EpisodeLists
from dist_rec.nn.reranker import Reranker
from dist_rec.parallel.world import World
from dist_rec.search.torch_index import TorchIndex
from dist_rec.training.article_task import ArticleTask
from dist_rec.training.triples import Triples

_FITTED_LISTS = 2048
_BLOCK = {"cpu": 2**10, "cuda": 2**13}  # articles whose stand-ins are searched for at once


class PolarHybridTask(ArticleTask):
    lists_class = EpisodeLists
    model: PolarHybrid

    def __init__(self, model: PolarHybrid, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        # As any list may name any article, each rank holds all the links.
        self.graph = Graph.of(data) if model.config.links else None
        if self.graph is not None:
            model.keep(LinkTables.of(self.graph, model.tf_idf(self.corpus)))

    def plan(
        self, lists: EpisodeLists, rows: Tensor, triples: Triples, generator: torch.Generator
    ) -> Callable[[int, torch.Generator], HybridBatch]:
        config = self.model.config
        polar = self.model.polar
        steps, width = rows.shape
        drawn = self.sampler.by_popularity((steps, config.negatives), generator)
        support, weights = lists.support(rows, triples, config.episodes, config.dislike, generator)
        candidates = torch.cat([*triples.articles[1:], drawn], 1)
        articles = torch.cat([triples.articles[0], candidates, support.flatten(1)], 1)
        capacity = self._bags.capacity(articles)
        owners = torch.arange(width * MOST_SUPPORT, device=rows.device) // MOST_SUPPORT
        for_cnn = math.ceil(width * config.cnn_share)

        def batch(step: int, generator: torch.Generator) -> HybridBatch:
            labels = triples.worse_labels[step]
            pairs = None
            if polar is not None:
                pairs = self.pair_batch(
                    polar, triples.articles[:, step, :for_cnn], labels[:for_cnn], generator
                )
            masked = lists.masked(rows[step], candidates[step], labels)
            step_weights = weights[step].flatten()
            if not rows.is_cpu:
                return HybridBatch(
                    self._bags.of(articles[step], capacity), owners, step_weights, masked, pairs
                )
            # A CPU gains from dropping the padding, and a GPU from steps of one shape.
            is_used = step_weights != 0
            used = torch.cat([triples.articles[0, step], candidates[step], support[step].flatten()[is_used]])
            bags = self._bags.of(used, int(self._bags.words.lengths[used].sum()))
            return HybridBatch(bags, owners[is_used], step_weights[is_used], masked, pairs)

        return batch

    @cached_property
    def _bags(self) -> CatalogueBags:
        return CatalogueBags(self.corpus, self.model.rarity, self.world.device)

    @cached_property
    def _calibration(self) -> Calibration:
        """Every rank has the same lists."""
        lists = self.data.shards("valid")
        table = lists.take(np.arange(min(lists.rows, _FITTED_LISTS)))
        dates = publication_dates(self.data.catalogue())
        return Calibration(self.model, Lists.from_table(table), dates, self.world, self.config.seed)

    @torch.no_grad()
    def validation(self) -> dict[str, Any]:
        if self.model.config.blend:
            encoded = self.model.eval().encoded(self.corpus)
            if self.scope.searches:
                self._calibration.fit_searched_blend([encoded])
            else:
                self._calibration.fit_listed_blend(encoded)
        return super().validation()

    @torch.no_grad()
    def finish(self) -> None:
        """What would cost too much after every epoch: stand-ins, the re-ranker and the clicks' weights."""
        model = self.model.eval()
        unlinked = model.unlinked_representations(self.corpus)
        reranks = model.config.rerank and model.config.blend and self.data.scorable("valid")
        columns = model.columns(self.data.catalogue()) if reranks else None
        encoded = EncodedCorpus(self._linked(unlinked, self.graph), columns)
        if columns is not None:
            one = np.zeros(1, int)
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(self.config.seed)
                reranker = Reranker(model.scoring_of(encoded).features(one, one).shape[1])
        model.keep(encoded.articles.tables, None if columns is None else SecondStage(columns, reranker))
        if model.config.blend and self.validates:
            earlier = encoded
            if self.graph is not None:
                is_recent = recent_articles(self.graph, self._calibration, self.config.seed)
                earlier = EncodedCorpus(self._linked(unlinked, self.graph.without(is_recent)), columns)
            self._calibration.fit_all(encoded, earlier)
        else:
            model.click_weights = torch.stack([model.default_clicks(mode) for mode in MODES])

    def _linked(self, unlinked: Representations, graph: Graph | None) -> Representations:
        if graph is None:
            return unlinked
        stand_ins = (
            self._stand_ins(unlinked.own, unlinked_articles(graph)) if self.model.config.stand_ins else None
        )
        return unlinked.with_tables(LinkTables.of(graph, unlinked.words, stand_ins))

    def _stand_ins(self, vectors: np.ndarray, alone: np.ndarray) -> csr_array:
        """Articles x articles: for each one without a link, the nearest by its trained vector."""
        index, count = TorchIndex(torch.from_numpy(vectors).to(self.world.device)), len(vectors)

        def nearest(numbers: np.ndarray) -> np.ndarray:
            found = index.search(vectors[numbers], self.model.config.stand_ins, Ragged.singles(numbers))
            alike = found.items.where(found.scores > 0)  # none, for an article without text
            return np.stack([numbers[alike.owners], alike.values]).astype(np.int32)

        size = _BLOCK[self.world.device.type]
        blocks = np.split(alone, range(size, len(alone), size))[self.world.rank :: self.world.size]
        found = chain.from_iterable(self.world.gather([nearest(block) for block in blocks]))
        rows, columns = np.concatenate(list(found), axis=1)
        return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(count, count))
