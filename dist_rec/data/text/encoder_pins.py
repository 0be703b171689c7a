"""Pinning a sentence encoder, as `NAME@COMMIT` or `FOLDER@DIGEST`, so that one name means one function."""

import hashlib
import re
from functools import lru_cache
from pathlib import Path

from dist_rec.core.errors import CannotFit, first_line, needs_extra

_PINNED = re.compile(r"(.+)@([0-9a-f]{40})")

Stamps = tuple[tuple[str, int, int], ...]


def split_pin(encoder: str) -> tuple[str, str | None]:
    """Return the name or folder, and its pin if it has one."""
    found = _PINNED.fullmatch(encoder)
    return (found[1], found[2]) if found else (encoder, None)


def pinned(encoder: str) -> str:
    """Return the encoder with the pin of what its name stands for now, unless it has one."""
    if Path(encoder).is_dir():
        folder = str(Path(encoder).resolve())
        return f"{folder}@{folder_digest(folder)}"
    if split_pin(encoder)[1]:
        return encoder
    name, _, revision = encoder.partition("@")
    return f"{name}@{_commit(name, revision or None)}"


def _commit(name: str, revision: str | None) -> str:
    """Without a connection, this is the commit that was last downloaded."""
    with needs_extra("sentences"):
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **settings: object) -> None:
            super().__init__(*args, **settings | {"disable": True})

    try:
        repository = _repository(name)
        snapshot = snapshot_download(
            repository, revision=revision, allow_patterns="modules.json", tqdm_class=Silent
        )
    except Exception as error:  # the hub's client and its HTTP library have errors of their own
        raise CannotFit(f"cannot load the sentence encoder {name}: {first_line(error)}") from None
    return Path(snapshot).name


def _repository(name: str) -> str:
    """The library takes most names without an owner for its own."""
    if "/" in name:
        return name
    with needs_extra("sentences"):
        from sentence_transformers.util import ORIGINAL_TRANSFORMER_MODELS
    return name if name.lower() in ORIGINAL_TRANSFORMER_MODELS else f"sentence-transformers/{name}"


def folder_stamps(folder: str) -> Stamps:
    files = sorted(file for file in Path(folder).resolve().rglob("*") if file.is_file())
    return tuple((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def folder_digest(folder: str) -> str:
    """A copy of the folder has the same digest. Hidden files and the model card do not count."""
    return _digest(Path(folder).resolve(), folder_stamps(folder))


@lru_cache(maxsize=4)
def _digest(folder: Path, stamps: Stamps) -> str:
    whole = hashlib.sha256()
    for path, _, _ in stamps:
        name = Path(path).relative_to(folder)
        if name.suffix != ".md" and not any(part.startswith(".") for part in name.parts):
            with open(path, "rb") as file:
                whole.update(name.as_posix().encode() + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:40]
