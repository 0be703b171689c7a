"""The words that models know, chosen from training text only."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from dist_rec.data.ragged import Ragged
from dist_rec.data.tokens import tokenize_column

MAX_TOKENS = 512  # stored for each text; models read a prefix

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
    """Word `i` of the list has the id `i + 1`; 0 is padding. Unknown words are left out."""

    words: list[str]
    documents: list[int]  # how many users, or articles, use each word

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, 1)}

    def encode(self, texts: pa.Array | pa.ChunkedArray) -> Ragged:
        tokens, words = tokenize_column(texts)
        ids = np.array([self.ids.get(word, 0) for word in words], np.int32)[tokens.values]
        return tokens.with_values(ids).where(ids > 0).take(np.arange(len(tokens)), first=MAX_TOKENS)

    def to_table(self) -> pa.Table:
        return pa.table(
            {"word": pa.array(self.words, pa.string()), "documents": pa.array(self.documents, pa.int64())}
        )


class WordCounter:
    """Counts in how many documents each word stands. A document is one or several texts."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.documents = 0

    def add(self, texts: pa.Array | pa.ChunkedArray, document: np.ndarray) -> None:
        """`document[i]` numbers the document of text `i`; a document's texts come in one call."""
        tokens, words = tokenize_column(texts)
        if not words:
            return
        pairs = np.sort(np.repeat(document.astype(np.int64), tokens.lengths) * len(words) + tokens.values)
        distinct = pairs[np.diff(pairs, prepend=-1) > 0]
        self.counts.update(dict(zip(words, np.bincount(distinct % len(words)).tolist(), strict=True)))
        self.documents += len(np.unique(document[tokens.lengths > 0]))

    def vocabulary(self, size: int, most_share: float) -> Vocabulary:
        """The commonest words in at least two documents and at most `most_share` of them."""
        ceiling = max(2, most_share * self.documents)
        eligible = [
            (-n, word) for word, n in self.counts.items() if 2 <= n <= ceiling and word not in STOP_WORDS
        ]
        chosen = sorted(eligible)[:size]
        return Vocabulary([word for _, word in chosen], [-n for n, _ in chosen])
