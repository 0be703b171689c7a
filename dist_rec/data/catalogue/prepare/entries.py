"""The last step of `prepare`: `items=FILE`, or the articles' other columns, to `catalogue.parquet`."""

import shlex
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
from dist_rec.data.catalogue.prepare.entry_files import EntryFiles, read_cells
from dist_rec.data.catalogue.prepare.id_column import KEYS, check_ids
from dist_rec.data.catalogue.prepare.layout import Layout
from dist_rec.data.catalogue.prepare.repeated_entries import one_for_each_id
from dist_rec.data.catalogue.prepare.variants import with_product_values
from dist_rec.data.catalogue.table import KIND, Catalogue, plain_name, table_called
from dist_rec.data.interactions.item_changes import read_items
from dist_rec.data.known_ids import described, respellings
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.columns import ARTICLES, CITING_ARTICLES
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
    notes += written["notes"] + [f"warning: {warning}" for warning in written["warnings"]]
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
    options = staging.options
    warnings: list[str] = []
    notes: list[str] = []
    id_column = "item_id" if kind == "reviews" else "article_id"
    numbered = one_chunk(read_items(staging.result, [id_column])[0]).cast(pa.string())
    with workspace(resources.threads) as work:
        if kind == "reviews":
            entries, report = item_entries(work, files, options, headers, numbered, warnings)
            notes = check_ids(files[0], entries, numbered, options)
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
        "notes": notes,
        "warnings": warnings,
    }


def typed_entries(
    work: Workspace, entries: pa.Table, ids: pa.Array, options: DataOptions, warnings: list[str]
) -> tuple[pa.Table, list[str]]:
    """Return a row of typed values for each of the `ids`, and the headers that are left out."""
    id_column = entries.column_names[0]
    places = pc.index_in(ids, one_chunk(entries[0]).cast(ids.type))
    table = Layout.of(entries).noted_in(pa.table({id_column: ids}))
    left_out = []
    for header in entries.column_names[1:]:
        if typed := typed_column(work, header, one_chunk(entries[header]), options):
            kind, values, written = typed
            merged = None
            if kind in ("category", "list"):
                values, merged = merge_spellings(header, values, table_called(id_column))
            table = table.append_column(
                pa.field(header, values.type, metadata={KIND: kind, **written}), values.take(places)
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
    earlier: Catalogue | None = None,
) -> tuple[pa.Table, dict[str, int]]:
    """Return each item's cells, and counts to report. The `numbered` ids are known to be items."""
    cells = EntryFiles(work, files, options, headers, "item_id", numbered, earlier).read()
    cells, variants = with_product_values(cells, Layout() if earlier is None else Layout.of(earlier.table))
    entries, report = as_entries(work, cells, files[0], numbered, warnings)
    return entries, {"catalogue variants that take their product's values": variants} | report


def as_entries(
    work: Workspace, cells: pa.Table, file: Location, numbered: pa.Array, warnings: list[str]
) -> tuple[pa.Table, dict[str, int]]:
    """Return one row of the file's `cells` for each id, and counts to report."""
    table = table_called(cells.column_names[0])
    cells = spelled_as(numbered, cells, file, warnings)
    cells = _without_totals(cells, numbered, warnings)
    named = cells.filter(cells[0].is_valid())
    entries, disputes = one_for_each_id(work, named)
    _refuse(file, disputes, KEYS[cells.column_names[0]])
    return entries, {
        f"{table} rows dropped: no id": len(cells) - len(named),
        f"{table} rows merged: a repeated id": len(named) - len(entries),
    }


def _refuse(file: Location, disputes: dict[str, str], key: str | None = None) -> None:
    if disputes:
        advice = "Keep the row that is right, or give the variants ids of their own"
        if key:
            words = " ".join(shlex.quote(f"{key}.{plain_name(header)}=null") for header in disputes)
            advice += f"; to leave out the columns that differ, set {words}"
        raise DistRecError(f"{file} contradicts itself: {next(iter(disputes.values()))}. {advice}")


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
        cells = read_cells(reader, files, replace(CITING_ARTICLES, keeps_others=has_header)).table
        cells = cells.drop_columns("references")
    except Interrupted:
        raise
    except DistRecError as error:
        if known is not None:
            raise
        warnings.append(f"the catalogue holds only the titles: {error}")
        cells = read_cells(reader, files, ARTICLES).table
    unwanted = ["abstract", "title"] if cells["title"].null_count == len(cells) else ["abstract"]
    cells = cells.drop_columns(unwanted).filter(cells[0].is_valid())
    if known is not None:
        cells = spelled_as(known, cells, files[0], [])  # reading the articles has told of it
    entries, disputes = one_for_each_id(work, cells)
    if known is not None:
        _refuse(files[0], disputes)
    warnings += [f"a column of {files[0]} is left out of the catalogue: {why}" for why in disputes.values()]
    return entries.drop_columns(list(disputes))


def _without_totals(cells: pa.Table, numbered: pa.Array, warnings: list[str]) -> pa.Table:
    """A spreadsheet's line of totals would be listed as a new item. An id that has rows is an item."""
    ids = cells[0].cast(pa.string())
    is_total = pc.and_not(pc.match_substring_regex(ids, _TOTAL), pc.is_in(ids, numbered)).fill_null(False)
    if totals := ids.filter(is_total).to_pylist():
        table = table_called(cells.column_names[0])
        warnings.append(f"the {table}'s row {min(totals)!r} is taken as a line of totals, and left out")
    return cells.filter(pc.invert(is_total))
