"""`polar_hybrid` assembled. docs/polar_hybrid.md gives the formulas."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor, nn

from dist_rec.data.matrices import strongest
from dist_rec.data.prepared import Sizes
from dist_rec.data.ragged import Ragged
from dist_rec.data.scorer import PairScorer, Scorer, row_products
from dist_rec.data.text.sentences import stored_sentences
from dist_rec.data.triples import Triples
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import ArticleModel, Question
from dist_rec.models.base import Blended, finite
from dist_rec.models.layers.matching.network import MatchingBatch, MatchingNetwork
from dist_rec.models.layers.word_vectors import idf
from dist_rec.models.polar_hybrid import tables
from dist_rec.models.polar_hybrid.config import PolarHybridConfig
from dist_rec.models.polar_hybrid.embedding import ArticleEmbedding, Bags
from dist_rec.models.polar_hybrid.episodes import Episodes
from dist_rec.models.polar_hybrid.graph import Graph

# The rows of `blend`: what the candidates are, and what they are scored against.
USES = [(candidates, against) for candidates in ("listed", "searched") for against in ("query", "support")]
_USUAL_WEIGHTS = {
    "embedding": 4.0,
    "own_embedding": 2.0,
    "cnn": 0.1,
    "lexical": 2.0,
    "borrowed_words": 4.0,
    "together": 2.0,
    "sentences": 2.0,
    "popularity": 0.0,
    "unlinked": 0.0,
}
_BLOCK = {"cpu": 2**13, "cuda": 2**18}  # articles at a time


class HybridBatch(NamedTuple):
    bags: Bags  # the queries, then the candidates, then the support articles
    support_owners: Tensor
    support_weights: Tensor
    masked: Tensor  # [queries, candidates]; query i's answer is candidate i
    pairs: MatchingBatch | None


class Views(NamedTuple):
    """Some texts, in each of the forms that a part scores."""

    tokens: Ragged
    own: np.ndarray
    embedding: np.ndarray
    words: csr_array | None
    groups: csr_array | None
    sentences: np.ndarray | None


class PolarHybrid(Blended, ArticleModel):
    Config = PolarHybridConfig
    config: PolarHybridConfig

    def __init__(self, config: PolarHybridConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        sentence_dim = sizes.sentence_dim * config.sentences
        self.encoder = ArticleEmbedding(sizes, config.dim, config.word_dropout, sentence_dim)
        self.polar = MatchingNetwork(config, sizes) if config.cnn_share else None
        used = {
            "embedding": True,
            "cnn": config.cnn_share,
            "lexical": config.lexical,
            "borrowed_words": config.lexical and config.links,
            "sentences": sentence_dim,
        }
        self.parts = [part for part in _USUAL_WEIGHTS if used.get(part, config.links)]
        self.blend = nn.Parameter(self.usual_blend(), False)
        self._kept: Views | None = None

    @property
    def reads_sentences(self) -> bool:
        return "sentences" in self.parts

    @property
    def uses_every_weight(self) -> bool:
        return True

    @classmethod
    def idle_keys(cls, config: PolarHybridConfig, sizes: Sizes) -> set[str]:
        return (
            MatchingNetwork.idle_keys(config, sizes)
            if config.cnn_share
            else {"alpha", "beta", "dropout", "terms"}
        )

    @classmethod
    def task_class(cls) -> type:
        from dist_rec.models.polar_hybrid.task import PolarHybridTask

        return PolarHybridTask

    @property
    def matching_network(self) -> MatchingNetwork | None:
        return self.polar

    def score_parts(self, corpus: Ragged, query: int, article: int, searched: bool) -> dict[str, float]:
        weights = self.blend[USES.index(("searched" if searched else "listed", "query"))].tolist()
        terms = zip(self.parts, weights, self.part_scorers(corpus), strict=True)
        pair = np.array([query]), np.array([article])
        return {name: weight * float(score(*pair)[0]) for name, weight, score in terms}

    @property
    def priors(self) -> np.ndarray:
        """Which parts look at the candidate alone."""
        return np.isin(self.parts, ["popularity", "unlinked"])

    def usual_blend(self) -> Tensor:
        return torch.tensor([_USUAL_WEIGHTS[part] for part in self.parts]).repeat(len(USES), 1)

    def described_blend(self) -> dict[str, Any]:
        rows = zip(USES, self.blend.tolist(), strict=True)
        return {"_".join(use): dict(zip(self.parts, row, strict=True)) for use, row in rows}

    @torch.no_grad()
    def initialise(self, data: TrainingData) -> None:
        documents = torch.from_numpy(data.word_documents())
        self.statistics.keep(documents=documents, counts=torch.tensor(data.item_counts()))
        self.rarity = idf(documents, self.sizes.items).numpy()  # on the host, for the prefetch thread
        self.encoder.start_from(torch.from_numpy(data.word_vectors()), documents)
        if self.polar is not None:
            self.polar.initialise(data)
        if "sentences" in self.parts:
            vectors = torch.from_numpy(stored_sentences(data))
            written = vectors.any(1, keepdim=True)
            centre = vectors.sum(0) / written.sum()
            self.statistics.keep(sentences=F.normalize(vectors - centre) * written, sentence_centre=centre)

    def measure(self, corpus: Ragged, graph: Graph) -> None:
        self._keep_tables(corpus, tables.neighbours(graph.links), tables.memberships(graph.groups))

    def unlinked_articles(self) -> np.ndarray:
        return np.flatnonzero(np.diff(tables.as_matrix(self.statistics, "linked").indptr) == 0)

    def add_stand_ins(self, corpus: Ragged, stand_ins: csr_array) -> None:
        """Link articles that have no link to others like them, so that they compete on equal terms."""
        linked, groups = (tables.as_matrix(self.statistics, name) for name in ("linked", "groups"))
        self._keep_tables(corpus, linked + stand_ins, tables.with_borrowed_groups(groups, stand_ins))

    def _keep_tables(self, corpus: Ragged, linked: csr_array, groups: csr_array) -> None:
        matrices = {"linked": linked, "groups": groups}
        if self.config.lexical:
            matrices["expanded"] = tables.expanded(self._tf_idf(corpus), linked)
        for name, matrix in matrices.items():
            self.statistics.keep(**tables.as_tensors(name, matrix))

    def parameter_groups(self) -> list[dict[str, Any]]:
        own: list[dict[str, Any]] = [{"params": list(self.encoder.parameters())}]
        return own if self.polar is None else own + self.polar.parameter_groups()

    def batch(self, corpus: Ragged, episodes: Episodes, rng: np.random.Generator) -> HybridBatch:
        triples, support, pairs = episodes.triples, episodes.support, None
        numbers = np.concatenate([triples.queries, episodes.candidates, support.values])
        if self.polar is not None:
            count = int(np.ceil(len(triples.queries) * self.config.cnn_share))
            pairs = self.polar.batch(corpus, Triples(*(column[:count] for column in triples)), rng)
        arrays = support.owners, episodes.support_weights, episodes.masked
        owners, weights, masked = map(torch.from_numpy, arrays)
        return HybridBatch(Bags.of(corpus, numbers, self.rarity), owners, weights, masked, pairs)

    def forward(self, batch: HybridBatch) -> Tensor:
        sizes = [*batch.masked.shape, len(batch.support_owners)]
        queries, candidates, support = self.encoder(batch.bags, self._sentences()).split(sizes)
        queries = queries.index_add(0, batch.support_owners, support * batch.support_weights[:, None])
        logits = (F.normalize(queries, eps=1e-3) @ candidates.T).float() / self.config.temperature
        logits = logits.masked_fill(batch.masked, -torch.inf)
        # Each query picks its answer among the candidates, and each answer its query.
        loss = -logits.log_softmax(1).diagonal().sum() - logits[:, : sizes[0]].log_softmax(0).diagonal().sum()
        return loss if self.polar is None else loss + self.polar(batch.pairs)

    def _sentences(self) -> Tensor | None:
        return self.statistics["sentences"] if "sentences" in self.parts else None

    def _tf_idf(self, corpus: Ragged) -> csr_array:
        return tables.tf_idf(corpus, self.statistics.on_host("documents"), self.sizes.items)

    @torch.no_grad()
    def own_vectors(self, corpus: Ragged, sentences: Tensor | None = None) -> Tensor:
        rarity = idf(torch.from_numpy(self.statistics.on_host("documents")), self.sizes.items).numpy()
        sentences = self._sentences() if sentences is None else sentences
        size = _BLOCK[self.device.type]
        blocks = np.split(np.arange(len(corpus)), range(size, len(corpus), size))
        bags = (Bags.of(corpus, block, rarity).sent_to(self.device) for block in blocks)
        return finite(torch.cat([self.encoder(block, sentences) for block in bags]).cpu())

    def _views(self, corpus: Ragged) -> Views:
        """The catalogue's. A loaded model, whose weights cannot change, works them out only once."""
        if self._kept is not None and self._kept.tokens is corpus:
            return self._kept
        own = self.own_vectors(corpus)
        links = [
            tables.as_matrix(self.statistics, name) for name in ("linked", "groups") if self.config.links
        ]
        sentences = self.statistics.on_host("sentences") if self.reads_sentences else None
        views = self._viewed(corpus, own, own, sentences, *links)
        self._kept = None if self.encoder.words.requires_grad else views
        return views

    def _viewed(
        self,
        tokens: Ragged,
        own: Tensor,
        catalogue: Tensor,
        sentences: np.ndarray | None,
        linked: csr_array | None = None,
        groups: csr_array | None = None,
    ) -> Views:
        around = None if linked is None else F.normalize(torch.from_numpy(linked @ catalogue.numpy()))
        return Views(
            tokens,
            own.numpy(),
            (own if around is None else F.normalize(own + around)).numpy(),
            self._tf_idf(tokens) if self.config.lexical else None,
            groups,
            sentences,
        )

    def embedding(self, corpus: Ragged) -> np.ndarray:
        return self._views(corpus).embedding

    def lexicon(self, corpus: Ragged) -> tuple[csr_array, csr_array] | None:
        if (words := self._views(corpus).words) is None:
            return None
        return words, tables.as_matrix(self.statistics, "expanded") if self.config.links else words

    def part_scorers(self, corpus: Ragged, asked: Views | None = None) -> list[PairScorer]:
        """A scorer for each of `parts`. Its queries are rows of `asked`, or else articles."""
        known = self._views(corpus)
        queries = asked or known
        scorers = {
            "embedding": row_products(queries.embedding, known.embedding),
            "own_embedding": row_products(queries.own, known.own),
            "lexical": row_products(queries.words, known.words),
            "sentences": row_products(queries.sentences, known.sentences),
        }
        if self.polar is not None:
            cnn = self.polar.scorer(corpus.followed_by(asked.tokens) if asked else corpus).query
            scorers["cnn"] = (lambda left, right: cnn(left + len(corpus), right)) if asked else cnn
        if "borrowed_words" in self.parts:
            scorers["borrowed_words"] = row_products(
                queries.words, tables.as_matrix(self.statistics, "expanded")
            )
        if self.config.links:
            shared, counts = (
                row_products(queries.groups, known.groups),
                self.statistics.on_host("counts"),
            )
            scorers["together"] = lambda left, right: np.sqrt(shared(left, right))
            scorers["popularity"] = lambda left, right: np.log1p(counts[right])
            scorers["unlinked"] = lambda left, right: counts[right] == 0
        return [scorers[part] for part in self.parts]

    def question(self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None) -> Question:
        """The text is taken as an article without links, and so borrows those of its nearest."""
        known, links, centred = self._views(corpus), [], None
        if sentences is not None:
            centred = F.normalize(
                torch.from_numpy(sentences).to(self.device) - self.statistics["sentence_centre"]
            )
        own = self.own_vectors(tokens, centred)
        if known.groups is not None:
            alike = csr_array((own.numpy() @ known.own.T).clip(min=0))
            stand_ins = strongest(alike, self.config.stand_ins).sign()
            links = [stand_ins, tables.borrowed_groups(known.groups, stand_ins)]
        on_host = None if centred is None else centred.cpu().numpy()
        asked = self._viewed(tokens, own, torch.from_numpy(known.own), on_host, *links)
        scorers = self.part_scorers(corpus, asked)
        return Question(
            asked.embedding,
            asked.words,
            lambda articles, searched: self.blended(scorers, searched).query(
                np.zeros(len(articles), int), articles
            ),
        )

    def scorer(self, corpus: Ragged, searching: bool = False) -> Scorer:
        return self.blended(self.part_scorers(corpus), searching)

    def blended(self, scorers: list[PairScorer], searching: bool) -> Scorer:
        def scorer(against: str) -> PairScorer:
            weights = self.blend[USES.index(("searched" if searching else "listed", against))].tolist()
            terms = [(weight, score) for weight, score in zip(weights, scorers, strict=True) if weight]
            return lambda left, right: sum(
                (np.float32(weight) * score(left, right).astype(np.float32) for weight, score in terms),
                np.zeros(len(left), np.float32),
            )

        return Scorer(scorer("query"), scorer("support"), self.config.dislike)

    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        return torch.from_numpy(self.scorer(corpus).query(left, right))
