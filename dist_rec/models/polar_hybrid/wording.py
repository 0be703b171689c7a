"""The articles' words and phrases. They follow from the corpus alone, so training works them out once."""

from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.models.first_stage import Arrays, prefixed, under
from dist_rec.models.polar_hybrid.phrases import Phrases
from dist_rec.nn.stored_matrices import as_arrays, as_matrix
from dist_rec.search.word_index import WordIndex


class Wording(NamedTuple):
    corpus: Ragged
    known_phrases: Phrases
    indexes: dict[str, WordIndex]  # of the TF-IDF of the `words`, and of the `phrases`

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"phrase_keys": self.known_phrases.keys, "phrase_documents": self.known_phrases.documents}
        for name, index in self.indexes.items():
            arrays |= as_arrays(name, index.results) | prefixed(f"{name}_index", index.arrays())
        return arrays

    @classmethod
    def stored(cls, corpus: Ragged, arrays: Arrays) -> "Wording":
        indexes = {
            name: WordIndex(as_matrix(arrays.__getitem__, name), stored=under(f"{name}_index", arrays))
            for name in ("words", "phrases")
        }
        return cls(corpus, Phrases(arrays["phrase_keys"], arrays["phrase_documents"], len(corpus)), indexes)
