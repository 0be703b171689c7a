"""Texts' vectors from a pretrained sentence encoder, cached a block at a time."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.data.prepared import Prepared, vector_column, vector_matrix
from dist_rec.errors import CannotFit, first_line, memory_advice, needs_extra
from dist_rec.io.manifest import digest
from dist_rec.io.storage import Location, storage_root

BLOCK_TEXTS = 1024


def sentence_cache() -> Location:
    return storage_root() / "sentences"


def encoder_identity(name: str) -> Any:
    """A name stands for one encoder. A folder stands for the files that it holds now."""
    if not Path(name).is_dir():
        return name
    files = sorted(file for file in Path(name).resolve().rglob("*") if file.is_file())
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


@memory_advice("encoding sentences", "use a smaller encoder, or device=cpu")
def sentence_vectors(
    name: str, column: pa.Array | pa.ChunkedArray, device: str, cache: Location | None = None
) -> np.ndarray:
    """A row for each text, zero for a blank one. An interrupted call loses only its unfinished block."""
    texts, identity, blocks = [text or "" for text in column.to_pylist()], encoder_identity(name), []
    for start in range(0, len(texts), BLOCK_TEXTS):
        block = texts[start : start + BLOCK_TEXTS]
        file = cache and cache / f"{digest([identity, block])}.parquet"
        if file and (stored := file.read_cached_table(["vector"])):
            blocks.append(vector_matrix(stored["vector"]))
            continue
        blocks.append(_load(name, digest(identity), device).encode(block, show_progress_bar=False))
        if file:
            file.write_table(pa.table({"vector": vector_column(blocks[-1].astype(np.float32))}))
    return (
        np.concatenate(blocks, dtype=np.float32) * np.array([bool(text.strip()) for text in texts])[:, None]
    )


def article_sentences(data: Prepared, name: str, device: str) -> np.ndarray:
    """A row for each article, from the prepared data if that was made with this encoder."""
    if data.manifest["options"].get("encoder") == name:
        return stored_sentences(data)
    tables = data.shards("articles").read(["text"])
    return np.concatenate(
        [sentence_vectors(name, table["text"], device, sentence_cache()) for table in tables]
    )


def stored_sentences(data: Prepared) -> np.ndarray:
    tables = data.shards("articles").read(["sentence"])
    return np.concatenate([vector_matrix(table["sentence"]) for table in tables]).astype(np.float32)


@lru_cache(maxsize=1)
def _load(name: str, version: str, device: str) -> Any:
    with needs_extra("sentences"):
        from sentence_transformers import SentenceTransformer
    try:
        return SentenceTransformer(name, device=device)
    except (OSError, ValueError) as error:
        raise CannotFit(f"cannot load the sentence encoder {name}: {first_line(error)}") from error
