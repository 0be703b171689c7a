"""TF-IDF of pairs of adjacent words. Few articles share a phrase, so it says more than its two words do."""

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.models.polar_hybrid.tables import tf_idf


class Phrases:
    """The phrases that at least two articles of a corpus have."""

    def __init__(self, corpus: Ragged) -> None:
        pairs = _pairs(corpus)
        order = np.argsort(pairs.values, kind="stable")
        keys = pairs.values[order]
        owners = pairs.owners[order]
        is_first = np.diff(keys, prepend=-1) != 0
        numbers = is_first.cumsum() - 1
        documents = np.bincount(numbers[is_first | (np.diff(owners, prepend=-1) != 0)])
        self.articles = len(corpus)
        # The last is no phrase. It ends every search among the keys.
        self.keys = np.append(keys[is_first][documents > 1], np.iinfo(np.int64).max)
        self.documents = np.append(documents[documents > 1], 0)

    def of(self, texts: Ragged) -> csr_array:
        pairs = _pairs(texts)
        places = np.searchsorted(self.keys, pairs.values)
        return tf_idf(
            pairs.with_values(places).where(self.keys[places] == pairs.values), self.documents, self.articles
        )


def _pairs(texts: Ragged) -> Ragged:
    words = texts.values.astype(np.int64)
    has_next = np.diff(texts.owners, append=-1) == 0
    return texts.with_values((words << 32) + np.roll(words, -1)).where(has_next)
