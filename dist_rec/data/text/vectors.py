"""Initial word vectors: read from a published file, or fitted on the training text."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.prepared import vector_column, vector_matrix
from dist_rec.data.read.downloads import vector_file
from dist_rec.data.text.vocabulary import Vocabulary
from dist_rec.kernels.compiled import can_run_vector_kernels
from dist_rec.storage.storage import Location

SAMPLE_TOKENS = 2_000_000
_TOKENS_SEEN = 8_000_000  # over all passes, so that fitting takes about as long on any corpus
_MOST_PASSES = 15
# A wide window, as topics matter here and syntax does not.
_SKIP_GRAM = {"sg": 1, "window": 20, "negative": 3, "alpha": 0.05, "min_count": 1}


class TextSample:
    """The first `SAMPLE_TOKENS` tokens offered. Shards are in hash order, so these are a random sample."""

    def __init__(self) -> None:
        self.texts: list[np.ndarray] = []
        self.tokens = 0

    def offer(self, texts: Ragged) -> bool:
        """Returns whether there is room for more."""
        for number in np.flatnonzero(texts.lengths).tolist():
            if self.tokens >= SAMPLE_TOKENS:
                break
            self.texts.append(texts[number])
            self.tokens += len(self.texts[-1])
        return self.tokens < SAMPLE_TOKENS


def write_vocabulary(
    out: Location, vocabulary: Vocabulary, sample: TextSample, source: str, dim: int
) -> tuple[int, dict[str, int]]:
    """Write the words with their vectors; return the vectors' width and counts to report."""
    vectors, covered = word_vectors(source, vocabulary, sample, dim)
    table = vocabulary.to_table().append_column("vector", vector_column(vectors[1:]))
    (out / "vocabulary.parquet").write_table(table)
    return vectors.shape[1], {
        "words": len(vocabulary.words),
        "words with a fitted vector" if source == "corpus" else "words found in the vector file": covered,
    }


def write_grown_vocabulary(out: Location, vocabulary: Vocabulary, earlier: pa.ChunkedArray) -> int:
    """The first words keep their `earlier` vectors, and the others get noise. Returns the vectors' width."""
    known = vector_matrix(earlier)
    vectors = _noise_like(known, len(vocabulary.words))
    vectors[: len(known)] = known
    (out / "vocabulary.parquet").write_table(
        vocabulary.to_table().append_column("vector", vector_column(vectors))
    )
    return vectors.shape[1]


def _noise_like(known: np.ndarray, rows: int) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal((rows, known.shape[1]), np.float32)
    return known.mean(0) + noise * known.std(0)


def word_vectors(source: str, vocabulary: Vocabulary, sample: TextSample, dim: int) -> tuple[np.ndarray, int]:
    """A row for each id, and the number of words that the source covered.

    The other words get seeded noise at the scale of the covered ones.
    """
    if not vocabulary.words or source == "none":
        return np.zeros((len(vocabulary.words) + 1, 1), np.float32), 0
    if source == "corpus":
        found = _fit_skip_gram(sample, len(vocabulary.words), dim)
    elif not (found := _read_file(vector_file(source), vocabulary)):
        raise DistRecError(f"vectors={source} holds none of the data's {len(vocabulary.words):,} words")
    known = np.stack(list(found.values()))
    if not np.isfinite(known).all():
        raise DistRecError(f"vectors={source} holds values that are not finite")
    vectors = _noise_like(known, len(vocabulary.words) + 1)
    vectors[list(found)] = known
    vectors[0] = 0
    return vectors, len(found)


def _fit_skip_gram(sample: TextSample, words: int, dim: int) -> dict[int, np.ndarray]:
    # gensim takes a second to import, and only this needs it.
    if can_run_vector_kernels():
        from dist_rec.data.text.skip_gram import SkipGram
    else:
        from gensim.models import Word2Vec as SkipGram  # type: ignore[no-redef]

    say(f"fitting {dim}-dimensional word vectors on {sample.tokens:,} tokens")
    passes = min(_MOST_PASSES, math.ceil(_TOKENS_SEEN / sample.tokens))
    texts = [text.tolist() for text in sample.texts]
    rare = max(1e-4, 1 / words)  # commoner words are thinned out
    # One thread: gensim's threads race, and the vectors would differ from run to run.
    model = SkipGram(texts, vector_size=dim, epochs=passes, sample=rare, workers=1, seed=0, **_SKIP_GRAM)
    return dict(zip(model.wv.index_to_key, model.wv.vectors, strict=True))


def _read_file(file: Location, vocabulary: Vocabulary) -> dict[int, np.ndarray]:
    found: dict[int, Any] = {}
    with file.reading() as raw:
        stream = io.BufferedReader(pa.input_stream(raw, "gzip" if file.name.endswith(".gz") else None))
        binary = file.name.removesuffix(".gz").endswith(".bin")
        for word, numbers in _binary_entries(stream) if binary else _text_entries(stream):
            # Cased files list `Paris` and `paris`; the lower-case form wins, else the first.
            number = vocabulary.ids.get(word.lower())
            if number and (word == word.lower() or number not in found):
                found[number] = numbers
        if not (ids := sorted(found)):
            return {}
        if binary:
            values = np.frombuffer(b"".join(found[number] for number in ids), "<f4")
        else:
            cells = pc.split_pattern(pa.array([found[number] for number in ids], pa.large_string()), " ")
            values = cells.flatten().cast(pa.float64()).to_numpy().astype(np.float32)
    return dict(zip(ids, values.reshape(len(ids), -1), strict=True))


def _text_entries(stream: io.BufferedReader) -> Iterator[tuple[str, Any]]:
    """GloVe's text form, and word2vec's and fastText's, which begin with a line of two counts."""
    dim = 0
    for place, line in enumerate(io.TextIOWrapper(stream, "utf-8-sig", newline="\n"), 1):
        if not (line := line.rstrip()):
            continue
        spaces = line.count(" ")
        if not dim and spaces == 1 and all(map(str.isdigit, line.split(" "))):
            dim = int(line.split(" ")[1])
            continue
        dim = dim or spaces
        if not 0 < dim <= spaces:
            raise ValueError(f"line {place} is not a word followed by {dim or 'its'} numbers")
        *word, numbers = line.split(" ", spaces - dim + 1)  # some GloVe tokens contain spaces
        yield " ".join(word), numbers  # not cut up yet: most of a published file's words are not wanted


def _binary_entries(stream: io.BufferedReader) -> Iterator[tuple[str, Any]]:
    count, dim = map(int, stream.readline(100).split())
    for place in range(count):
        word = bytearray()
        while (byte := stream.read(1)) not in (b" ", b""):
            word += byte
        if len(numbers := stream.read(4 * dim)) < 4 * dim:
            raise ValueError(f"it ends at word {place + 1:,} of {count:,}")
        yield word.decode(errors="replace").strip(), numbers
