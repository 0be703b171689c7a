"""The last step of `prepare`: `items=FILE`, or the articles' other columns, to `catalogue.parquet`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.categories import merge_spellings
from dist_rec.data.catalogue.prepare.column_types import nearly_typed, typed_column
from dist_rec.data.catalogue.prepare.repeated_entries import one_for_each_id
from dist_rec.data.catalogue.table import KIND, Catalogue, table_called
from dist_rec.data.known_ids import described, respellings
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.columns import ARTICLES, CITING_ARTICLES, OTHER, Columns
from dist_rec.data.read.headers import Misfit
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.steps import Resources, Steps
from dist_rec.storage.storage import Location

_TOTAL = r"(?i)^\s*((grand|sub)[ -]?)?(totals?|sum)\s*:?\s*$"


def with_catalogue(
    steps: Steps, staging: Staging, kind: str, files: Sequence[Location], body: dict[str, Any]
) -> dict[str, Any]:
    """Add the catalogue to a folder whose items are numbered, and to the `body` of its manifest."""
    if not files:
        return body
    written = steps.once("reading the catalogue", partial(_write, staging, kind, files, body["headers"]))
    # A title is part of its article's text, and so of the fingerprint already.
    adds_content = kind == "reviews" or written["kinds"].keys() - {"title"}
    columns = ", ".join(f"{name} ({kind})" for name, kind in written["kinds"].items())
    notes = [f"catalogue: {columns}"] if columns else []
    notes += [f"warning: {warning}" for warning in written["warnings"]]
    return body | {
        "catalogue": written["kinds"],
        "sizes": body["sizes"] | {"items_without_rows": written["without_rows"]},
        "notes": body["notes"] + notes,
        "report": body["report"] | written["report"],
        "digests": body["digests"] + ([written["digest"]] if adds_content else []),
    }


def _write(
    staging: Staging,
    kind: str,
    files: Sequence[Location],
    headers: dict[str, list[str]],
    resources: Resources,
) -> dict[str, Any]:
    """`headers` are those that the rows' files had for each column."""
    options, warnings = staging.options, list[str]()
    id_column = "item_id" if kind == "reviews" else "article_id"
    numbered = one_chunk((staging.result / "items.parquet").read_table([id_column])[0]).cast(pa.string())
    with workspace(resources.threads) as work:
        if kind == "reviews":
            entries, report = item_entries(work, files, options, headers, numbered, warnings)
            warnings += check_ids(files[0], entries, numbered)
        else:
            entries, report = article_entries(work, files, options, warnings), {}
        given = one_chunk(entries[0]).cast(pa.string())
        without_rows = given.filter(pc.invert(pc.is_in(given, numbered))).sort()
        ids = pa.concat_arrays([numbered, without_rows])
        table, left_out = typed_entries(work, entries, ids, options, warnings)
    (file := staging.result / "catalogue.parquet").write_table(table)
    report["items without rows, from the catalogue"] = len(without_rows)
    report["items that the catalogue lacks"] = len(ids) - len(given)
    report[f"catalogue columns left out, as empty, records or vectors: {', '.join(left_out)}"] = len(left_out)
    return {
        "kinds": Catalogue(table).kinds,
        "without_rows": len(without_rows),
        "digest": file.digest(),
        "report": report,
        "warnings": warnings,
    }


def typed_entries(
    work: Workspace, entries: pa.Table, ids: pa.Array, options: DataOptions, warnings: list[str]
) -> tuple[pa.Table, list[str]]:
    """Return a row of typed values for each of the `ids`, and the headers that are left out."""
    id_column = entries.column_names[0]
    places = pc.index_in(ids, one_chunk(entries[0]).cast(ids.type))
    table = pa.table({id_column: ids})
    left_out = []
    for header in entries.column_names[1:]:
        if typed := typed_column(work, header, one_chunk(entries[header]), options):
            kind, values = typed
            merged = None
            if kind in ("category", "list"):
                values, merged = merge_spellings(header, values, table_called(id_column))
            table = table.append_column(
                pa.field(header, values.type, metadata={KIND: kind}), values.take(places)
            )
            warnings += filter(None, [merged, nearly_typed(header, values, table_called(id_column))])
        else:
            left_out.append(header)
    return table, left_out


def item_entries(
    work: Workspace,
    files: Sequence[Location],
    options: DataOptions,
    headers: dict[str, list[str]],
    numbered: pa.Array,
    warnings: list[str],
) -> tuple[pa.Table, dict[str, int]]:
    """Each item's cells, and counts to report. The `numbered` ids are known to be items."""
    cells = entry_cells(work, files, options, headers, "item_id")
    return as_entries(work, cells, files[0], numbered, warnings)


def as_entries(
    work: Workspace, cells: pa.Table, file: Location, numbered: pa.Array, warnings: list[str]
) -> tuple[pa.Table, dict[str, int]]:
    """Return one row of the file's `cells` for each id, and counts to report."""
    table = table_called(cells.column_names[0])
    cells = spelled_as(numbered, cells, file, warnings)
    cells = _without_totals(cells, numbered, warnings)
    named = cells.filter(cells[0].is_valid())
    entries, disputes = one_for_each_id(work, named)
    _refuse(file, disputes)
    return entries, {
        f"{table} rows dropped: no id": len(cells) - len(named),
        f"{table} rows merged: a repeated id": len(named) - len(entries),
    }


def _refuse(file: Location, disputes: dict[str, str]) -> None:
    if disputes:
        raise DistRecError(
            f"{file} contradicts itself: {next(iter(disputes.values()))}. Keep the row that is right, "
            "or give the variants ids of their own"
        )


def spelled_as(known: pa.Array, cells: pa.Table, file: Location, warnings: list[str]) -> pa.Table:
    """Respell the entries' ids as the known ones. A file that lists both `7` and `007` means two items."""
    given = one_chunk(cells[0])
    unlisted = known.filter(pc.invert(pc.is_in(known, given.cast(known.type))))
    strangers = given.filter(pc.invert(pc.is_in(given, known.cast(given.type))))
    id_column = cells.column_names[0]
    if not (matches := respellings(strangers, unlisted, f"{file}: the {id_column}", id_column == "user_id")):
        return cells
    warnings.append(f"{file}: {described(matches, id_column)}; they are read as the known ones")
    places = pc.index_in(given, pa.array(list(matches), given.type))
    respelled = pc.coalesce(pa.array(list(matches.values()), given.type).take(places), given)
    return cells.set_column(0, cells.field(0), respelled)


def entry_cells(
    work: Workspace,
    files: Sequence[Location],
    options: DataOptions,
    headers: dict[str, list[str]],
    id_column: str,
) -> pa.Table:
    # Places describe the rows' files, and a catalogue needs a header.
    named = {column: header for column, header in options.columns.items() if not isinstance(header, int)}
    columns = Columns((id_column,), keeps_others=True, also={id_column: ("id",)}).knowing(headers)
    return _cells(Reader(work, replace(options, columns=named)), files, columns)


def article_entries(
    work: Workspace,
    files: Sequence[Location],
    options: DataOptions,
    warnings: list[str],
    headers: dict[str, list[str]] | None = None,
    known: pa.Array | None = None,
) -> pa.Table:
    """Each article's cells. Training needs none of them, so a fault in one must not stop it.

    An update gives the `known` ids. It does stop, since the model's filters would go by outdated values.
    """
    reader = Reader(work, options, headers)
    has_header = not any(isinstance(header, int) for header in options.columns.values())
    try:
        # The references may be held-out answers, so they are read only to be left out.
        cells = _cells(reader, files, replace(CITING_ARTICLES, keeps_others=has_header))
        cells = cells.drop_columns("references")
    except Interrupted:
        raise
    except DistRecError as error:
        if known is not None:
            raise
        warnings.append(f"the catalogue holds only the titles: {error}")
        cells = _cells(reader, files, ARTICLES)
    unwanted = ["abstract", "title"] if cells["title"].null_count == len(cells) else ["abstract"]
    cells = cells.drop_columns(unwanted).filter(cells[0].is_valid())
    if known is not None:
        cells = spelled_as(known, cells, files[0], [])  # reading the articles has told of it
    entries, disputes = one_for_each_id(work, cells)
    if known is not None:
        _refuse(files[0], disputes)
    warnings += [f"a column of {files[0]} is left out of the catalogue: {why}" for why in disputes.values()]
    return entries.drop_columns(list(disputes))


def _cells(reader: Reader, files: Sequence[Location], columns: Columns) -> pa.Table:
    """The files' cells as text, under their headers. The ids come first."""
    try:
        return _all_cells(reader, files, columns.knowing(reader.trained_with))
    except Misfit as misfit:  # reading the articles has warned of it
        return _cells(reader, files, columns.rejecting(misfit.header))


def _all_cells(reader: Reader, files: Sequence[Location], columns: Columns) -> pa.Table:
    tables = [pa.schema(dict.fromkeys(columns.names, pa.large_string())).empty_table()]
    for scan in reader.scans(files, columns):
        with reader.blocks(scan, columns) as (_, blocks):
            for _, rows in blocks:
                cells = {name: rows[name] for name in columns.names}
                for name in rows.column_names:
                    header = " ".join(name.removeprefix(OTHER).partition(":")[2].split())
                    # pandas writes its index as a column without a name.
                    is_index = header in ("", "Unnamed: 0", "__index_level_0__")
                    if name.startswith(OTHER) and not is_index:
                        cells[header if header not in cells else f"{header}_2"] = rows[name]
                tables.append(pa.table(cells))
    return pa.concat_tables(tables, promote_options="permissive")


def _without_totals(cells: pa.Table, numbered: pa.Array, warnings: list[str]) -> pa.Table:
    """A spreadsheet's line of totals would be listed as a new item. An id that has rows is an item."""
    ids = cells[0].cast(pa.string())
    is_total = pc.and_not(pc.match_substring_regex(ids, _TOTAL), pc.is_in(ids, numbered)).fill_null(False)
    if totals := ids.filter(is_total).to_pylist():
        table = table_called(cells.column_names[0])
        warnings.append(f"the {table}'s row {min(totals)!r} is taken as a line of totals, and left out")
    return cells.filter(pc.invert(is_total))


def check_ids(file: Location, entries: pa.Table, numbered: pa.Array) -> list[str]:
    """Ids of another kind than the rows' would make every item or user new."""
    given = entries[0]
    id_column = entries.column_names[0]
    noun = id_column.removesuffix("_id")
    if not len(given):
        raise DistRecError(f"{file} has no row with {'an' if noun == 'item' else 'a'} {id_column}")
    lacking = numbered.filter(pc.invert(pc.is_in(numbered, given.cast(pa.string()))))
    unused = given.filter(pc.invert(pc.is_in(given.cast(pa.string()), numbered)))
    if 2 * len(lacking) <= len(numbered) or not len(unused):
        return []
    spellings = f"it has ids such as {unused[0].as_py()!r}, and the rows such as {lacking[0].as_py()!r}"
    if len(lacking) == len(numbered):
        raise DistRecError(f"{file} lists none of the {noun}s that have rows: {spellings}")
    return [f"{file} lacks {len(lacking):,} of the {len(numbered):,} {noun}s that have rows: {spellings}"]
