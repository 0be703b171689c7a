"""What has been written about each item, added up."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories


@dataclass(frozen=True)
class ItemTexts:
    items: np.ndarray  # the numbers of those that have a row in the rest
    counts: csr_array  # of word ids
    sentence_sums: np.ndarray  # as wide as the sentence encoder, or 0 without one
    texts: np.ndarray  # how many sentence vectors each sum holds

    @classmethod
    def of(cls, about: np.ndarray, tokens: Ragged, sentences: np.ndarray | None, words: int) -> "ItemTexts":
        """From some texts' items, their word ids and their sentence vectors."""
        items, owners = np.unique(about, return_inverse=True)
        cells = (
            np.ones(len(about), np.float32),
            (owners.astype(np.int32), np.arange(len(about), dtype=np.int32)),
        )
        adding = csr_array(cells, shape=(len(items), len(about)))
        vectors = np.zeros((len(about), 0), np.float32) if sentences is None else sentences.astype(np.float32)
        return cls(
            items, adding @ counts_matrix(tokens, words + 1), adding @ vectors, adding @ vectors.any(1)
        )

    @classmethod
    def of_reviews(cls, users: Histories, words: int) -> "ItemTexts":
        assert users.tokens is not None
        return cls.of(users.items.values, users.tokens, users.sentences, words)

    @property
    def sentences(self) -> np.ndarray:
        """Each item's mean sentence vector; zero if it has none."""
        return self.sentence_sums / np.maximum(self.texts, 1)[:, None]
