"""Training `polar_hybrid` on episodes. What is fitted on validation lists has modules of its own here."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.config import TrainConfig
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.articles.dates import publication_dates
from dist_rec.data.articles.graph import Graph
from dist_rec.data.articles.lists import Lists
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.tally import Tally
from dist_rec.models.polar_hybrid.clicks import MODES
from dist_rec.models.polar_hybrid.model import PolarHybrid
from dist_rec.models.polar_hybrid.network import HybridBatch
from dist_rec.models.polar_hybrid.representations import Representations
from dist_rec.models.polar_hybrid.scoring import EncodedCorpus, SecondStage
from dist_rec.models.polar_hybrid.tables import LinkTables, unlinked_articles
from dist_rec.models.polar_hybrid.task.calibration import Calibration, recent_articles
from dist_rec.models.polar_hybrid.task.episodes import MOST_SUPPORT, CatalogueBags, EpisodeLists
from dist_rec.nn.reranker import Reranker
from dist_rec.parallel.row_blocks import dense_rows
from dist_rec.parallel.world import World
from dist_rec.search.backends import torch_index
from dist_rec.search.self_join import nearest_rows
from dist_rec.search.word_index import is_large
from dist_rec.training.article_task import ArticleTask
from dist_rec.training.triples import Triples

_FITTED_LISTS = 2048
_BLOCK = {"cpu": 2**10, "cuda": 2**13}  # articles whose stand-ins are searched for at once
_MOST_EXACT = 2**12  # such articles in a large corpus; clustering it costs about as much


class PolarHybridTask(ArticleTask):
    lists_class = EpisodeLists
    model: PolarHybrid

    def __init__(self, model: PolarHybrid, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        # As any list may name any article, each rank holds all the links.
        self.graph = Graph.of(data) if model.config.links else None
        if self.graph is not None:
            words = (
                model.wording(self.corpus, world).indexes["words"].results if model.config.lexical else None
            )
            model.keep(LinkTables.of(self.graph, words, world=world))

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
            encoded = self.model.eval().encoded(self.corpus, self.world)
            if self.scope.searches:
                self._calibration.fit_searched_blend([encoded])
            else:
                self._calibration.fit_listed_blend(encoded)
        return super().validation()

    def release_examples(self) -> None:
        super().release_examples()
        vars(self).pop("_bags", None)

    def tally(self, split: str, quick: bool) -> Tally:
        self.model.encoded(self.corpus, self.world)  # or each rank would encode all of it alone
        return super().tally(split, quick)

    @torch.no_grad()
    def finish(self) -> None:
        """What would cost too much after every epoch: stand-ins, the re-ranker and the clicks' weights."""
        model = self.model.eval()
        self.release_examples()
        model.keep(None)  # it lets go of the last validation's vectors
        calibrates = model.config.blend and self.validates
        graphs = [self.graph]
        if calibrates and self.graph is not None:
            graphs.append(
                self.graph.without(recent_articles(self.graph, self._calibration, self.config.seed))
            )
        reranks = model.config.rerank and model.config.blend and self.data.scorable("valid")
        columns = model.columns(self.data.catalogue()) if reranks else None
        corpora = [EncodedCorpus(articles, columns) for articles in self._linked(graphs)]
        encoded = corpora[0]
        if columns is not None:
            one = np.zeros(1, int)
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(self.config.seed)
                reranker = Reranker(model.scoring_of(encoded).features(one, one).shape[1])
        model.keep(
            encoded.articles.tables, None if columns is None else SecondStage(columns, reranker), encoded
        )
        if calibrates:
            self._calibration.fit_all(encoded, corpora[-1])
        else:
            model.click_weights = torch.stack([model.default_clicks(mode) for mode in MODES])
        super().finish()

    def _linked(self, graphs: list[Graph | None]) -> Iterator[Representations]:
        """Yield the corpus under each graph. The last has the fewest links."""
        world = self.world
        unlinked = self.model.unlinked_representations(self.corpus, world).with_codes(world)
        nearest = None
        if graphs[-1] is not None and self.model.config.stand_ins:
            nearest = self._nearest(unlinked.own, unlinked_articles(graphs[-1]))
        for graph in graphs:
            if graph is None:
                yield unlinked
                continue
            stand_ins = None if nearest is None else _stand_ins(nearest, unlinked_articles(graph))
            tables = LinkTables.of(graph, unlinked.words, stand_ins, world)
            yield unlinked.with_tables(tables, world).with_codes(world)

    def _nearest(self, vectors: np.ndarray, alone: np.ndarray) -> np.ndarray:
        """Return [articles, stand-ins], padded with -1: the nearest articles to each that is `alone`."""
        count = self.model.config.stand_ins
        if is_large(len(vectors)) and len(alone) > _MOST_EXACT:
            is_alone = np.bincount(alone, minlength=len(vectors)) > 0
            nearest, self.recalls["stand-ins"] = nearest_rows(vectors, is_alone, count, self.world)
            return nearest
        index = torch_index(torch.from_numpy(vectors), self.world.device)

        def block(rows: slice) -> np.ndarray:
            found, cosines = index.search(vectors[alone[rows]], count, Ragged.singles(alone[rows]))
            listed, is_real = found.where(cosines > 0).padded(count)  # none, for an article without text
            return np.where(is_real, listed, -1)

        nearest = np.full((len(vectors), count), -1, np.int32)
        nearest[alone] = dense_rows(len(alone), block, self.world, _BLOCK[self.world.device.type])
        return nearest


def _stand_ins(nearest: np.ndarray, alone: np.ndarray) -> csr_array:
    """Articles x articles: the links from each that is `alone` to its nearest."""
    is_link = np.zeros(nearest.shape, bool)
    is_link[alone] = nearest[alone] >= 0
    return counts_matrix(Ragged.from_lengths(nearest[is_link], is_link.sum(1)), len(nearest))
