"""The SQL that reads CSV, JSON or Parquet files. Files that are laid out alike share one query."""

import json
import shutil
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import duckdb
import pyarrow as pa

from dist_rec.config import ReadOptions
from dist_rec.data.read.archives import Member, is_sheet, unpack
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.copies import Readable, readable
from dist_rec.data.read.delimited import Layout, layout_of
from dist_rec.data.read.failures import MOST_RECORD_BYTES, NotTheTable, blaming
from dist_rec.data.read.files import file_groups, hive_values
from dist_rec.data.read.lake_tables import DeltaFolder, write_live_rows
from dist_rec.data.read.records import Shape, is_flat_enough, opened, shape_of_cells
from dist_rec.data.read.row_groups import RowGroups
from dist_rec.data.read.scan import Files, Scan
from dist_rec.data.read.workspace import Workspace, file_list, literal
from dist_rec.storage.storage import Location

K = TypeVar("K", bound=Hashable)
_DOWNLOADS_AT_ONCE = 16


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
        parquet, records, delimited = (
            {path: file for path, file in origins.items() if found[path].format == name}
            for name in ("parquet", "json", "delimited")
        )
        drawn = [
            *(
                _parquet(work, alike, schema, columns, options)
                for schema, alike in _alike(parquet, {p: found[p].schema for p in parquet})
            ),
            *_json(work, records, columns, options),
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
        elif isinstance(file, RowGroups):
            file.write(copy := folder / f"{number}.parquet")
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


def _parquet(
    work: Workspace, files: Files, schema: pa.Schema | None, columns: Columns, options: ReadOptions
) -> Scan:
    source = f"read_parquet({file_list(files)}, binary_as_string = true)"
    with blaming(files, NotTheTable):
        described = work.db.execute(f"DESCRIBE FROM {source}").fetchall()
    headers, types = ([row[place] for row in described] for place in (0, 1))
    scan = Scan(files, headers, types, lambda _: _renamed(source, range(len(headers))))
    return _with_fields(work, scan, columns, options, schema)


def _with_fields(
    work: Workspace, scan: Scan, columns: Columns, options: ReadOptions, schema: pa.Schema | None = None
) -> Scan:
    if is_flat_enough(scan.headers, columns, options.columns):
        return scan
    try:
        return opened(scan, shape_of_cells(work, scan, schema), columns, options.columns)
    except (
        duckdb.Error,
        ValueError,
    ):  # the fault may lie in a column that is never read; if not, reading names it
        return scan


def _json(work: Workspace, files: Files, columns: Columns, options: ReadOptions) -> Iterator[Scan]:
    """Keys may first occur anywhere, so one pass finds them and the next reads those that are wanted."""
    if not files:
        return
    structures = _structures(work, files, columns, options)
    used: dict[tuple[str, ...], dict[str, str] | None] = {}
    for path, own in structures.items():
        if own not in used:
            scan = _json_scan({path: files[path]}, own, columns, options)
            places = columns.match(scan.headers, options.columns)
            used[own] = (
                {column: scan.headers[place] for column, place in places.items()} if scan.headers else None
            )
    read = {own: None if one is None else _read_as(one, used.values(), columns) for own, one in used.items()}
    for matched, alike in _alike(files, {path: read[own] for path, own in structures.items()}):
        if matched is None and len(columns.required) == 1:  # a plain list of ids
            source = _renamed(f"read_json_objects({_json_arguments(alike)})", [0])
            yield Scan(alike, list(columns.required), ["JSON"], partial(_whole, source))
        else:
            yield _json_scan(
                alike, dict.fromkeys(one for path in alike for one in structures[path]), columns, options
            )


def _read_as(
    own: dict[str, str], everyones: Iterable[dict[str, str] | None], columns: Columns
) -> tuple[str, ...]:
    """Return the headers that a file is read by.

    In a stream of nested events, a file has no field of items if none was seen in its hour. It goes with
    files that have one.
    """
    first = columns.required[0]
    if first in own and columns.missing(own):
        whole = [other for other in everyones if other and not columns.missing(other)]
        nested = (other for other in whole if "." in other[columns.required[-1]])
        own = next((other for other in nested if other[first] == own[first]), own)
    return tuple(own.values())


def _structures(
    work: Workspace, files: Files, columns: Columns, options: ReadOptions
) -> dict[str, tuple[str, ...]]:
    """Return the structures of each file's records. A catalogue's may all differ, so its keys come first."""

    def found(structure: str) -> dict[str, tuple[str, ...]]:
        with blaming(files, NotTheTable):
            rows = work.db.execute(
                f"""SELECT file_index, list(structure ORDER BY length(structure) DESC, structure)
                FROM (SELECT DISTINCT file_index, {structure} AS structure
                      FROM read_json_objects({_json_arguments(files)}))
                GROUP BY file_index ORDER BY file_index"""
            ).fetchall()
        paths = list(files)
        return {paths[index]: tuple(filter(None, own)) for index, own in rows}

    if columns.keeps_others:
        keys = found("'{' || array_to_string([to_json(key) || ':0' FOR key IN json_keys(json)], ',') || '}'")
        tops = ([key for one in own for key in json.loads(one)] for own in keys.values())
        if all(is_flat_enough(own, columns, options.columns) for own in tops):
            return keys
    return found("json_structure(json)")


def _json_scan(files: Files, structures: Iterable[str], columns: Columns, options: ReadOptions) -> Scan:
    shape = Shape()
    with blaming(files, NotTheTable):
        for structure in structures:
            if structure.startswith("{"):
                shape.add_json(structure)
    headers = [path[0] for path in shape.paths if len(path) == 1]
    scan = Scan(files, headers, ["JSON"] * len(headers), partial(_records, files, headers))
    return opened(scan, shape, columns, options.columns)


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
        source = partial(_whole, layout.source(list(alike)))
        yield _with_fields(
            work, Scan(alike, list(layout.headers), [], source, layout.delimiter), columns, options
        )
