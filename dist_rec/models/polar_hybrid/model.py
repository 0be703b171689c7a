"""`polar_hybrid` assembled. docs/polar_hybrid.md gives the formulas."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.prepared import Sizes
from dist_rec.models.article_scoring import NewArticles, TextQuery
from dist_rec.models.base import Blended
from dist_rec.models.first_stage import Arrays, FirstStage, prefixed, under
from dist_rec.models.pair_scorer import Mode, Scorer
from dist_rec.models.polar_hybrid.clicks import MODES, ClickWeights
from dist_rec.models.polar_hybrid.columns import CatalogueFeatures
from dist_rec.models.polar_hybrid.config import PolarHybridConfig
from dist_rec.models.polar_hybrid.network import HybridNetwork
from dist_rec.models.polar_hybrid.representations import Representations
from dist_rec.models.polar_hybrid.scoring import EncodedCorpus, Scoring, SecondStage
from dist_rec.models.polar_hybrid.tables import LinkTables, borrowed_groups
from dist_rec.models.polar_hybrid.wording import Wording
from dist_rec.parallel.row_blocks import ALONE
from dist_rec.parallel.world import World
from dist_rec.search.word_index import WordIndex, is_large

# The rows of `blend`: what the candidates are, and what they are scored against.
BLENDS = [(mode, against) for mode in ("listed", "searched") for against in ("query", "support")]
PRIORS = ("popularity", "unlinked")
_DEFAULT_SUPPORT = {"listed": 1.0, "searched": 0.5, "feed": 1.0}  # the clicks' share of the query's weights
_DEFAULT_WEIGHTS = {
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


class PolarHybrid(Blended, HybridNetwork):
    Config = PolarHybridConfig

    def __init__(self, config: PolarHybridConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        used = {
            "embedding": True,
            "cnn": self.polar is not None,
            "lexical": config.lexical,
            "phrases": config.lexical,
            "borrowed_words": config.lexical and config.links,
            "sentences": self.reads_sentences,
        }
        self.parts = [part for part in _DEFAULT_WEIGHTS if used.get(part, config.links)]
        self.similarities = [part for part in self.parts if part not in ("cnn", *PRIORS)]
        self.blend = nn.Parameter(self.usual_blend(), False)
        # These two come after the best epoch.
        self.click_weights: Tensor | None = None  # a row for each of `MODES`, on the host
        self.second_stage: SecondStage | None = None
        self.fit_report: dict[str, Any] = {}
        self._encoded: EncodedCorpus | None = None
        self._link_tables: LinkTables | None = None

    def usual_blend(self) -> Tensor:
        weights = _DEFAULT_WEIGHTS if self.sizes.grades else _DEFAULT_WEIGHTS | _TEXT_ALONE_WEIGHTS
        blend = torch.tensor([weights[part] for part in self.parts]).repeat(len(BLENDS), 1)
        if "cnn" in self.parts:  # in a search it costs most of the time, and earns next to no weight
            blend[BLENDS.index(("searched", "query")), self.parts.index("cnn")] = 0
        return blend

    def query_weights(self, mode: Mode) -> dict[str, float]:
        return dict(zip(self.parts, self.blend[BLENDS.index((mode, "query"))].tolist(), strict=True))

    def default_clicks(self, mode: Mode) -> Tensor:
        weights = self.query_weights("listed" if mode == "listed" else "searched")
        similarities = [_DEFAULT_SUPPORT[mode] * weights[name] for name in self.similarities]
        return ClickWeights.default(mode, similarities, len(PRIORS) * self.config.links)

    def _clicks(self, mode: Mode) -> Tensor:
        if self.click_weights is None:
            return self.default_clicks(mode)
        return self.click_weights[MODES.index(mode)]

    def described_blend(self) -> dict[str, Any]:
        described = {f"{mode}_query": self.query_weights(mode) for mode in MODES if mode != "feed"}
        for mode in MODES:
            weights = ClickWeights.of(self._clicks(mode), len(self.similarities))
            values = torch.cat([weights.similarities, weights.priors]).tolist()
            named = dict(zip([*self.similarities, *PRIORS], values, strict=False))
            described[f"{mode}_support"] = dict.fromkeys(self.parts, 0.0) | named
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
        self._link_tables = None
        self.click_weights = tensors.get("click_weights")
        self.second_stage = SecondStage.stored(tensors)
        later = {"click_weights", *(self.second_stage.tensors() if self.second_stage else ())}
        super().restore({name: value for name, value in tensors.items() if name not in later})

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._encoded = None
        return super().train(mode)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self._encoded = None
        return super().load_state_dict(state_dict, strict, assign)

    def keep(
        self,
        tables: LinkTables | None,
        second_stage: SecondStage | None = None,
        encoded: EncodedCorpus | None = None,
    ) -> None:
        """`encoded` is the corpus under these tables, if the caller has it."""
        if tables is not None:
            self.statistics.keep(**tables.tensors())
            self._link_tables = tables
        self.second_stage = second_stage
        self._encoded = encoded

    def encoded(self, corpus: Ragged, world: World = ALONE) -> EncodedCorpus:
        """It is kept until the model trains on."""
        if self._encoded is not None and self._encoded.articles.tokens is corpus:
            return self._encoded
        articles = self.unlinked_representations(corpus, world)
        return self._kept(articles.with_tables(self._tables(), world) if self.config.links else articles)

    def _kept(self, articles: Representations) -> EncodedCorpus:
        encoded = EncodedCorpus(articles, self.second_stage.columns if self.second_stage else None)
        self._encoded = None if self.training else encoded
        return encoded

    def _tables(self) -> LinkTables:
        if self._link_tables is None:
            self._link_tables = LinkTables.stored(self.statistics.__contains__, self.statistics.on_host)
        return self._link_tables

    def embedding(self, corpus: Ragged, world: World = ALONE) -> np.ndarray:
        return self.encoded(corpus, world).articles.embedding

    def lexicon(self, corpus: Ragged, world: World = ALONE) -> WordIndex | None:
        return self.encoded(corpus, world).articles.lexicon

    def first_stage(self, corpus: Ragged, world: World = ALONE, is_coded: bool = False) -> FirstStage:
        articles = self.encoded(corpus, world).articles
        if is_coded and is_large(len(corpus)) and not articles.embedding_codes:
            articles = self._kept(articles.with_codes(world)).articles
        return FirstStage(articles.embedding, articles.embedding_codes, articles.lexicon)

    def corpus_arrays(self, corpus: Ragged) -> dict[str, np.ndarray]:
        """A small corpus is encoded again in a moment, which keeps its files small."""
        if not is_large(len(corpus)):
            return {}
        articles = self.encoded(corpus).articles
        arrays = self.wording(corpus).arrays() if self.config.lexical else {}
        if self.config.links:
            arrays |= {"own": articles.own} | prefixed("own_index", articles.own_codes or {})
        if index := articles.word_indexes.get("expanded"):
            arrays |= prefixed("expanded_index", index.arrays())
        return arrays

    def open_corpus(self, arrays: Arrays, codes: Arrays | None) -> Ragged:
        if self._encoded is not None and self._encoded.articles.tokens.values is arrays["tokens"]:
            return self._encoded.articles.tokens
        corpus = super().open_corpus(arrays, codes)
        if "own" not in arrays and "phrase_keys" not in arrays:
            return corpus
        if self.config.lexical:
            self._wording = Wording.stored(corpus, arrays)
        articles = self.unlinked_representations(corpus, own=arrays.get("own", arrays["vectors"]))
        articles = replace(articles, embedding=arrays["vectors"], own_codes=codes, embedding_codes=codes)
        if self.config.links:
            tables = self._tables()
            indexes = dict(articles.word_indexes)
            if tables.expanded is not None:
                indexes["expanded"] = WordIndex(
                    tables.expanded, articles.words, under("expanded_index", arrays)
                )
            own_codes = under("own_index", arrays)
            articles = replace(
                articles, groups=tables.groups, tables=tables, word_indexes=indexes, own_codes=own_codes
            )
        self._kept(articles)
        return corpus

    def scoring_of(self, encoded: EncodedCorpus, text: Representations | None = None) -> Scoring:
        """The queries are the corpus's own articles, or else the `text`."""
        corpus = encoded.articles.tokens
        polar = self.polar
        if polar is None:
            return Scoring(encoded, text or encoded.articles)

        def cnn(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            if text is None:
                return polar.scorer(corpus).query(left, right)
            pairs = text.tokens.followed_by(corpus.take(right))
            return polar.scorer(pairs).query(left, len(text.tokens) + np.arange(len(right)))

        return Scoring(encoded, text or encoded.articles, {"cnn": cnn})

    def scorer_of(self, scoring: Scoring, mode: Mode) -> Scorer:
        stage = self.second_stage if mode == "searched" else None
        query = None if mode == "feed" else scoring.query_scorer(self.query_weights(mode), stage)
        proposals = scoring.proposals if stage else None
        return scoring.scorer(query, self._clicks(mode), self.config.dislike, proposals)

    def scorer(self, corpus: Ragged, mode: Mode = "listed") -> Scorer:
        return self.scorer_of(self.scoring_of(self.encoded(corpus)), mode)

    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        return torch.from_numpy(self.scorer(corpus).query(left, right))

    def score_parts(self, corpus: Ragged, query: int, article: int, mode: Mode) -> dict[str, float]:
        return self._score_parts(self.scoring_of(self.encoded(corpus)), query, article, mode)

    def _score_parts(self, scoring: Scoring, query: int, article: int, mode: Mode) -> dict[str, float]:
        pair = np.array([query]), np.array([article])
        weights = self.query_weights(mode)
        parts = {name: weight * float(scoring.parts[name](*pair)[0]) for name, weight in weights.items()}
        if mode == "searched" and self.second_stage is not None:
            score = float(self.scorer_of(scoring, mode).query(*pair)[0])
            parts["reranker"] = score - sum(parts.values())
        return parts

    def text_query(
        self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None
    ) -> TextQuery:
        """The text is taken as an article without links, and so borrows those of its nearest."""
        encoded = self.encoded(corpus)
        articles = encoded.articles
        query = self.unlinked_texts(corpus, tokens, sentences)
        if articles.groups is not None:
            stand_ins = self._nearest(articles, query.own, Ragged.empty(1))
            query = query.with_links(stand_ins, borrowed_groups(articles.groups, stand_ins), articles.own)
        scoring = self.scoring_of(encoded, query)
        scorer = partial(self.scorer_of, scoring)
        return TextQuery(tokens, query.embedding, query.words, scorer, partial(self._score_parts, scoring, 0))

    def _stand_ins(self, articles: Representations, numbers: np.ndarray) -> csr_array:
        return self._nearest(articles, articles.own[numbers], Ragged.singles(numbers))

    def _nearest(self, articles: Representations, vectors: np.ndarray, excluded: Ragged) -> csr_array:
        """Link each vector to its nearest articles. One without text is near to none."""
        nearest, cosines = articles.own_index.search(vectors, self.config.stand_ins, excluded)
        return counts_matrix(nearest.where(cosines > 0), len(articles.own))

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
            articles = self.unlinked_representations(new.corpus)
            tables = self._tables()
            if len(new.added):
                tables = tables.with_articles(articles.words, self._stand_ins(articles, new.added))
            if len(unlinked := tables.without_links(new.rewritten)):
                tables = tables.with_stand_ins(unlinked, self._stand_ins(articles, unlinked))
            tables = tables.with_words(articles.words, new.rewritten)
        stage = self.second_stage
        self.keep(tables, stage and replace(stage, columns=self.columns(new.catalogue)))

    def columns(self, catalogue: Catalogue) -> CatalogueFeatures:
        if self.config.catalogue:
            return CatalogueFeatures.of(catalogue)
        return CatalogueFeatures.none(len(catalogue))
