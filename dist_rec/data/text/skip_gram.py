"""gensim's skip-gram with a compiled inner loop, since its own spends most of its time on calling BLAS."""

from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from gensim.models import Word2Vec

from dist_rec.core.ragged import Ragged
from dist_rec.kernels.skip_gram import NEGATIVES, WIDTH, Noise, draw_numbers, train_windows


class SkipGram(Word2Vec):
    """Its texts are lists of word ids. It takes the steps that `Word2Vec` takes on one thread."""

    @cached_property
    def _rows(self) -> np.ndarray:
        """For each word id, its row of the vectors."""
        rows = np.zeros(max(self.wv.index_to_key) + 1, np.uint32)
        rows[self.wv.index_to_key] = np.arange(len(self.wv))
        return rows

    @cached_property
    def _noise(self) -> Noise:
        return Noise.of(self.cum_table)

    def _do_train_job(self, sentences: list[list[int]], alpha: float, inits: Any) -> tuple[int, int]:
        """Return the numbers of tokens that were trained on, and that were given."""
        if self.vector_size % WIDTH or self.negative != NEGATIVES:
            return super()._do_train_job(sentences, alpha, inits)
        tokens = self._rows[np.fromiter(chain.from_iterable(sentences), np.int64)]
        state = 2**24 * self.random.randint(2**24) + self.random.randint(2**24)
        draws = np.empty(len(tokens), np.uint32)
        state = draw_numbers(state, draws)
        texts = Ragged.from_lengths(tokens, np.array([len(text) for text in sentences]))
        texts = texts.where(self.wv.expandos["sample_int"][tokens] >= draws)
        places = np.arange(len(texts.values))
        reach = self.window - self.random.randint(0, self.window, len(places))
        starts = np.maximum(places - reach, texts.offsets[texts.owners])
        stops = np.minimum(places + reach + 1, texts.offsets[texts.owners + 1])
        vectors = self.wv.vectors, self.syn1neg
        train_windows(texts.values, starts, stops, *vectors, *self._noise, alpha, state)
        return len(places), len(tokens)
