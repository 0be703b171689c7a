"""The SQL that reads CSV, JSON or Parquet files. Files that are laid out alike share one query."""

import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from dist_rec.config import ReadOptions
from dist_rec.data.read.archives import Member, is_sheet, unpack
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.copies import Readable, readable
from dist_rec.data.read.delimited import Layout, layout_of
from dist_rec.data.read.failures import MOST_RECORD_BYTES, NotTheTable, blaming
from dist_rec.data.read.files import file_groups, hive_values
from dist_rec.data.read.lake_tables import DeltaFolder, write_live_rows
from dist_rec.data.read.workspace import Workspace, file_list, literal
from dist_rec.storage.storage import Location

Files = dict[str, Location]  # the paths that DuckDB reads, and the users' files that they stand for
K = TypeVar("K", bound=Hashable)
_DOWNLOADS_AT_ONCE = 16


class Scan(NamedTuple):
    files: Files
    headers: list[str]
    types: list[str]  # as the files declare them: JSON for every key of JSON, and none for delimited text
    # SQL for a table with `file_index`, and a column `c{place}` for at least each of the given places.
    source: Callable[[Sequence[int]], str]
    delimiter: str = ""


def scans(
    work: Workspace, files: Sequence[Location], columns: Columns, options: ReadOptions
) -> Iterator[Scan]:
    """Scans of all the files but the empty ones. Each can be run until the next is drawn."""
    for group in file_groups(files):
        shutil.rmtree(folder := work.scratch / "copies", ignore_errors=True)
        folder.mkdir()
        found: dict[str, Readable] = {}
        origins: Files = {}
        for number, (file, path) in enumerate(zip(group, _on_disk(group, folder), strict=True)):
            own = replace(options, encoding=None) if is_sheet(file) else options
            with blaming({path: file}, NotTheTable):
                if ready := readable(path, own, folder / f"{number}.copy"):
                    found[ready.path] = ready
                    origins[ready.path] = file
        parquet, json, delimited = (
            {path: file for path, file in origins.items() if found[path].format == name}
            for name in ("parquet", "json", "delimited")
        )
        drawn = [
            *(_parquet(work, alike) for _, alike in _alike(parquet, {p: found[p].schema for p in parquet})),
            *_json(work, json, columns, options),
            *_delimited(work, delimited, columns, options),
        ]
        yield from _without_notes(drawn, columns, options)


def _without_notes(drawn: list[Scan], columns: Columns, options: ReadOptions) -> list[Scan]:
    """Pass over a sheet of notes or totals, which has none of the required columns.

    One that is as wide as the table may go on with it under another header, so it stays to be refused.
    """
    matched = [columns.match(scan.headers, options.columns).keys() & columns.required for scan in drawn]
    widths = {len(scan.headers) for scan, found in zip(drawn, matched, strict=True) if found}
    return [
        scan
        for scan, found in zip(drawn, matched, strict=True)
        if found or not widths or len(scan.headers) in widths or not all(map(is_sheet, scan.files.values()))
    ]


def _on_disk(files: Sequence[Location], folder: Path) -> list[str]:
    """Return a local file for each. DuckDB's own support of stores and tables would have to be downloaded."""
    paths = []
    downloads: dict[Location, Location] = {}
    archives: dict[Location, dict[Member, Path]] = {}
    for number, file in enumerate(files):
        if isinstance(file, Member):
            copy = folder / (f"{number}.csv" if file.is_sheet else f"{number}.{Path(file.entry).name}")
            archives.setdefault(file.archive, {})[file] = copy
        elif isinstance(file, DeltaFolder):
            copy = folder / f"{number}.parquet"
            with blaming({str(copy): file}):
                write_live_rows(file, copy)
        elif not file.is_local:
            copy = folder / str(number) / file.name
            downloads[file] = Location.of(copy)
        else:
            paths.append(file.uri)
            continue
        paths.append(str(copy))
    for archive, targets in archives.items():
        unpack(archive, targets)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(Location.copy_to, downloads, downloads.values()))
    return paths


def _alike(files: Files, layouts: dict[str, K]) -> list[tuple[K, Files]]:
    """The files of each layout. Folders such as `split=train` are part of it."""
    groups: dict[tuple[K, tuple[str, ...]], Files] = {}
    for path, layout in layouts.items():
        groups.setdefault((layout, tuple(hive_values(files[path]))), {})[path] = files[path]
    return [(layout, alike) for (layout, _), alike in groups.items()]


def _renamed(source: str, places: Iterable[int]) -> str:
    """Users' names for columns could hide `file_index`, or differ only in case."""
    return f"{source} AS file({', '.join(f'c{place}' for place in places)})"


def _parquet(work: Workspace, files: Files) -> Scan:
    source = f"read_parquet({file_list(files)}, binary_as_string = true)"
    with blaming(files, NotTheTable):
        described = work.db.execute(f"DESCRIBE FROM {source}").fetchall()
    headers, types = ([row[place] for row in described] for place in (0, 1))
    return Scan(files, headers, types, lambda _: _renamed(source, range(len(headers))))


def _json(work: Workspace, files: Files, columns: Columns, options: ReadOptions) -> Iterator[Scan]:
    """Keys may first occur anywhere, so one pass finds them and the next reads those that are wanted."""
    if not files:
        return
    with blaming(files, NotTheTable):
        found = work.db.execute(
            f"""WITH shapes AS (SELECT DISTINCT file_index, json_keys(json) AS keys
                                FROM read_json_objects({_json_arguments(files)})),
                     places AS (SELECT file_index, key, min(place) AS place
                                FROM shapes LEFT JOIN unnest(keys) WITH ORDINALITY AS t(key, place) ON true
                                GROUP BY ALL)
            SELECT file_index, list(key ORDER BY place, key) FILTER (key NOT NULL) FROM places
            GROUP BY file_index ORDER BY file_index"""
        ).fetchall()
    paths = list(files)
    keys = {paths[index]: tuple(own or ()) for index, own in found}
    wanted = {
        own: tuple(own[place] for place in columns.match(own, options.columns).values()) if own else None
        for own in set(keys.values())
    }
    for matched, alike in _alike(files, {path: wanted[own] for path, own in keys.items()}):
        if matched is None and len(columns.required) == 1:  # a plain list of ids
            source = _renamed(f"read_json_objects({_json_arguments(alike)})", [0])
            yield Scan(alike, list(columns.required), ["JSON"], partial(_whole, source))
        else:
            headers = list(dict.fromkeys(key for path in alike for key in keys[path]))
            yield Scan(alike, headers, ["JSON"] * len(headers), partial(_records, alike, headers))


def _json_arguments(files: Files) -> str:
    return f"{file_list(files)}, format = 'auto', maximum_object_size = {MOST_RECORD_BYTES}"


def _records(files: Files, keys: list[str], places: Sequence[int]) -> str:
    places = sorted(set(places)) or [0]
    columns = ", ".join(f"{literal(keys[place])}: 'JSON'" for place in places)
    return _renamed(f"read_json({_json_arguments(files)}, records = true, columns = {{{columns}}})", places)


def _whole(source: str, places: Sequence[int]) -> str:
    return source


def _delimited(work: Workspace, files: Files, columns: Columns, options: ReadOptions) -> Iterator[Scan]:
    layouts = {}
    earlier: dict[tuple[str, ...], Layout] = {}
    for path, file in files.items():
        with blaming({path: file}, NotTheTable):
            layouts[path] = layout_of(work, path, columns, options, earlier)
    for layout, alike in _alike(files, layouts):
        yield Scan(
            alike, list(layout.headers), [], partial(_whole, layout.source(list(alike))), layout.delimiter
        )
