"""Nested records, whose fields become headers such as `properties.product_id`.

Whatever the format, a nested value is handled as JSON, so one piece of SQL reaches into all of them.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from dist_rec.data.read.columns import Columns, names
from dist_rec.data.read.failures import NotTheTable
from dist_rec.data.read.headers import listed
from dist_rec.data.read.scan import Field, Keys, Scan
from dist_rec.data.read.workspace import Workspace, literal

_MOST_DEPTH = 8
_MOST_FIELDS = 5000  # of one column; with more, its keys are data, such as ids
_SAMPLED_ROWS = 500
_EVENT_RECORDS = "session", "visit", "track"  # they may stand for an id, and also hold what happened
_TYPE_KEYS = re.compile(r"(\.\$(oid|date|number[A-Z]\w+))+$")  # in which Extended JSON wraps a plain value


class Shape:
    """The paths that occur in some values, in the order in which they first do."""

    def __init__(self) -> None:
        self.paths: dict[Keys, None] = {}
        self.lists: set[Keys] = set()
        self.plain: set[Keys] = set()  # where some row has a number or text

    def add(self, structure: Any, path: Keys = ()) -> None:
        """`structure` is as from `json_structure`: a dictionary, a list of one entry, or a type's name."""
        self.paths[path] = None
        if isinstance(structure, list):
            self.lists.add(path)
            structure = structure[0]
        if isinstance(structure, str) and structure != "NULL":
            self.plain.add(path)
        if isinstance(structure, dict) and len(path) < _MOST_DEPTH:
            for key, inner in structure.items():
                self.add(inner, (*path, key))

    def add_json(self, structure: str, path: Keys = ()) -> None:
        try:
            self.add(json.loads(structure), path)
        except RecursionError:
            raise ValueError("a record holds many values, and they are nested too deeply") from None

    def fields(self, headers: Sequence[str]) -> dict[Keys, Field]:
        """Return every path that starts at one of the headers, with the lists on its way."""
        places = {header: place for place, header in reversed(list(enumerate(headers)))}
        return {
            path: Field(
                places[path[0]], path[1:], tuple(n for n in range(len(path)) if path[: n + 1] in self.lists)
            )
            for path in self.paths
            if path and path[0] in places
        }


def is_flat_enough(headers: Sequence[str], columns: Columns, given: Mapping[str, Any]) -> bool:
    """Whether records stay closed: columns are given by place, or a catalogue has its id at the top."""
    if any(isinstance(entry, int) for entry in given.values()):
        return True
    is_named = not any("." in str(given.get(column)) for column in columns.required)
    return columns.keeps_others and is_named and not columns.missing(columns.match(headers, given))


def shape_of_cells(work: Workspace, scan: Scan, schema: pa.Schema | None = None) -> Shape:
    """Return the shape of Parquet or delimited text. Maps, and JSON that is kept as text, must be read."""
    shape = Shape()
    unknown = [place for place in range(len(scan.headers)) if scan.kind(place) in ("", "VARCHAR", "JSON")]
    starts = (
        f"bool_and(regexp_matches(c{p}::VARCHAR, '^(\\[\\s*)?\\{{\\s*[\"}}]|^\\[\\]$|^(null)?$'))"
        for p in unknown
    )
    if unknown:
        rows = f"(FROM {scan.source(unknown)} LIMIT {_SAMPLED_ROWS})"
        holds_json = work.value(f"SELECT [{', '.join(starts)}] FROM {rows}")
        unknown = [place for place, holds in zip(unknown, holds_json, strict=True) if holds]
    for place, field in enumerate(schema or ()):
        if "MAP(" in scan.kind(place):
            unknown.append(place)
        else:
            shape.add(_structure(field.type), (scan.headers[place],))
    if unknown:
        structures = ", ".join(f"json_structure({as_json(scan, place)})" for place in unknown)
        sql = f"""SELECT DISTINCT unnest({unknown}), unnest([{structures}])
            FROM {scan.source(unknown)} ORDER BY ALL"""
        for place, structure in work.db.execute(sql).fetchall():
            shape.add_json(structure or "null", (scan.headers[place],))
    return shape


def _structure(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {field.name: _structure(field.type) for field in kind}
    return [_structure(kind.field(0).type)] if kind.num_fields else None


def as_json(scan: Scan, place: int) -> str:
    """SQL for one of the files' own columns as JSON."""
    is_text = scan.kind(place) in ("", "VARCHAR", "JSON")
    return f"try_cast(c{place} AS JSON)" if is_text else f"to_json(c{place})"


def within(value: str, keys: Iterable[str]) -> str:
    """SQL for what lies under the keys of a JSON value."""
    path = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
    return f"json_extract({value}, {literal(path)})" if path else value


def opened_headers(
    headers: Sequence[str], shape: Shape, columns: Columns, given: Mapping[str, Any]
) -> list[tuple[str, Field]]:
    """Return the headers with each record's fields in its place.

    The fields of a list describe the rows only if the ids lie in it, so those of other lists are left out.
    """
    fields = shape.fields(headers)
    parents = {path[:-1] for path in fields}
    below: dict[int, list[tuple[str, Field]]] = {}
    for path, field in fields.items():
        if path not in parents or path in shape.plain:
            below.setdefault(field.place, []).append((_TYPE_KEYS.sub("", ".".join(path)), field))
    found = []
    for place, header in enumerate(headers):
        own = below.get(place, [])
        found += own if 0 < len(own) <= _MOST_FIELDS else [(header, Field(place))]
    matched = columns.match([header for header, _ in found], given)
    if not columns.missing(matched):
        ids = [found[matched[column]][1] for column in columns.required]
        ids += [field for _, field in found if any(is_twin(one, field, headers) for one in ids)]
        wanted = {field.start(depth) for field in ids for depth in field.lists}
        found = [
            (header, field)
            for header, field in found
            if (_lies_in(field, wanted) and not _is_attribute(header, field, columns))
            or any(names(header, entry) for entry in given.values())
        ]
    return found + list(_promising_records(headers, found, columns, given))


def _lies_in(field: Field, lists: Container[tuple[int, Keys]]) -> bool:
    """Whether every list of records above the field is one of `lists`."""
    return all(field.start(depth) in lists for depth in field.lists if depth < len(field.keys))


def _is_attribute(header: str, field: Field, columns: Columns) -> bool:
    """Whether a field describes a log's user or item, and not the row, as `product.rating` does."""
    if columns.keeps_others or not field.keys or len(field.keys) - 1 in field.lists or "." not in header:
        return False
    record = header.split(".")[-2]
    is_of_an_id = columns.match([f"{record}_id"], {}).keys() & {"user_id", "item_id"}
    is_wanted = columns.match([header], {}).keys() & {*columns.required, "quantity", "session_id"}
    is_known = any(header in own for own in (*columns.also.values(), *columns.chosen.values()))
    return bool(is_of_an_id) and record.lower() not in _EVENT_RECORDS and not is_wanted and not is_known


def _promising_records(
    headers: Sequence[str], found: list[tuple[str, Field]], columns: Columns, given: Mapping[str, Any]
) -> Iterator[tuple[str, Field]]:
    """A record named `rating` with no known field must be refused, or every row would silently be a like."""
    opened = [header for header, _ in found]
    matched = columns.match(opened, given)
    for column, place in columns.match(headers, given).items():
        if (
            column in ("rating", "event", "timestamp")
            and column not in matched
            and headers[place] not in opened
        ):
            yield headers[place], Field(place)


def is_twin(outer: Field, inner: Field, headers: Sequence[str]) -> bool:
    """Whether `inner` has the name of `outer`, in the entries of a list beside it.

    A view has its `product_id`, and an order has `products.product_id`. A bare `id` is each record's own.
    """
    path = (headers[outer.place], *outer.keys)
    longer = (headers[inner.place], *inner.keys)
    is_in_list = len(inner.keys) - 1 in inner.lists
    return is_in_list and path == (*longer[:-2], longer[-1]) and path[-1].lower() != "id"


def opened(scan: Scan, shape: Shape, columns: Columns, given: Mapping[str, Any]) -> Scan:
    """Return the scan with a header for each nested field. A list stands for its first entry."""
    if all(len(path) < 2 for path in shape.paths) and not shape.lists:
        return scan
    if {path[0] for path in shape.paths if len(path) == 2 and path[1].isdigit()} == set(scan.headers):
        raise NotTheTable(
            f"{next(iter(scan.files.values()))} holds whole columns, each with many values; write one record "
            "for each row, as pandas does with orient='records'"
        )
    found = opened_headers(scan.headers, shape, columns, given)
    _refuse_named_records(scan, [header for header, _ in found], columns, given)
    fields = [field for _, field in found]
    types = ["JSON" if field.keys else scan.kind(field.place) for field in fields]
    source = partial(_first_entries, scan, fields)
    return Scan(scan.files, [header for header, _ in found], types, source, scan.delimiter, fields, scan)


def _refuse_named_records(scan: Scan, headers: list[str], columns: Columns, given: Mapping[str, Any]) -> None:
    """A key that names a record, and none of its fields, is told which it has."""
    for column in columns.required:
        entry = given.get(column)
        inner = [header for header in headers if "." in header and names(header.rpartition(".")[0], entry)]
        if inner and not isinstance(entry, int) and not any(names(header, entry) for header in headers):
            likeliest = inner[columns.match(inner, {}).get(column, 0)]
            raise NotTheTable(
                f"{next(iter(scan.files.values()))}: {likeliest.rpartition('.')[0]} holds records; name one "
                f"of the fields {listed(inner)[:300]}, as columns.{column}={likeliest}"
            )


def _first_entries(outer: Scan, fields: Sequence[Field], places: Sequence[int]) -> str:
    cells = []
    for place in dict.fromkeys(places):
        field = fields[place]
        value = as_json(outer, field.place) if field.keys else f"c{field.place}"
        for depth, key in enumerate(field.keys):
            value = within(f"coalesce({value} -> 0, {value})" if depth in field.lists else value, [key])
        cells.append(f"{value} AS cell{place}")
    return selected(cells, places, outer.source([fields[place].place for place in places]))


def selected(cells: Sequence[str], places: Sequence[int], source: str) -> str:
    """SQL for a scan's source. The `cells` are named `cell{place}`, so as to hide no column of `source`."""
    renamed = "".join(f", cell{place} AS c{place}" for place in dict.fromkeys(places))
    return f"(SELECT file_index{renamed} FROM (SELECT {', '.join(['file_index', *cells])} FROM {source}))"
