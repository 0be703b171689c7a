"""Text to words. `tokenize` is the definition; `tokenize_column` gives the same words faster."""

import html
import re
import unicodedata
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.ragged import Ragged, one_chunk

_TAG = r"</?[A-Za-z][^<>]*>"
# Han and kana are written without spaces, so each character is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
# Combining accents and Indic and Thai vowel signs, which `\w` leaves out.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff\u0e31-\u0e4e"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_MARKS}])+")


def tokenize(text: str) -> list[str]:
    return [word for piece in re.sub(_TAG, " ", text).split() for word in _words(piece)]


@lru_cache(maxsize=2**18)
def _words(piece: str) -> tuple[str, ...]:
    if piece.isascii() and piece.isalnum():
        return (piece.lower(),)
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", html.unescape(piece)).lower()))


def tokenize_column(texts: pa.Array | pa.ChunkedArray) -> tuple[Ragged, list[str]]:
    """Each text's words, as numbers into the returned list of distinct words.

    Arrow splits on white space, and Python looks at each distinct piece only once.
    """
    texts = one_chunk(texts.cast(pa.large_string())).fill_null("")
    pieces = pc.ascii_split_whitespace(pc.replace_substring_regex(texts, _TAG, " "))
    encoded = pieces.flatten().dictionary_encode()
    numbers: dict[str, int] = {}
    words_of_piece = Ragged.from_lists(
        [
            [numbers.setdefault(word, len(numbers)) for word in _words(piece)]
            for piece in encoded.dictionary.to_pylist()
        ]
    )
    words = words_of_piece.take(encoded.indices.to_numpy().astype(np.int64))
    return words.regroup(pieces.offsets.to_numpy()), list(numbers)
