"""Texts' vectors from a pretrained sentence encoder, cached a block at a time."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.core.errors import CannotFit, first_line, memory_advice, needs_extra
from dist_rec.data.prepared import Prepared, vector_column, vector_matrix
from dist_rec.data.text.encoder_pins import folder_digest, folder_stamps, split_pin
from dist_rec.storage.manifest import digest
from dist_rec.storage.storage import Location, match_inputs, storage_root

BLOCK_TEXTS = 1024
_E5 = re.compile(r"(^|/|--)(multilingual-)?e5-(small|base|large)(?!-instruct)", re.IGNORECASE)


def sentence_cache() -> Location:
    return storage_root() / "sentences"


def encoder_identity(name: str) -> Any:
    """A folder without a pin stands for the files that it holds now."""
    return folder_stamps(name) if Path(name).is_dir() else name


@memory_advice("encoding sentences", "use a smaller encoder, or device=cpu")
def sentence_vectors(
    name: str,
    column: pa.Array | pa.ChunkedArray,
    device: str,
    cache: Location | None = None,
    is_query: bool = False,
) -> np.ndarray:
    """A row for each text, zero for a blank one. An interrupted call loses only its unfinished block."""
    assert not (cache and is_query)
    texts = [text or "" for text in column.to_pylist()]
    identity = encoder_identity(name)
    blocks = []
    for start in range(0, len(texts), BLOCK_TEXTS):
        block = texts[start : start + BLOCK_TEXTS]
        file = cache and cache / f"{digest([identity, block])}.parquet"
        if file and (stored := file.read_cached_table(["vector"])):
            blocks.append(vector_matrix(stored["vector"]))
            match_inputs(file)
            continue
        model = _load(name, digest(identity), device)
        blocks.append(model.encode(block, prompt=_prompt(name, model, is_query), show_progress_bar=False))
        if file:
            file.write_table(pa.table({"vector": vector_column(blocks[-1].astype(np.float32))}))
    return (
        np.concatenate(blocks, dtype=np.float32) * np.array([bool(text.strip()) for text in texts])[:, None]
    )


def _prompt(encoder: str, model: Any, is_query: bool) -> str | None:
    """None leaves it to the model's default prompt. Saved models depend on this rule, so it cannot change."""
    name, pin = split_pin(encoder)
    if pin is None:  # text that was stored without a pin was encoded without a prompt
        return None
    for role in ("query",) if is_query else ("document", "passage", "corpus"):
        if model.prompts.get(role):
            return model.prompts[role]
    # The E5 models declare no prompt. Their authors prescribe this one wherever like is compared with like.
    return "query: " if _E5.search(name) and not model.default_prompt_name else None


def article_sentences(data: Prepared, name: str, device: str) -> np.ndarray:
    """A row for each article, from the prepared data if that was made with this encoder."""
    if data.options["encoder"] == name:
        return stored_sentences(data)
    tables = data.shards("articles").read(["text"])
    return np.concatenate(
        [sentence_vectors(name, table["text"], device, sentence_cache()) for table in tables]
    )


def stored_sentences(data: Prepared) -> np.ndarray:
    tables = data.shards("articles").read(["sentence"])
    return np.concatenate([vector_matrix(table["sentence"]) for table in tables]).astype(np.float32)


@lru_cache(maxsize=2)  # a server holds two versions during a swap
def _load(encoder: str, version: str, device: str) -> Any:
    with needs_extra("sentences"):
        from sentence_transformers import SentenceTransformer
    name, pin = split_pin(encoder)
    is_folder = Path(name).is_dir()
    if is_folder and pin and pin != folder_digest(name):
        raise CannotFit(
            f"{name} is no longer the sentence encoder that encoded the training text; "
            "put that one back, or train again"
        )
    try:
        return SentenceTransformer(name, device=device, revision=None if is_folder else pin)
    except (OSError, ValueError) as error:
        raise CannotFit(f"cannot load the sentence encoder {encoder}: {first_line(error)}") from None
