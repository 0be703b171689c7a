"""TF-IDF of pairs of adjacent words. Few articles share a phrase, so it says more than its two words do."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged, offsets_of
from dist_rec.models.polar_hybrid.tables import tf_idf
from dist_rec.parallel.row_blocks import ALONE, rows_in, shared_blocks, sparse_rows
from dist_rec.parallel.world import World
from dist_rec.storage.spilling import joined

_WORD_BITS = 24
_ARTICLE_BITS = 14  # of its number within a block
_COUNTED_AT_ONCE = 2**22
_NO_PHRASE = np.iinfo(np.int64).max


class Phrases(NamedTuple):
    """The phrases that at least two articles of a corpus have."""

    keys: np.ndarray  # in order. The last is no phrase, and ends every search among them
    documents: np.ndarray
    articles: int

    @classmethod
    def counted(cls, corpus: Ragged, world: World = ALONE) -> "Phrases":
        """Each block of articles sorts its phrases. A range of phrases is then counted over all blocks."""

        def sorted_phrases(rows: slice) -> list[np.ndarray]:
            pairs = _pairs(rows_in(corpus, rows))
            keys = _runs(np.sort((pairs.values << _ARTICLE_BITS) + pairs.owners))[0] >> _ARTICLE_BITS
            return [keys, np.array([len(keys)])]

        every, lengths = joined(shared_blocks(len(corpus), sorted_phrases, world, 2**_ARTICLE_BITS))
        blocks = np.split(every, offsets_of(lengths)[1:-1])
        sample = np.sort(every[:: max(1, len(every) // 2**16)])
        step = max(1, len(sample) * _COUNTED_AT_ONCE // max(1, len(every)))
        bounds = np.array([0, *sample[step::step], _NO_PHRASE])

        def shared_phrases(ranges: slice) -> list[np.ndarray]:
            ends = bounds[[ranges.start, ranges.stop]]
            keys = np.concatenate([block[slice(*block.searchsorted(ends))] for block in blocks])
            keys, documents = _runs(np.sort(keys))
            return [keys[documents > 1], documents[documents > 1]]

        keys, documents = joined(shared_blocks(len(bounds) - 1, shared_phrases, world, 1))
        return cls(np.append(keys, _NO_PHRASE), np.append(documents, 0), len(corpus))

    def of(self, texts: Ragged, world: World = ALONE) -> csr_array:
        def block(rows: slice) -> csr_array:
            pairs = _pairs(rows_in(texts, rows))
            order = pairs.values.argsort()  # in order, the searches stay in cache
            places = np.empty_like(order)
            places[order] = np.searchsorted(self.keys, pairs.values[order])
            known = pairs.with_values(places).where(self.keys[places] == pairs.values)
            return tf_idf(known, self.documents, self.articles)

        return sparse_rows(len(texts), block, world)


def _pairs(texts: Ragged) -> Ragged:
    words = texts.values.astype(np.int64)
    has_next = np.diff(texts.owners, append=-1) == 0
    return texts.with_values((words << _WORD_BITS) + np.roll(words, -1)).where(has_next)


def _runs(ascending: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values, and how often each occurs."""
    starts = np.flatnonzero(np.diff(ascending, prepend=-1))
    return ascending[starts], np.diff(starts, append=len(ascending))
