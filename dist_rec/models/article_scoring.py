"""The ways in which a model scores pairs of articles."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.data.ragged import Ragged
from dist_rec.data.scorer import Scorer
from dist_rec.models.base import Model, finite

if TYPE_CHECKING:
    from dist_rec.models.layers.matching.network import MatchingNetwork


class Question(NamedTuple):
    """A text that is not in the catalogue, as a query."""

    vector: np.ndarray | None  # a row like those of `embedding`
    words: csr_array | None  # one like the queries of `lexicon`
    score: Callable[[np.ndarray, bool], np.ndarray]  # of these articles; and whether a search found them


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
        score, lexicon = self.scorer(corpus.followed_by(tokens)).query, self.lexicon(tokens)
        return Question(
            self.embedding(tokens),
            lexicon[0] if lexicon else None,
            lambda articles, searched: score(np.full(len(articles), len(corpus)), articles),
        )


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
