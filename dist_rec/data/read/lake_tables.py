"""Folders of Parquet files in which a log says which rows are live. Delta is read, and others are refused.

Such a folder keeps the files of its earlier versions, so reading every file would bring deleted rows back.
"""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from dist_rec.core.errors import DistRecError, first_line
from dist_rec.data.read.found import Found
from dist_rec.storage.manifest import digest
from dist_rec.storage.storage import REQUESTS_AT_ONCE, Location

DELTA_LOG = "_delta_log"
_COMMIT = re.compile(r"\d{20}\.json")
_TABLE_FILE = re.compile(r"\.parquet$|/_delta_log/|/\.hoodie/|\.metadata\.json(\.gz)?$")
# The folders that writers put between a table and its files. Column mapping takes two random characters.
_INNER_FOLDER = re.compile(r"[^=]+=.*|\w\w|data|metadata|_change_data|_delta_log")


@dataclass(frozen=True)
class DeltaFolder(Found):
    """One version of a Delta table, which stands for a single file."""

    version: int = 0
    partitions: tuple[str, ...] = ()  # folders such as `day=2024-03-01`, if only those are wanted

    def info(self) -> pafs.FileInfo:
        return self._commit.info()

    def stamp(self) -> tuple[str, int, int]:
        _, size, written = self._commit.stamp()
        return " ".join([self._commit.uri, *self.partitions]), size, written

    def digest(self) -> str:
        return digest([self._commit.digest(), self.version, self.partitions])

    def stored_in(self) -> list[Location]:
        return self.files() if self.is_local else []

    @property
    def _commit(self) -> Location:
        return self / DELTA_LOG / f"{self.version:020d}.json"


def with_tables(files: Sequence[Location], root: Location, listed: Sequence[Location]) -> list[Location]:
    """Return `files` with each table in place of its own files. `listed` are all below `root`, if known."""
    table_of = _table_finder(root, listed)
    tables: dict[Location, list[Location]] = {}
    for file in files:
        if _TABLE_FILE.search(file.uri) and (table := table_of(file.parent)):
            tables.setdefault(table, []).append(file)
    folders = tuple(f"{table}/" for table in tables)
    others = [file for file in files if not file.uri.startswith(folders)]
    return others + [_delta_folder(table, own, root) for table, own in tables.items()]


def _table_finder(root: Location, listed: Sequence[Location]) -> Callable[[Location], Location | None]:
    """Return a function from a folder to the Delta table that it lies in. A listing saves requests."""
    marked = re.compile(rf"(.*/({DELTA_LOG}|\.hoodie|\.hoodie_partition_metadata[^/]*|metadata))(/|$)")
    marks = {match[1].removesuffix(".parquet") for file in listed if (match := marked.match(file.uri))}

    def has(folder: Location, name: str) -> bool:
        if listed and f"{folder}/".startswith(f"{root}/"):
            return f"{folder}/{name}" in marks
        with suppress(OSError):  # a key to a bucket may open only the folder that was named
            return (folder / name).exists()
        return False

    @cache
    def table_of(folder: Location) -> Location | None:
        if has(folder, DELTA_LOG):
            return folder
        if has(folder, ".hoodie") or has(folder, ".hoodie_partition_metadata"):
            raise _not_read(folder, "a Hudi")
        if has(folder, "metadata") and any(
            ".metadata.json" in one.name for one in (folder / "metadata").files()
        ):
            raise _not_read(folder, "an Iceberg")
        is_inner = folder.uri.startswith(f"{root}/") or _INNER_FOLDER.fullmatch(folder.name)
        return table_of(folder.parent) if is_inner and not folder.parent.uri.endswith("/") else None

    return table_of


def _not_read(folder: Location, kind: str) -> DistRecError:
    return DistRecError(
        f"{folder} belongs to {kind} table, which is not read: its files also hold rows that were deleted. "
        "Export its current rows as Parquet, or as a Delta table"
    )


def _delta_folder(table: Location, chosen: Sequence[Location], root: Location) -> DeltaFolder:
    names = table.listing()
    logged = (name.removeprefix(f"{DELTA_LOG}/") for name in names if name.startswith(DELTA_LOG))
    if not (versions := [int(name[:20]) for name in logged if _COMMIT.fullmatch(name)]):
        raise DistRecError(f"{table} is a Delta table without a commit in its {DELTA_LOG}")
    stored = {name for name in names if name.endswith(".parquet") and not name.startswith(("_", "."))}
    wanted = stored & {file.uri.removeprefix(f"{table}/") for file in chosen}
    partitions = set() if wanted == stored else {name.rpartition("/")[0] for name in wanted}
    are_whole = all(name.rpartition("/")[0] not in partitions for name in stored - wanted)
    if wanted != stored and not (wanted and are_whole and all("=" in folder for folder in partitions)):
        raise DistRecError(
            f"{chosen[0]} is part of a Delta table, and may hold rows that were deleted; give {table}"
        )
    below = table.uri.removeprefix(root.uri) if table.uri.startswith(f"{root}/") else ""
    return DeltaFolder(table.uri, below, max(versions), tuple(sorted(partitions)))


def write_live_rows(table: DeltaFolder, target: Path) -> None:
    """Write one Parquet file, with partitions, deletion vectors and renamed columns applied."""
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    # The library's own clients of object stores know neither our keys nor our endpoints, so it gets a copy.
    local = table if table.is_local else Location.of(target.with_suffix(".delta"))
    names = [] if table.is_local else list(table.listing())
    _copy(table, [name for name in names if name.startswith(f"{DELTA_LOG}/")], local)
    try:
        delta = DeltaTable(local.uri, version=table.version)
        live = {unquote(path) for path in _added_paths(delta)}
        if elsewhere := [path for path in live if re.match(r"\w+://", path) and not path.startswith("file:")]:
            raise ValueError(f"it is a clone whose rows lie elsewhere, as in {elsewhere[0]}; give that table")
        wanted = tuple(f"{folder}/" for folder in table.partitions) or ""
        needed = [
            name for name in names if (name in live and name.startswith(wanted)) or name.endswith(".bin")
        ]
        _copy(table, needed, local)
        # With one partition of the work, the rows come in the same order each time.
        settings = {"datafusion.execution.target_partitions": "1"}
        rows = delta.scan(predicate=_predicate(table.partitions), session_config=settings)
        batches = pa.RecordBatchReader.from_stream(rows)
        with pq.ParquetWriter(target, batches.schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    except DeltaError as error:
        raise ValueError(f"this Delta table is damaged or too new: {first_line(error)}") from error


def _added_paths(delta: Any) -> list[str]:
    return pa.table(delta.get_add_actions())["path"].to_pylist()


def _copy(table: Location, names: Sequence[str], target: Location) -> None:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        list(threads.map(lambda name: (table / name).copy_to(target / name), names))


def _predicate(partitions: Sequence[str]) -> str | None:
    def condition(folder: str) -> str:
        key, _, value = (unquote(part) for part in folder.partition("="))
        column = '"' + key.replace('"', '""') + '"'
        text = "'" + value.replace("'", "''") + "'"
        return f"{column} IS NULL" if value == "__HIVE_DEFAULT_PARTITION__" else f"{column} = {text}"

    return " OR ".join(f"({' AND '.join(map(condition, path.split('/')))})" for path in partitions) or None
