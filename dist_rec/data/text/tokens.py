"""Text to words. `tokenize` is the definition; `tokenize_column` gives the same words faster."""

import html
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import Ragged, one_chunk

_TAG = r"</?[A-Za-z][^<>]*>"
# Han and kana are written without spaces, so each character is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
# Combining accents and Indic and Thai vowel signs, which `\w` leaves out.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff\u0e31-\u0e4e"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_MARKS}])+")
_WORTH_COMPILING = 2**20  # bytes; Python is through fewer before Numba has loaded
_USUAL_ENTRIES = 2**17


def tokenize(text: str) -> list[str]:
    return [word for piece in re.sub(_TAG, " ", text).split() for word in _words(piece)]


@lru_cache(maxsize=2**18)
def _words(piece: str) -> tuple[str, ...]:
    if piece.isascii() and piece.isalnum():
        return (piece.lower(),)
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", html.unescape(piece)).lower()))


def word_spans(text: str) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    """Where each piece of the text between white space and tags stands, with its words."""
    for piece in re.finditer(r"\S+", re.sub(_TAG, lambda tag: " " * len(tag[0]), text)):
        yield *piece.span(), _words(piece[0])


def tokenize_column(texts: pa.Array | pa.ChunkedArray) -> tuple[Ragged, pa.Array]:
    """Each text's words, as numbers into the returned distinct words."""
    texts = one_chunk(texts.cast(pa.large_string())).fill_null("")
    if not pc.max(pc.binary_length(texts)).as_py():  # as in most logs of events
        return Ragged.from_lengths(np.zeros(0, np.int32), np.zeros(len(texts), int)), pa.array(
            [], pa.string()
        )
    if texts.nbytes < _WORTH_COMPILING:
        words = pa.array([tokenize(text) for text in texts.to_pylist()], pa.list_(pa.string()))
        encoded = words.flatten().dictionary_encode()
        return Ragged.from_lengths(
            encoded.indices.to_numpy(), words.value_lengths().to_numpy()
        ), encoded.dictionary
    tokens, entries = _scanned(texts)
    odd = pc.match_substring_regex(entries, "[^a-z0-9]").to_numpy(zero_copy_only=False)
    if not odd.any():
        return tokens, entries
    # Only the pieces with an entity or beyond ASCII need the definition, and each of them only once.
    split = pa.array([_words(piece) for piece in entries.filter(odd).to_pylist()], pa.list_(pa.string()))
    encoded = pa.concat_arrays([entries.filter(~odd), split.flatten()]).dictionary_encode()
    lengths = np.concatenate([np.ones(len(odd) - len(split), int), split.value_lengths().to_numpy()])
    places = np.argsort(np.argsort(odd, kind="stable"))
    of_entries = Ragged.from_lengths(encoded.indices.to_numpy(), lengths).take(places)
    return of_entries.take(tokens.values).regroup(tokens.offsets), encoded.dictionary


def load_kernel() -> None:
    """Do now what the first large column would wait for."""
    _scanned(pa.array(["word"], pa.large_string()))


def _scanned(texts: pa.Array) -> tuple[Ragged, pa.Array]:
    from dist_rec.kernels.tokens import scan

    _, offsets, data = texts.buffers()
    arrays = np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64)[texts.offset :][: len(texts) + 1]
    for array in arrays:
        array.flags.writeable = False  # or Numba would compile one scan for each kind of buffer
    most = _USUAL_ENTRIES
    while not len((found := scan(*arrays, most))[-1]):
        most *= 4
    tokens, ends, letters, starts = found
    entries = pa.LargeStringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(letters))
    return Ragged(tokens, ends), entries.cast(pa.string())
