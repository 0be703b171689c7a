"""Python values as a command would get them: plain settings, and tables as files."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_rec.api.values import Rows, as_table
from dist_rec.config.composition import flatten
from dist_rec.core.errors import DistRecError
from dist_rec.storage.locks import lock_output
from dist_rec.storage.run_folder import stored_tables
from dist_rec.storage.storage import Location

_ARTICLE_TABLES = ("articles", "train", "valid", "test", "feedback")


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in flatten(settings).items()}


def as_path(
    data: str | os.PathLike[str] | Rows, kind: str = "reviews", within: Location | None = None
) -> str:
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    return _stored(data, kind, within or stored_tables()).uri


@contextmanager
def as_paths_meanwhile(tables: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Yield a path for each file or table that is not None. The tables are stored for the block alone.

    Their folder is locked, so an erasure can tell it from one that a killed process left.
    """
    folder = (stored_tables() / uuid.uuid4().hex).staging()
    with lock_output(folder):
        try:
            yield {key: as_path(data, within=folder) for key, data in tables.items() if data is not None}
        finally:
            folder.delete()


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


def _stored(data: Rows, kind: str, within: Location) -> Location:
    """Tables as Parquet files named by their content, so that they take the same path as any other data."""
    if kind == "articles" and not (isinstance(data, Mapping) and "articles" in data):
        data = {"articles": data}
    if kind == "articles" and not data.keys() <= set(_ARTICLE_TABLES):
        raise DistRecError(f"for articles, data maps these names to tables: {', '.join(_ARTICLE_TABLES)}")
    contents, key = {}, hashlib.sha256()
    for name, rows in sorted(data.items()) if kind == "articles" else [("reviews", data)]:
        pq.write_table(as_table(rows, name).replace_schema_metadata(), sink := pa.BufferOutputStream())
        contents[name] = sink.getvalue()
        key.update(name.encode())
        key.update(contents[name])
    folder = within / key.hexdigest()[:16]
    for name, content in contents.items():
        file = folder / f"{name}.parquet"
        if not file.exists() or file.read_bytes() != memoryview(content).cast("B"):
            file.write_bytes(content)
    return folder
