"""The ways in which a model scores pairs of articles."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.models.base import Model, finite
from dist_rec.models.first_stage import Arrays, FirstStage, coded, stored_corpus
from dist_rec.models.pair_scorer import Mode, Scorer, no_scores
from dist_rec.parallel.row_blocks import ALONE, rows_in, sparse_rows
from dist_rec.parallel.world import World
from dist_rec.search.word_index import WordIndex


class TextQuery(NamedTuple):
    """A text that is not in the catalogue, as a query."""

    tokens: Ragged
    vector: np.ndarray | None  # a row like those of `embedding`
    words: csr_array | None  # one like the queries of `lexicon`
    scorer: Callable[[Mode], Scorer]  # like `ArticleModel.scorer`, with the text as query number 0
    score_parts: Callable[[int, Mode], dict[str, float]] = lambda article, mode: {}

    @property
    def vectors(self) -> list[np.ndarray | csr_array]:
        """It has one for each source of candidates."""
        return [vector for vector in (self.vector, self.words) if vector is not None]


class WordMatcher(Protocol):
    """A network that scores a pair by the weighted cosines of its words, as POLAR's does."""

    def word_weights(self, corpus: Ragged, articles: np.ndarray) -> list[np.ndarray]:
        """Return the ids, unit vectors, local weights and global weights of the tokens that are read."""


class NewArticles(NamedTuple):
    """Articles that join a saved model, numbered after the others, and known ones whose text has changed."""

    corpus: Ragged  # the word ids of all articles, and
    catalogue: Catalogue  # their other columns
    texts: pa.Array  # of the rewritten ones and then of the added ones, as are
    sentences: np.ndarray | None  # their sentence vectors, if the model reads any
    rewritten: np.ndarray  # their numbers
    old_tokens: Ragged  # their word ids so far

    @property
    def added(self) -> np.ndarray:
        return np.arange(len(self.corpus) - len(self.texts) + len(self.rewritten), len(self.corpus))

    def documents(self, words: int) -> Tensor:
        """For each word id, how many more articles use it now."""
        tokens = self.corpus.take(np.concatenate([self.rewritten, self.added]))
        now, before = (counts_matrix(texts, words + 1).sign().sum(0) for texts in (tokens, self.old_tokens))
        return torch.from_numpy(now - before)

    def placed(self, stored: Tensor, rows: Tensor) -> Tensor:
        """Return a row for every article, from the `stored` ones and a row for each of the `texts`."""
        table = torch.cat([stored, rows[len(self.rewritten) :]])
        table[self.rewritten] = rows[: len(self.rewritten)]
        return table


def differing(stored: Tensor, vectors: Tensor) -> np.ndarray:
    """Mark the unit vectors that differ by more than half precision or another device explains."""
    return ((stored - vectors).norm(dim=1) > 0.02).cpu().numpy()


class ArticleModel(Model):
    """Scores pairs of articles. A `corpus` holds every article's word ids.

    Where a method is given a `world`, all its ranks call it, and share the work.
    """

    kind = "articles"
    reads_raw_text: ClassVar[bool] = False  # and so needs no word of the vocabulary

    @abstractmethod
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        """c(left[i], right[i]) in evaluation mode. It must not depend on the other pairs."""

    @abstractmethod
    def embedding(self, corpus: Ragged, world: World = ALONE) -> np.ndarray | None:
        """A vector for each article, whose inner products propose candidates; None for a `LexicalModel`."""

    def scorer(self, corpus: Ragged, mode: Mode = "listed") -> Scorer:
        def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return finite(self.score_pairs(corpus, left, right)).cpu().numpy()

        return Scorer(no_scores if mode == "feed" else score, score)

    @property
    def matching_network(self) -> WordMatcher | None:
        """POLAR's network, if it has one. Its matrices explain a pair."""
        return None

    def score_parts(self, corpus: Ragged, query: int, article: int, mode: Mode) -> dict[str, float]:
        """The named terms of a pair's score, if that is a sum."""
        return {}

    def lexicon(self, corpus: Ragged, world: World = ALONE) -> WordIndex | None:
        """Each article as a query and as a result, if products of sparse vectors propose candidates."""
        return None

    def first_stage(self, corpus: Ragged, world: World = ALONE, is_coded: bool = False) -> FirstStage:
        """Coding the vectors of a large corpus takes as long as some thousands of exact searches."""
        vectors = self.embedding(corpus, world)
        return FirstStage(vectors, coded(vectors, world) if is_coded else None, self.lexicon(corpus, world))

    def corpus_arrays(self, corpus: Ragged) -> dict[str, np.ndarray]:
        """Return what is worth saving beside the word ids and the `first_stage`, which was just made."""
        return {}

    def open_corpus(self, arrays: Arrays, codes: Arrays | None) -> Ragged:
        """Return the corpus of a saved model, and take up what `corpus_arrays` saved."""
        return stored_corpus(arrays)

    def text_query(
        self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None
    ) -> TextQuery:
        """This serves a model that knows an article by its words alone."""

        def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            articles, places = np.unique(right, return_inverse=True)
            return self.scorer(tokens.followed_by(corpus.take(articles))).query(left, len(tokens) + places)

        lexicon = self.lexicon(tokens)
        scorer = self.scorer(corpus)._replace(query=score)
        return TextQuery(
            tokens, self.embedding(tokens), lexicon.queries if lexicon else None, lambda mode: scorer
        )

    def has_other_sentences(
        self, numbers: np.ndarray, texts: pa.Array, sentences: np.ndarray | None
    ) -> np.ndarray:
        """Mark the articles whose stored sentence vectors, if the model has any, are not of these texts."""
        return np.zeros(len(numbers), bool)

    def add_articles(self, new: NewArticles) -> None:
        """Make a loaded model score new and rewritten articles, without training. Its `sizes` count them."""


class LexicalModel(ArticleModel):
    """Its score is a product of sparse vectors, so a corpus search needs no other first stage."""

    has_vectors = False
    is_symmetric: ClassVar[bool] = True  # whether an article has the same vector as a query and as a result

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        return False

    @abstractmethod
    def sparse(self, articles: Ragged, as_query: bool) -> csr_array: ...

    def embedding(self, corpus: Ragged, world: World = ALONE) -> None:
        return None

    def lexicon(self, corpus: Ragged, world: World = ALONE) -> WordIndex:
        def vectors(as_query: bool) -> csr_array:
            return sparse_rows(len(corpus), lambda rows: self.sparse(rows_in(corpus, rows), as_query), world)

        return WordIndex(vectors(as_query=False), None if self.is_symmetric else vectors(as_query=True))
