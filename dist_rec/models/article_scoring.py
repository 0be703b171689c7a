"""The ways in which a model scores pairs of articles."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.data.catalogue import Catalogue
from dist_rec.data.matrices import counts_matrix
from dist_rec.data.ragged import Ragged
from dist_rec.data.scorer import Scorer, no_scores
from dist_rec.models.base import Model, finite

if TYPE_CHECKING:
    from dist_rec.models.layers.matching.network import MatchingNetwork


class Question(NamedTuple):
    """A text that is not in the catalogue, as a query."""

    tokens: Ragged
    vector: np.ndarray | None  # a row like those of `embedding`
    words: csr_array | None  # one like the queries of `lexicon`
    scorer: Callable[[bool], Scorer]  # like `ArticleModel.scorer`, with the text as query number 0
    score_parts: Callable[[int, bool], dict[str, float]] = lambda article, searched: {}


class NewArticles(NamedTuple):
    """Articles that join a saved model. They are numbered after the others."""

    corpus: Ragged  # the word ids of all articles, and
    catalogue: Catalogue  # their other columns
    texts: pa.Array  # of the new ones alone, as are
    sentences: np.ndarray | None  # their sentence vectors, if the model reads any

    @property
    def tokens(self) -> Ragged:
        return self.corpus.take(np.arange(len(self.corpus) - len(self.texts), len(self.corpus)))

    def documents(self, words: int) -> Tensor:
        """For each word id, how many of the new articles use it."""
        return torch.from_numpy(counts_matrix(self.tokens, words + 1).sign().sum(0))


class ArticleModel(Model):
    """Scores pairs of articles. A `corpus` holds every article's word ids."""

    kind = "articles"
    scoring = "pairs"
    reads_raw_text: ClassVar[bool] = False  # and so needs no word of the vocabulary

    @abstractmethod
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        """c(left[i], right[i]) in evaluation mode. It must not depend on the other pairs."""

    @abstractmethod
    def embedding(self, corpus: Ragged) -> np.ndarray | None:
        """A vector for each article, whose inner products propose candidates; None for a `LexicalModel`."""

    def scorer(self, corpus: Ragged, searching: bool = False) -> Scorer:
        """`searching` says that the candidates will come from a corpus search, not from a given list."""

        def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return finite(self.score_pairs(corpus, left, right)).cpu().numpy()

        return Scorer(score, score)

    @property
    def matching_network(self) -> "MatchingNetwork | None":
        """POLAR's network, if it has one. Its matrices explain a pair."""
        return None

    def score_parts(self, corpus: Ragged, query: int, article: int, searched: bool) -> dict[str, float]:
        """The named terms of a pair's score, if that is a sum."""
        return {}

    def lexicon(self, corpus: Ragged) -> tuple[csr_array, csr_array] | None:
        """Each article as a query and as a result, if products of sparse vectors propose candidates."""
        return None

    def question(self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None) -> Question:
        """This serves a model that knows an article by its words alone."""
        scorer, lexicon = self.scorer(corpus.followed_by(tokens)), self.lexicon(tokens)
        of_text = scorer._replace(query=lambda left, right: scorer.query(left + len(corpus), right))
        return Question(
            tokens, self.embedding(tokens), lexicon[0] if lexicon else None, lambda searched: of_text
        )

    def feed_scorer(self, corpus: Ragged) -> Scorer:
        """For lists that have a support set and no query."""
        return self.scorer(corpus, searching=True)._replace(query=no_scores, proposals=None)

    def add_articles(self, new: NewArticles) -> None:
        """Make a loaded model score further articles, without training. Its `sizes` count them already."""


class LexicalModel(ArticleModel):
    """Its score is a product of sparse vectors, so a corpus search needs no other first stage."""

    has_vectors = False

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        return False

    @abstractmethod
    def sparse(self, articles: Ragged, as_query: bool) -> csr_array: ...

    def embedding(self, corpus: Ragged) -> None:
        return None

    def lexicon(self, corpus: Ragged) -> tuple[csr_array, csr_array]:
        return self.sparse(corpus, as_query=True), self.sparse(corpus, as_query=False)
