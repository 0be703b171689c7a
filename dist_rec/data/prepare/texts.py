"""The steps that reviews and articles share: words, a vocabulary, sentence vectors, and the shards."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import memory_advice
from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import typical, vector_column, vector_matrix
from dist_rec.data.read.workspace import workspace
from dist_rec.data.text.sentences import BLOCK_TEXTS, sentence_vectors
from dist_rec.data.text.tokens import tokenize_column
from dist_rec.data.text.vectors import TextSample, write_grown_vocabulary, write_vocabulary
from dist_rec.data.text.vocabulary import MAX_TOKENS, Vocabulary, document_counts, most_used
from dist_rec.storage.scratch import pick_scratch, read_scratch, write_scratch
from dist_rec.storage.shards import Part, write_lookup, write_part
from dist_rec.storage.steps import Resources, Steps, discard


class TextKind(NamedTuple):
    folder: str
    # A shard's rows. Each has a `text`, the `document` that it is part of, and whether its words `counts`.
    rows: Callable[[Staging, int], pa.Table]
    table: Callable[[pa.Table], pa.Table]  # what is stored of them, given their `tokens` and `sentence`
    most_share: float  # of the documents that a word of the vocabulary may stand in
    vector_dim: int
    looked_up_by: str | None = None  # if the shards get a copy for look-ups, the list that sizes its blocks


class Written(NamedTuple):
    parts: list[Part]
    digests: list[str]
    sizes: dict[str, int]
    lengths: np.ndarray  # histograms: of the counted texts' known words,
    written: np.ndarray  # and of the documents' texts that have one
    report: dict[str, int]
    common_words: list[str]  # that stand in too many documents


class Untouched(NamedTuple):
    """The earlier texts that are not written again, but still count."""

    files: int  # that hold them. The new ones are numbered after these
    word_files: list[int]
    counts: list[dict[str, Any]]  # what `count_tokens` returned for each of those
    # If they are not counted again, the known words keep their counts, and this many documents are theirs.
    uncounted: int = 0


def write_text_shards(
    steps: Steps, staging: Staging, kind: TextKind, shards: int, untouched: Untouched | None = None
) -> Written:
    untouched = untouched or Untouched(0, [], [])
    first = untouched.files
    earlier = untouched.counts
    numbers = range(shards)
    split = steps.each("counting words", partial(_split_into_words, staging, kind), numbers)
    discard(staging.folder / "plans")  # only that step reads these
    discard(staging.folder / "texts")
    documents = sum(shard["documents"] for shard in split + earlier) + untouched.uncounted
    words = steps.once("choosing words", partial(_choose_words, staging, kind, numbers, untouched, documents))
    if not words["sizes"]["words"]:  # the encoder may still have a catalogue to read
        staging = replace(staging, options=replace(staging.options, encoder=None))
    if staging.options.encoder and not staging.earlier:
        blocks = [
            (number, start, min(start + BLOCK_TEXTS, shard["rows"]))
            for number, shard in enumerate(split)
            for start in range(0, shard["rows"], BLOCK_TEXTS)
        ]
        steps.each("encoding sentences", partial(_encode_sentences, staging), blocks, on_device=True)
    encodes = bool(staging.options.encoder and staging.earlier)  # added rows are few, and wait until now
    written = steps.each(
        "writing shards", partial(_write_shard, staging, kind, first), numbers, on_device=encodes
    )
    counted = written + earlier
    lengths, texts = (
        sum((shard[name] for shard in counted), np.zeros(MAX_TOKENS + 1, int))
        for name in ("lengths", "written")
    )
    sentence_dim = max((shard["sentence_dim"] for shard in counted), default=0)
    sizes = words["sizes"] | {"sentence_dim": sentence_dim, "typical_words": typical(lengths)}
    parts, digests = [Part(*shard["part"]) for shard in written], [shard["digest"] for shard in written]
    return Written(parts, digests, sizes, lengths, texts, words["report"], words["common_words"])


def count_tokens(staging: Staging, number: int, tokens: Ragged, documents: np.ndarray) -> dict[str, Any]:
    """Count texts that are word ids of the earlier data, as the steps above count those of a shard."""
    assert staging.earlier
    words = staging.earlier.table("vocabulary", ["word"])["word"]
    counted = np.flatnonzero(tokens.lengths)
    counts = document_counts(tokens, counted, documents[counted], len(words) + 1)[1:]
    write_scratch(staging.file("words", number), pa.table({"word": words, "documents": counts}))
    written = np.unique(documents[counted], return_counts=True)[1]
    return {
        "documents": len(written),
        "sentence_dim": staging.earlier.sizes.sentence_dim if len(words) else 0,
        "lengths": _histogram(tokens.lengths),
        "written": _histogram(written),
    }


@memory_advice("preparing a shard", "lower shard_rows or cpus_per_worker")
def _split_into_words(staging: Staging, kind: TextKind, shard: int, resources: Resources) -> dict[str, int]:
    """Text is cut up only once. Until there is a vocabulary, each shard numbers its words for itself."""
    rows = kind.rows(staging, shard)
    tokens, words = tokenize_column(rows["text"])
    counted = np.flatnonzero(rows["counts"].to_numpy() & (tokens.lengths > 0))
    documents = rows["document"].to_numpy()[counted]
    counts = document_counts(tokens, counted, documents, len(words))
    write_scratch(staging.file("words", shard), pa.table({"word": words, "documents": counts}))
    rows = rows.append_column("tokens", tokens.to_arrow(pa.int32()))
    write_scratch(staging.file("split", shard), rows, for_picking=bool(staging.options.encoder))
    return {"rows": len(rows), "documents": len(np.unique(documents))}


@memory_advice("making word vectors", "lower max_vocabulary or vector_dim, or give vectors=none")
def _choose_words(
    staging: Staging,
    kind: TextKind,
    shards: Sequence[int],
    untouched: Untouched,
    documents: int,
    resources: Resources,
) -> dict[str, Any]:
    options, sample = staging.options, TextSample()
    with workspace(resources.threads) as work:
        work.run("CREATE TABLE counts (word VARCHAR, documents BIGINT)")
        counts = (read_scratch(staging.file("words", shard)) for shard in (*shards, *untouched.word_files))
        for table in filter(len, counts):
            work.append("counts", table)
        totals = work.table("SELECT word, sum(documents)::BIGINT AS n FROM counts GROUP BY word HAVING n > 1")
    ceiling = max(2, int(kind.most_share * documents))
    common = sorted(totals.filter(pc.field("n") > ceiling)["word"].to_pylist())
    if staging.earlier and untouched.files:  # their texts were counted in known words only
        common = staging.earlier.manifest["common_words"]
        totals = totals.filter(~pc.field("word").isin(pa.array(common, totals["word"].type)))
    vocabulary = most_used(totals["word"], totals["n"], options.max_vocabulary, ceiling)
    if staging.earlier and staging.earlier.sizes.words:
        known = Vocabulary.read(staging.earlier.folder)
        vocabulary = known.grown(vocabulary, options.max_vocabulary)
        if untouched.uncounted:
            counts_of_new = vocabulary.documents[len(known.words) :]
            vocabulary = Vocabulary(vocabulary.words, known.documents + counts_of_new)
        dim = staging.earlier.sizes.vector_dim
        if vocabulary == known:
            (staging.earlier.folder / "vocabulary.parquet").share_to(staging.result / "vocabulary.parquet")
        else:
            write_grown_vocabulary(staging.result, vocabulary, staging.earlier.table("vocabulary")["vector"])
        added = {
            "words": len(vocabulary.words),
            "new words": len(vocabulary.words) - staging.earlier.sizes.words,
        }
        return {
            "sizes": {"words": len(vocabulary.words), "vector_dim": dim},
            "report": added,
            "common_words": common,
        }
    for shard in shards if options.vectors == "corpus" else ():
        rows, tokens = _with_word_ids(staging, shard, vocabulary)
        if not sample.offer(tokens.take(np.flatnonzero(rows["counts"].to_numpy()))):
            break
    dim, report = write_vocabulary(
        staging.result, vocabulary, sample, options.vectors, options.vector_dim or kind.vector_dim
    )
    return {
        "sizes": {"words": len(vocabulary.words), "vector_dim": dim},
        "report": report,
        "common_words": common,
    }


def _with_word_ids(staging: Staging, shard: int, vocabulary: Vocabulary) -> tuple[pa.Table, Ragged]:
    rows, words = (
        read_scratch(staging.file("split", shard)),
        read_scratch(staging.file("words", shard))["word"],
    )
    return rows.drop_columns("tokens"), vocabulary.renumber(Ragged.from_arrow(rows["tokens"]), words)


def _encode_sentences(staging: Staging, block: tuple[int, int, int], resources: Resources) -> None:
    """Fills the cache, from which the shard is then written."""
    assert staging.options.encoder
    texts = pick_scratch(staging.file("split", block[0]), np.arange(*block[1:]))["text"]
    sentence_vectors(staging.options.encoder, texts, resources.device, staging.sentence_cache)


@memory_advice("preparing a shard", "lower shard_rows or cpus_per_worker")
def _write_shard(
    staging: Staging, kind: TextKind, first: int, shard: int, resources: Resources
) -> dict[str, Any]:
    rows, tokens = _with_word_ids(staging, shard, Vocabulary.read(staging.result))
    rows, sentence_dim = rows.append_column("tokens", tokens.to_arrow(pa.int32())), 0
    if staging.options.encoder:
        vectors = _sentences(staging, rows, resources)
        rows = rows.select([name for name in rows.column_names if name != "sentence"])
        rows, sentence_dim = rows.append_column("sentence", vector_column(vectors)), vectors.shape[1]
    table = kind.table(rows).combine_chunks()
    part = write_part(staging.result / kind.folder, f"part-{first + shard:05d}.parquet", table)
    if kind.looked_up_by:
        write_lookup(staging.result / kind.folder, part.name, table, kind.looked_up_by)
    counts = one_chunk(rows["counts"]).to_numpy(zero_copy_only=False)
    written = np.unique(rows["document"].to_numpy()[counts & (tokens.lengths > 0)], return_counts=True)[1]
    return {
        "part": part,
        "digest": (staging.result / kind.folder / part.name).digest(),
        "sentence_dim": sentence_dim,
        "lengths": _histogram(tokens.lengths[counts]),
        "written": _histogram(written),
    }


def _sentences(staging: Staging, rows: pa.Table, resources: Resources) -> np.ndarray:
    """Each row's sentence vector. A row of earlier data has its own already."""

    def encoded(texts: pa.ChunkedArray) -> np.ndarray:
        assert staging.options.encoder
        return sentence_vectors(staging.options.encoder, texts, resources.device, staging.sentence_cache)

    if "sentence" not in rows.column_names:
        return encoded(rows["text"]).astype(np.float16)
    new = rows["sentence"].is_null().to_numpy()
    vectors = np.empty((len(rows), rows["sentence"].type.list_size), np.float16)
    vectors[~new] = vector_matrix(rows["sentence"].drop_null())
    if new.any():
        vectors[new] = encoded(rows["text"].filter(new))
    return vectors


def _histogram(counts: np.ndarray) -> list[int]:
    return np.bincount(counts.clip(max=MAX_TOKENS), minlength=MAX_TOKENS + 1).tolist()
