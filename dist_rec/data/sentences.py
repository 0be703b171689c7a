"""Articles' vectors from a pretrained sentence encoder, cached a block at a time."""

from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.data.prepared import Prepared, vector_column, vector_matrix
from dist_rec.errors import CannotFit, first_line, needs_extra
from dist_rec.manifest import digest
from dist_rec.storage import storage_root


def sentence_vectors(data: Prepared, name: str) -> np.ndarray:
    """A row for each article. Blocks are known by their text, so an interrupted call loses only one."""
    encoder, blocks = None, []
    for table in data.shards("articles").read(["text"]):
        texts = table["text"].to_pylist()
        file = storage_root() / "sentences" / f"{digest([name, texts])}.parquet"
        if not file.exists():
            encoder = encoder or _load(name)
            vectors = encoder.encode(texts, show_progress_bar=False).astype(np.float32)
            file.write_table(pa.table({"vector": vector_column(vectors)}))
        blocks.append(vector_matrix(file.read_table()["vector"]))
    return np.concatenate(blocks)


def _load(name: str) -> Any:
    with needs_extra("sentences"):
        from sentence_transformers import SentenceTransformer
    try:
        return SentenceTransformer(name)
    except (OSError, ValueError) as error:
        raise CannotFit(f"cannot load the sentence encoder {name}: {first_line(error)}") from error
