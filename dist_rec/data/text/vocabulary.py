"""The words that models know, chosen from training text only."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.text.tokens import tokenize_column
from dist_rec.storage.storage import Location

MAX_TOKENS = 512  # stored for each text; models read a prefix
_WORTH_COMPILING = 2**20  # tokens

# English function words, and what contractions leave behind. Negations stay: they carry opinion.
STOP_WORDS = frozenset(
    """a about above after again all also am an and any are as at be because been before being below
    between both but by can could d did do does doing down during each for from further had has have
    having he her here hers herself him himself his how i if in into is it its itself just ll m may me
    might must my myself of off on once or other our ours ourselves out over own re s shall she should so
    some such t than that the their theirs them themselves then there these they this those through thus
    to under until up upon us ve via was we were what when where whether which while who whom whose why
    will with within would you your yours yourself yourselves""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Vocabulary:
    """Word `i` has the id `i + 1`; 0 is padding. Unknown words are left out."""

    words: list[str]
    documents: list[int]  # how many users, or articles, use each word

    @classmethod
    def read(cls, folder: Location) -> "Vocabulary":
        """That of prepared data or of a model."""
        return cls(*(folder / "vocabulary.parquet").read_table(["word", "documents"]).to_pydict().values())

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, 1)}

    def grown(self, wanted: "Vocabulary", size: int) -> "Vocabulary":
        """These words under their ids, and then the other `wanted` ones until there are `size`."""
        new = [word for word in wanted.words if word not in self.ids][: max(0, size - len(self.words))]
        documents = dict(zip(self.words + wanted.words, self.documents + wanted.documents, strict=True))
        return Vocabulary(self.words + new, [documents[word] for word in self.words + new])

    def encode(self, texts: pa.Array | pa.ChunkedArray) -> Ragged:
        return self.renumber(*tokenize_column(texts))

    def renumber(self, tokens: Ragged, words: pa.Array | pa.ChunkedArray) -> Ragged:
        """Texts that are numbers into `words`, as ids."""
        if len(tokens.values) >= _WORTH_COMPILING:
            from dist_rec.kernels.words import known_ids

            places = pc.index_in(words, pa.array(self.words, words.type)).fill_null(-1).to_numpy()
            return Ragged(*known_ids(*_read_only(tokens.values, tokens.offsets, places + 1), MAX_TOKENS))
        ids = np.array([self.ids.get(word, 0) for word in words.to_pylist()], np.int32)[tokens.values]
        return tokens.with_values(ids).where(ids > 0).first(MAX_TOKENS)

    def to_table(self) -> pa.Table:
        return pa.table(
            {"word": pa.array(self.words, pa.string()), "documents": pa.array(self.documents, pa.int64())}
        )


def document_counts(tokens: Ragged, texts: np.ndarray, documents: np.ndarray, words: int) -> np.ndarray:
    """In how many documents each word stands. The text `texts[i]` is part of `documents[i]`."""
    if len(tokens.values) >= _WORTH_COMPILING:
        from dist_rec.kernels.words import count_documents

        order = np.argsort(documents, kind="stable")
        grouped = texts[order], documents[order].astype(np.int32)
        return count_documents(*_read_only(tokens.values, tokens.offsets), *grouped, words)
    uses = csr_array(
        (np.ones(len(tokens.values), bool), tokens.values, tokens.offsets.astype(np.int32)),
        (len(tokens), words),
    )
    numbers = np.unique(documents, return_inverse=True)[1]
    parts = csr_array(
        (np.ones(len(texts), bool), (numbers.astype(np.int32), texts.astype(np.int32))),
        (len(texts), len(tokens)),
    )
    return np.bincount((parts @ uses).indices, minlength=words)


def _read_only(*arrays: np.ndarray) -> list[np.ndarray]:
    """Arrow's arrays are, and Numba would compile a kernel for each kind."""
    views = [array.view() for array in arrays]
    for view in views:
        view.flags.writeable = False
    return views


def most_used(words: pa.ChunkedArray, documents: pa.ChunkedArray, size: int, ceiling: float) -> Vocabulary:
    """The commonest `size` words that are no stop words, of those in at most `ceiling` documents."""
    table = pa.table({"word": words, "documents": documents})
    wanted = ~pc.field("word").isin(STOP_WORDS) & (pc.field("documents") <= max(2, int(ceiling)))
    ordered = table.filter(wanted).sort_by([("documents", "descending"), ("word", "ascending")])
    return Vocabulary(*ordered.slice(0, size).to_pydict().values())
