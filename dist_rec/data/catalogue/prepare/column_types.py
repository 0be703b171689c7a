"""What a catalogue column holds. The reader gives text, so every file format is typed by the same rules."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.categories import holds_codes
from dist_rec.data.catalogue.prepare.date_columns import as_dates, may_be_days
from dist_rec.data.catalogue.prepare.separated_lists import (
    distinct_entries,
    fitting_separator,
    separator_of,
    split_cells,
)
from dist_rec.data.catalogue.prices import Prices, as_numbers, as_prices, decimal_mark, why_not_numbers
from dist_rec.data.catalogue.table import Catalogue, Kind, one_spelling, plain_name
from dist_rec.data.read.cells import filled, without_thousands
from dist_rec.data.read.workspace import Workspace, literal

_TEXT_HEADERS = ("title", "name", "description", "summary", "abstract", "text", "body", "bodyhtml")
# Digits with a leading zero, or more of them than a float holds, are a code.
_NUMBER = r"[-+]?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE][-+]?\d+)?"
_SPREADSHEET_ERROR = r"^#(DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?|N/A)$"
_ISO_DATE = r"\d{4}[-/]\d\d?[-/]\d.*"
_BRACKETED = r"(?s)\[.*\]"
_RECORDS = r"(?s)[\[\s]*\{.*\}[\]\s]*|\[\]"
# What looks like a date or a number, what is plainly one, and the way from the first to the second.
_NEAR_MISSES = [
    (
        r"\d\d?[-./ ](\d\d?|[A-Za-z]{3,9})[-./ ]\d\d(\d\d)?\b.*|[A-Za-z]{3,9} \d\d?, \d{4}\b.*",
        _ISO_DATE,
        "if it is dates, say how they are written with date_format=, such as %d/%m/%Y",
    ),
    (
        r"[-+\x{2212}(]?\p{Sc}?\s?[1-9\x{FF11}-\x{FF19}][\p{Nd}.,\x{FF0E}'\p{Zs}]*(\p{Sc}|%|\))?"
        r"|\p{Sc}?0[.,]\d+\s?(\p{Sc}|%)?",
        r"-?(0|[1-9]\d{0,14})(\.\d+)?",
        "if it is numbers, write them without units, and set decimal=point or decimal=comma if need be",
    ),
]
_LONGEST_CATEGORY = 100  # characters, on average
_LONGEST_NUMBER_LIST = 32  # on average; longer ones are vectors
_LIST_ENTRY = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,\[\]][^,\[\]]*)""", re.DOTALL)


class Typed(NamedTuple):
    kind: Kind
    values: pa.Array
    # For the field's metadata: a list's `separator`, a `date_format`, or a `currency` and `decimal` mark.
    written: Mapping[bytes, bytes] = {}


def typed_column(work: Workspace, header: str, cells: pa.Array, options: DataOptions) -> Typed | None:
    """The kind and values of a column of text cells, or None if it is empty or holds records or vectors.

    A column is of a kind only if all its cells are, so no value is ever lost as unreadable.
    """
    encoded = _cleaned(cells).dictionary_encode()
    if not len(encoded.dictionary):
        return None
    work.db.register("distinct_cells", pa.table({"cell": encoded.dictionary}))
    is_prose_or_code = holds_prose(header) or holds_codes(header)
    if not is_prose_or_code and (dates := as_dates(work, header, encoded.dictionary, options.date_format)):
        written = {b"date_format": dates.date_format.encode()} if dates.date_format else {}
        return Typed("date", dates.values.take(encoded.indices), written)
    found = _typed_values(work, header, encoded, options)
    if found is None:
        return None
    typed = Typed(*found)
    if typed.values is encoded.dictionary and not holds_prose(header):
        typed = _typed_prices(header, encoded.dictionary, options) or _typed_lists(header, encoded) or typed
    return typed._replace(values=typed.values.take(encoded.indices))


def _typed_prices(header: str, cells: pa.Array, options: DataOptions) -> Typed | None:
    prices = None if holds_codes(header) else as_prices(cells)
    if prices is None or len(prices.currencies) > 1:
        return None
    decimal = decimal_mark(prices, options.decimal)
    if decimal is None or (numbers := as_numbers(prices, decimal)) is None:
        return None
    written = {b"currency": prices.currencies[0].encode(), b"decimal": decimal.encode()}
    return Typed("number", _whole_if_possible(numbers), written)


def _typed_lists(header: str, encoded: pa.DictionaryArray) -> Typed | None:
    if separator := separator_of(header, encoded):
        return Typed("list", split_cells(encoded.dictionary, separator), {b"separator": separator.encode()})
    return None


def column_of_kind(
    work: Workspace, header: str, cells: pa.Array, catalogue: Catalogue, options: DataOptions
) -> pa.Array:
    """Further cells of a column whose kind is settled. Whole numbers and days widen if they must."""
    kind = catalogue.kinds[header]
    stored = catalogue.column(header).type
    written = {key.decode(): text.decode() for key, text in catalogue.table.field(header).metadata.items()}
    if kind == "number" and (prices := as_prices(_cleaned(cells))):
        numbers = _further_prices(header, prices, written, catalogue.called, options)
        return _whole_if_possible(numbers) if pa.types.is_integer(stored) else numbers
    options = replace(options, date_format=written.get("date_format", options.date_format))
    typed = typed_column(work, header, cells, options)
    if typed is None:
        return pa.nulls(len(cells), stored)
    if kind == "list" and (typed.kind != "list" or typed.written):  # a few cells cannot show their separator
        entries = catalogue.column(header).flatten()
        separator = fitting_separator(_cleaned(cells), entries, written.get("separator"))
        return split_cells(_cleaned(cells), separator).cast(stored)
    if typed.kind == kind and typed.values.type == stored:
        return typed.values
    if typed.kind == kind and kind in ("number", "date"):
        return typed.values.cast(pa.float64() if kind == "number" else pa.timestamp("us"))
    if kind == "list":
        return typed.values.cast(stored)
    if stored == pa.large_string():
        return _cleaned(cells)
    odd = (
        cell
        for cell in _cleaned(cells).drop_null().unique().to_pylist()
        if (typed_column(work, header, pa.array([cell]), options) or [None])[0] != kind
    )
    example = next(odd, cells[0].as_py() or "")[:60]
    holds = {"number": "numbers", "date": "dates"}.get(kind, "true or false")
    raise DistRecError(
        f"the {catalogue.called}'s column {header} holds {holds}, and {example!r} cannot be read as that"
    )


def _further_prices(
    header: str, prices: Prices, written: dict[str, str], table: str, options: DataOptions
) -> pa.Array:
    currency = written.get("currency", prices.currencies[0])
    if others := [other for other in prices.currencies if other != currency]:
        raise DistRecError(
            f"the {table}'s column {header} holds prices in {currency}, and some are now in {others[0]}; "
            f"write them in {currency}, or as bare numbers"
        )
    numbers = as_numbers(prices, decimal_mark(prices, options.decimal or written.get("decimal")))
    if numbers is None:
        raise DistRecError(
            f"the prices in the {table}'s column {header} show no one decimal mark; write them all alike, "
            "and set decimal=point or decimal=comma"
        )
    return numbers


def _cleaned(cells: pa.Array) -> pa.Array:
    cells = one_spelling(cells)
    is_missing = pc.or_(pc.equal(cells, ""), pc.match_substring_regex(cells, _SPREADSHEET_ERROR))
    return pc.if_else(is_missing, None, cells)


def nearly_typed(header: str, values: pa.Array, table: str) -> str | None:
    """Why a column that looks like numbers or dates was not read as such."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return _may_be_dates(header, values, table)
    if values.type != pa.large_string() or holds_prose(header) or holds_codes(header):
        return None
    cells = values.drop_null()
    if why := why_not_numbers(cells):
        return f"the {table}'s column {header} is taken as text, since {why}"

    def fitting(*patterns: str) -> pa.Array:
        return pc.match_substring_regex(cells, f"^({'|'.join(patterns)})$")

    for loose, strict, advice in _NEAR_MISSES:
        if (pc.mean(fitting(loose, strict)).as_py() or 0) > 0.5:
            odd = cells.filter(pc.invert(fitting(strict)))
            example = min(odd.to_pylist() or cells.to_pylist())[:60]
            return f"the {table}'s column {header} is taken as text, since it holds {example!r}; {advice}"
    return None


def holds_prose(header: str) -> bool:
    return plain_name(header) in _TEXT_HEADERS


def _may_be_dates(header: str, numbers: pa.Array, table: str) -> str | None:
    if not may_be_days(header, numbers):
        return None
    return (
        f"the {table}'s column {header} is taken as numbers, such as {pc.quantile(numbers)[0].as_py():.0f}; "
        "if they are a spreadsheet's days, set date_format=spreadsheet"
    )


def _typed_values(
    work: Workspace, header: str, encoded: pa.DictionaryArray, options: DataOptions
) -> tuple[Kind, pa.Array] | None:
    """Each distinct cell is typed once."""
    cells = encoded.dictionary
    if holds_prose(header):
        lists = _bracketed_lists(work, cells)
        # Amazon's descriptions are lists of paragraphs.
        return "text", cells if lists is None else pc.binary_join(lists, "\n").cast(cells.type)
    if (numbers := _numbers(work, options)) is not None:
        if holds_codes(header):
            return "category", numbers.cast(cells.type)
        return "number", numbers
    truth = "CASE lower(cell) WHEN 'true' THEN true WHEN 'false' THEN false END"
    if (truths := _all_read(work, truth)) is not None:
        return "category", truths
    if _all_read(work, "true", _RECORDS) is not None:
        return None
    if (lists := _bracketed_lists(work, cells)) is not None:
        return None if _is_vectors(lists) else ("list", lists)
    repeats = 2 * len(cells) <= len(encoded) - encoded.null_count
    is_short = pc.mean(pc.utf8_length(cells)).as_py() <= _LONGEST_CATEGORY
    return "category" if repeats and is_short else "text", cells


def _all_read(work: Workspace, reading: str, pattern: str = "(?s).*") -> pa.Array | None:
    """The SQL `reading` of every cell, if all fit the `pattern` and none fails. NA counts as missing."""
    reading = f"CASE WHEN regexp_full_match(cell, {literal(pattern)}) THEN {reading} END"
    if work.table(f"FROM distinct_cells WHERE {filled('cell')} AND ({reading}) IS NULL LIMIT 1"):
        return None
    values = one_chunk(work.table(f"SELECT {reading} FROM distinct_cells")[0])
    return values if values.null_count < len(values) else None


def _numbers(work: Workspace, options: DataOptions) -> pa.Array | None:
    """Without `decimal=`, a column with commas must mean the same under each mark that fits it."""
    marks = [options.decimal or "point"]
    if not options.decimal and work.table("FROM distinct_cells WHERE contains(cell, ',') LIMIT 1"):
        marks.append("comma")
    readings = [_with_decimal_mark(work, replace(options, decimal=mark)) for mark in marks]
    fitting = [numbers for numbers in readings if numbers is not None]
    if not fitting or fitting[0] != fitting[-1] or not pc.all(pc.is_finite(fitting[0])).as_py():
        return None
    return _whole_if_possible(fitting[0])


def _whole_if_possible(numbers: pa.Array) -> pa.Array:
    is_whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**53))
    return numbers.cast(pa.int64()) if pc.all(is_whole).as_py() else numbers


def _with_decimal_mark(work: Workspace, options: DataOptions) -> pa.Array | None:
    plain = without_thousands("cell", "true", options)
    if options.decimal == "comma":
        plain = f"replace({plain}, ',', '.')"
    return _all_read(
        work, f"CASE WHEN regexp_full_match({plain}, '{_NUMBER}') THEN try_cast({plain} AS DOUBLE) END"
    )


def _bracketed_lists(work: Workspace, cells: pa.Array) -> pa.Array | None:
    """Lists as JSON, Parquet, Python and NumPy write them. Lists of lists are flattened."""
    bracketed = _all_read(work, "true", _BRACKETED)
    if bracketed is None:
        return None
    lists = [
        cell and distinct_entries(list_entries(cell))
        for cell in pc.if_else(bracketed, cells, None).to_pylist()
    ]
    return pa.array(lists, pa.list_(pa.string()))


def list_entries(cell: str) -> Iterator[str]:
    try:
        yield from _flattened(json.loads(cell, parse_int=str, parse_float=str))
    except (ValueError, RecursionError):
        for single, double, bare in _LIST_ENTRY.findall(cell):
            if bare.strip() not in ("NULL", "None", "nan"):
                yield bare or re.sub(r"\\(.)", r"\1", single or double)


def _flattened(value: Any) -> list[str]:
    if isinstance(value, list):
        return [entry for part in value for entry in _flattened(part)]
    return [] if value is None else [value if isinstance(value, str) else json.dumps(value)]


def _is_vectors(lists: pa.Array) -> bool:
    entries = lists.flatten()
    is_long = len(entries) > _LONGEST_NUMBER_LIST * len(lists)
    return is_long and pc.all(pc.match_substring_regex(entries, f"^({_NUMBER})$")).as_py()
