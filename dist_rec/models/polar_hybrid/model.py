"""`polar_hybrid` assembled. docs/polar_hybrid.md gives the formulas."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, vstack
from torch import Tensor, nn

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import strongest
from dist_rec.data.articles.triples import Triples
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.prepared import Sizes
from dist_rec.data.text.sentences import stored_sentences
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import ArticleModel, NewArticles, Question, differing
from dist_rec.models.base import Blended, finite
from dist_rec.models.pair_scorer import Scorer
from dist_rec.models.polar.network import MatchingBatch, MatchingNetwork
from dist_rec.models.polar_hybrid import clicks
from dist_rec.models.polar_hybrid.clicks import ClickWeights
from dist_rec.models.polar_hybrid.columns import Columns
from dist_rec.models.polar_hybrid.config import PolarHybridConfig
from dist_rec.models.polar_hybrid.embedding import ArticleEmbedding, Bags
from dist_rec.models.polar_hybrid.episodes import Episodes
from dist_rec.models.polar_hybrid.phrases import Phrases
from dist_rec.models.polar_hybrid.scoring import Library, Scoring, SecondStage
from dist_rec.models.polar_hybrid.tables import LinkTables, borrowed_groups, tf_idf
from dist_rec.models.polar_hybrid.views import Views, all_cosines
from dist_rec.nn.link_votes import query_blocks
from dist_rec.nn.word_vectors import idf

# The rows of `blend`: what the candidates are, and what they are scored against.
USES = [(candidates, against) for candidates in ("listed", "searched") for against in ("query", "support")]
PRIORS = ("popularity", "unlinked")
_USUAL_SUPPORT = {
    "listed": 1.0,
    "searched": 0.5,
    "feed": 1.0,
}  # of the query's weights, unless they are fitted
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
    "phrases": 2.0,
}
# Without links, the embedding and the borrowed words only smooth a text with those nearest to it.
_TEXT_ALONE_WEIGHTS = {"embedding": 1.0, "own_embedding": 4.0, "lexical": 3.0, "phrases": 5.0}
_BLOCK = {"cpu": 2**13, "cuda": 2**18}  # articles at a time


class HybridBatch(NamedTuple):
    bags: Bags  # the queries, then the candidates, then the support articles
    support_owners: Tensor
    support_weights: Tensor
    masked: Tensor  # [queries, candidates]; query i's answer is candidate i
    pairs: MatchingBatch | None


class PolarHybrid(Blended, ArticleModel):
    Config = PolarHybridConfig
    config: PolarHybridConfig

    def __init__(self, config: PolarHybridConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        sentence_dim = sizes.sentence_dim * config.sentences
        self.encoder = ArticleEmbedding(sizes, config.dim, config.word_dropout, sentence_dim)
        self.polar = MatchingNetwork(config, sizes) if config.cnn_share and sizes.grades else None
        used = {
            "embedding": True,
            "cnn": self.polar is not None,
            "lexical": config.lexical,
            "phrases": config.lexical,
            "borrowed_words": config.lexical and config.links,
            "sentences": sentence_dim,
        }
        self.parts = [part for part in _USUAL_WEIGHTS if used.get(part, config.links)]
        self.similarities = [part for part in self.parts if part not in ("cnn", *PRIORS)]
        self.blend = nn.Parameter(self.usual_blend(), False)
        # These two come after the best epoch. A model of format 1 has neither.
        self.click_weights: Tensor | None = None  # a row for each of `clicks.USES`, on the host
        self.second_stage: SecondStage | None = None
        self.fit_report: dict[str, Any] = {}
        self._library: Library | None = None
        self._kept_phrases: tuple[Ragged, Phrases, csr_array] | None = None

    @property
    def reads_sentences(self) -> bool:
        return "sentences" in self.parts

    @property
    def uses_every_weight(self) -> bool:
        return True

    @classmethod
    def idle_keys(cls, config: PolarHybridConfig, sizes: Sizes) -> set[str]:
        if not (config.cnn_share and (sizes.grades or not sizes.items)):
            return {"alpha", "beta", "dropout", "terms"}
        return MatchingNetwork.idle_keys(config, sizes)

    @classmethod
    def task_class(cls) -> type:
        from dist_rec.models.polar_hybrid.task import PolarHybridTask

        return PolarHybridTask

    @property
    def matching_network(self) -> MatchingNetwork | None:
        return self.polar

    def usual_blend(self) -> Tensor:
        usual = _USUAL_WEIGHTS if self.sizes.grades else _USUAL_WEIGHTS | _TEXT_ALONE_WEIGHTS
        blend = torch.tensor([usual[part] for part in self.parts]).repeat(len(USES), 1)
        if "cnn" in self.parts:  # in a search it costs most of the time, and earns next to no weight
            blend[USES.index(("searched", "query")), self.parts.index("cnn")] = 0
        return blend

    def query_weights(self, candidates: str) -> dict[str, float]:
        return dict(zip(self.parts, self.blend[USES.index((candidates, "query"))].tolist(), strict=True))

    def usual_clicks(self, use: str) -> Tensor:
        weights = self.query_weights("listed" if use == "listed" else "searched")
        similarities = [_USUAL_SUPPORT[use] * weights[name] for name in self.similarities]
        return ClickWeights.usual(use, similarities, len(PRIORS) * self.config.links)

    def _clicks(self, use: str) -> Tensor:
        return (
            self.usual_clicks(use)
            if self.click_weights is None
            else self.click_weights[clicks.USES.index(use)]
        )

    def described_blend(self) -> dict[str, Any]:
        described = {f"{use}_query": self.query_weights(use) for use in ("listed", "searched")}
        for use in clicks.USES:
            weights = ClickWeights.of(self._clicks(use), len(self.similarities))
            values = zip(
                [*self.similarities, *PRIORS], [*weights.similarities, *weights.priors], strict=False
            )
            described[f"{use}_support"] = dict.fromkeys(self.parts, 0.0) | {n: float(w) for n, w in values}
        return described

    def described(self) -> dict[str, Any]:
        return super().described() | {"reranker": self.fit_report}

    def fitted_on_validation(self) -> dict[str, Tensor]:
        fitted = super().fitted_on_validation()
        if self.click_weights is not None:
            fitted["click_weights"] = self.click_weights
        if self.second_stage is not None:
            fitted |= self.second_stage.fitted()
        return fitted

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors() | (self.second_stage.tensors() if self.second_stage else {})
        return tensors if self.click_weights is None else tensors | {"click_weights": self.click_weights}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.click_weights = tensors.get("click_weights")
        self.second_stage = SecondStage.stored(tensors)
        later = {"click_weights", *(self.second_stage.tensors() if self.second_stage else ())}
        super().restore({name: value for name, value in tensors.items() if name not in later})

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._library = None
        return super().train(mode)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self._library = None
        missing = len(self.parts) - state_dict["blend"].shape[1]  # format 1 has no `phrases`
        padded = {**state_dict, "blend": F.pad(state_dict["blend"], (0, missing))}
        return super().load_state_dict(padded, strict, assign)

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

    def keep(self, tables: LinkTables | None, second_stage: SecondStage | None = None) -> None:
        if tables is not None:
            self.statistics.keep(**tables.tensors())
        self.second_stage = second_stage
        self._library = None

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
        bags = batch.bags if self.sizes.grades else batch.bags.halved(sizes[0], self.sizes.words)
        sentences = self._sentences()
        if sentences is not None and not self.sizes.grades:  # they would give the other half away
            sentences = 0 * sentences
        queries, candidates, support = self.encoder(bags, sentences).split(sizes)
        queries = queries.index_add(0, batch.support_owners, support * batch.support_weights[:, None])
        logits = (F.normalize(queries, eps=1e-3) @ candidates.T).float() / self.config.temperature
        logits = logits.masked_fill(batch.masked, -torch.inf)
        # Each query picks its answer among the candidates, and each answer its query.
        loss = -logits.log_softmax(1).diagonal().sum() - logits[:, : sizes[0]].log_softmax(0).diagonal().sum()
        return loss if self.polar is None else loss + self.polar(batch.pairs)

    def _sentences(self) -> Tensor | None:
        return self.statistics["sentences"] if "sentences" in self.parts else None

    def tf_idf(self, corpus: Ragged) -> csr_array | None:
        if not self.config.lexical:
            return None
        return tf_idf(corpus, self.statistics.on_host("documents"), self.sizes.items)

    @torch.no_grad()
    def own_vectors(self, corpus: Ragged, sentences: Tensor | None = None) -> Tensor:
        rarity = idf(torch.from_numpy(self.statistics.on_host("documents")), self.sizes.items).numpy()
        sentences = self._sentences() if sentences is None else sentences
        size = _BLOCK[self.device.type]
        blocks = np.split(np.arange(len(corpus)), range(size, len(corpus), size))
        bags = (Bags.of(corpus, block, rarity).sent_to(self.device) for block in blocks)
        return finite(torch.cat([self.encoder(block, sentences) for block in bags]).cpu())

    def _centred(self, sentences: np.ndarray) -> Tensor:
        vectors = torch.from_numpy(sentences).to(self.device)
        return F.normalize(vectors - self.statistics["sentence_centre"]) * vectors.any(1, keepdim=True)

    def unlinked_views(
        self, corpus: Ragged, texts: Ragged | None = None, sentences: Tensor | None = None
    ) -> Views:
        """Of the corpus, or of other `texts` with their centred `sentences`."""
        tokens = corpus if texts is None else texts
        own = self.own_vectors(tokens, sentences).numpy()
        on_host = None
        if self.reads_sentences:
            on_host = self.statistics.on_host("sentences") if sentences is None else sentences.cpu().numpy()
        phrases = self._phrases(corpus, tokens) if self.config.lexical else None
        return Views(tokens, own, own, self.tf_idf(tokens), phrases, on_host)

    def _phrases(self, corpus: Ragged, tokens: Ragged) -> csr_array:
        """They follow from the corpus alone, so training works them out only once."""
        if not (kept := self._kept_phrases) or kept[0] is not corpus:
            phrases = Phrases(corpus)
            kept = self._kept_phrases = corpus, phrases, phrases.of(corpus)
        return kept[2] if tokens is corpus else kept[1].of(tokens)

    def library(self, corpus: Ragged) -> Library:
        """It is kept until the model trains on."""
        if self._library is not None and self._library.views.tokens is corpus:
            return self._library
        views = self.unlinked_views(corpus)
        if self.config.links:
            views = views.with_tables(self._tables())
        library = Library(views, self.second_stage.columns if self.second_stage else None)
        self._library = None if self.training else library
        return library

    def _tables(self) -> LinkTables:
        return LinkTables.stored(lambda name: hasattr(self.statistics, name), self.statistics.on_host)

    def embedding(self, corpus: Ragged) -> np.ndarray:
        return self.library(corpus).views.embedding

    def lexicon(self, corpus: Ragged) -> tuple[csr_array, csr_array] | None:
        return self.library(corpus).views.lexicon

    def scoring_of(self, library: Library, text: Views | None = None) -> Scoring:
        """With the library's articles as queries, or else the `text`."""
        corpus, polar = library.views.tokens, self.polar
        if polar is None:
            return Scoring(library, text or library.views)

        def cnn(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            if text is None:
                return polar.scorer(corpus).query(left, right)
            pairs = text.tokens.followed_by(corpus.take(right))
            return polar.scorer(pairs).query(left, len(text.tokens) + np.arange(len(right)))

        return Scoring(library, text or library.views, {"cnn": cnn})

    def scorer_of(self, scoring: Scoring, use: str) -> Scorer:
        """`use` is one of `clicks.USES`."""
        stage = self.second_stage if use == "searched" else None
        query = None
        if use != "feed":
            query = scoring.query_scorer(self.query_weights(use), stage)
        return scoring.scorer(
            query, self._clicks(use), self.config.dislike, scoring.proposals if stage else None
        )

    def scorer(self, corpus: Ragged, searching: bool = False) -> Scorer:
        return self.scorer_of(self.scoring_of(self.library(corpus)), _use(searching))

    def feed_scorer(self, corpus: Ragged) -> Scorer:
        return self.scorer_of(self.scoring_of(self.library(corpus)), "feed")

    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        return torch.from_numpy(self.scorer(corpus).query(left, right))

    def score_parts(self, corpus: Ragged, query: int, article: int, searched: bool) -> dict[str, float]:
        return self._score_parts(self.scoring_of(self.library(corpus)), query, article, searched)

    def _score_parts(self, scoring: Scoring, query: int, article: int, searched: bool) -> dict[str, float]:
        pair, weights = (np.array([query]), np.array([article])), self.query_weights(_use(searched))
        parts = {name: weight * float(scoring.parts[name](*pair)[0]) for name, weight in weights.items()}
        if searched and self.second_stage is not None:
            parts["reranker"] = float(self.scorer_of(scoring, "searched").query(*pair)[0]) - sum(
                parts.values()
            )
        return parts

    def question(self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None) -> Question:
        """The text is taken as an article without links, and so borrows those of its nearest."""
        known = (library := self.library(corpus)).views
        asked = self.unlinked_views(corpus, tokens, None if sentences is None else self._centred(sentences))
        if known.groups is not None:
            cosines = all_cosines(asked.own, known.own)
            asked, stand_ins = replace(asked, own_cosines=cosines), self._nearest(cosines)
            asked = asked.linked(stand_ins, borrowed_groups(known.groups, stand_ins), known.own)
        scoring = self.scoring_of(library, asked)
        return Question(
            tokens,
            asked.embedding,
            asked.words,
            lambda searched: self.scorer_of(scoring, _use(searched)),
            lambda article, searched: self._score_parts(scoring, 0, article, searched),
        )

    def _nearest(self, cosines: np.ndarray) -> csr_array:
        if not self.config.stand_ins:
            return csr_array(cosines.shape, dtype=np.float32)
        count = min(self.config.stand_ins, cosines.shape[1])
        cells = np.nonzero((cosines >= np.partition(cosines, -count)[:, -count, None]) & (cosines > 0))
        return strongest(csr_array((cosines[cells], cells), cosines.shape), count).sign()

    def _stand_ins(self, views: Views, numbers: np.ndarray) -> csr_array:
        blocks = []
        for some in query_blocks(numbers, views.own.shape[0]):
            cosines = all_cosines(views.own[some], views.own)
            cosines[np.arange(len(some)), some] = 0
            blocks.append(self._nearest(cosines))
        return vstack(blocks, "csr")

    def has_other_sentences(
        self, numbers: np.ndarray, texts: pa.Array, sentences: np.ndarray | None
    ) -> np.ndarray:
        if sentences is None:
            return super().has_other_sentences(numbers, texts, sentences)
        return differing(self.statistics["sentences"][numbers], self._centred(sentences))

    @torch.no_grad()
    def add_articles(self, new: NewArticles) -> None:
        """They get stand-ins, like any article without a link."""
        tables = None
        documents = self.statistics["documents"]
        self.statistics.keep(documents=documents + new.documents(self.sizes.words).to(documents.device))
        if new.sentences is not None:
            self.statistics.keep(
                sentences=new.placed(self.statistics["sentences"], self._centred(new.sentences))
            )
        if self.polar is not None:
            self.polar.sizes = self.sizes
            self.polar.add_articles(new)
        if self.config.links:
            views = self.unlinked_views(new.corpus)
            tables = self._tables()
            if len(new.added):
                tables = tables.with_articles(views.words, self._stand_ins(views, new.added))
            if len(unlinked := tables.without_links(new.rewritten)):
                tables = tables.with_stand_ins(unlinked, self._stand_ins(views, unlinked))
            tables = tables.with_words(views.words, new.rewritten)
        stage = self.second_stage
        self.keep(tables, stage and replace(stage, columns=self.columns(new.catalogue)))

    def columns(self, catalogue: Catalogue) -> Columns:
        return Columns.of(catalogue) if self.config.catalogue else Columns.none(len(catalogue))


def _use(searched: bool) -> str:
    return "searched" if searched else "listed"
