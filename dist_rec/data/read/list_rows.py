"""One row for each entry of the list that a table's ids lie in. Its record's other cells are repeated."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import duckdb

from dist_rec.config import ReadOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.read import text_lists
from dist_rec.data.read.cells import as_text
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.records import as_json, is_twin, selected, within
from dist_rec.data.read.scan import Field, Keys, Scan
from dist_rec.data.read.workspace import Workspace, literal

_SAMPLED_ROWS = 1000
_OF_ENTRIES = "quantity", "weight", "rating", "timestamp"  # an entry's own value says more than its record's


def with_row_for_each_entry(
    work: Workspace, scan: Scan, places: Mapping[str, int], columns: Columns, options: ReadOptions
) -> Scan:
    """Return the scan with the same headers. `places` are those of the columns that are read."""
    outer = scan.outer or scan
    fields = list(scan.fields) or [Field(place) for place in range(len(scan.headers))]
    for place, field in enumerate(fields):
        if not field.keys and outer.kind(field.place).endswith("]"):
            fields[place] = field._replace(lists=(0,))
    ids = [places[column] for column in reversed(columns.required) if column in places]
    written = _written_lists(work, scan, places, columns, options)
    for place in written:
        field = fields[place]
        fields[place] = field._replace(lists=tuple(sorted({*field.lists, len(field.keys)})))
    if not ids:
        return scan
    rows = _Rows(scan, outer, fields, written)
    rows.follow(max(ids, key=lambda place: len(fields[place].lists)), places)
    if not rows.entries:
        return scan
    types = ["JSON" if rows.is_json(place) else scan.kind(place) for place in range(len(fields))]
    return scan._replace(types=types, source=rows.source)


def _written_lists(
    work: Workspace, scan: Scan, places: Mapping[str, int], columns: Columns, options: ReadOptions
) -> dict[int, str]:
    """Return the places of a log's lists that are text, each with its separator. Brackets need none."""
    if "item_id" not in places or "user_id" not in columns.required or options.item_separator == "none":
        return {}
    item = places["item_id"]
    if scan.kind(item) not in ("", "VARCHAR", "JSON"):
        return {}
    texts = (f"coalesce(trim({as_text(scan, place)}), '')" for place in places.values())
    is_text = f"prefix(c{item}::VARCHAR, '\"')" if scan.kind(item) == "JSON" else f"c{item} NOT NULL"
    rows = []
    with suppress(duckdb.Error):  # reading will say what is wrong, and where
        first = f"(FROM {scan.source(list(places.values()))} LIMIT {_SAMPLED_ROWS})"
        rows = work.db.execute(f"SELECT {', '.join(texts)} FROM {first} WHERE {is_text}").fetchall()
    cells = {column: [row[number] for row in rows] for number, column in enumerate(places)}
    filled = {column: [cell for cell in own if cell] for column, own in cells.items()}
    if text_lists.are_bracketed(filled["item_id"]):
        return {places[column]: "" for column in places if text_lists.are_bracketed(filled[column])}
    if separator := text_lists.SEPARATORS.get(options.item_separator or ""):
        beside = (c for c in places if text_lists.go_with(cells[c], cells["item_id"], separator, c))
        return dict.fromkeys([item, *(places[column] for column in beside)], separator)
    if name := text_lists.likely_separator(filled["item_id"]):
        example = next(cell for cell in filled["item_id"] if text_lists.SEPARATORS[name] in cell)
        raise DistRecError(
            f"{next(iter(scan.files.values()))}: an item_id such as {example[:60]!r} seems to list several "
            f"items. For a row for each, set item_separator={name}; if it is one id, set item_separator=none"
        )
    return {}


class _Rows:
    """The SQL that unnests lists, from the outermost in."""

    def __init__(self, scan: Scan, outer: Scan, fields: list[Field], written: Mapping[int, str]) -> None:
        self.scan = scan
        self.outer = outer
        self.fields = fields
        self.written = {fields[place][:2]: separator for place, separator in written.items()}
        self.entries: dict[tuple[int, Keys], str] = {}  # for each unnested list, the column of its entries
        self.levels: list[tuple[str, str]] = []  # SQL for some lists, and for unnesting them side by side
        self.needed: list[int] = []  # the places that they read
        self.twins: dict[int, list[int]] = {}  # for some places, all that supply their cells, in order

    def follow(self, anchor: int, places: Mapping[str, int]) -> None:
        """Unnest the lists above the place `anchor`, with those that run alongside."""
        field = self.fields[anchor]
        for depth in field.lists:
            beside = {
                c: p for c, p in places.items() if p != anchor and self._runs_along(field, self.fields[p])
            }
            self._unnest(anchor, depth, beside if depth == len(field.keys) else {})
        inner = self._inner_twins(anchor)
        if len(inner) > 1:
            keys = " or ".join(f"columns.item_id={self.scan.headers[place]}" for place in inner)
            raise DistRecError(f"{next(iter(self.scan.files.values()))} has ids in several lists; set {keys}")
        if inner:
            self._unnest(inner[0], len(self.fields[inner[0]].keys) - 1, {}, unless=anchor)
        others = (p for p, one in enumerate(self.fields) if is_twin(one, field, self.outer.headers))
        if twins := [*inner, *others]:
            self.twins[anchor] = [anchor, *twins]
        for column in places.keys() & _OF_ENTRIES:
            place = places[column]
            if own := [twin for twin in self._inner_twins(place) if self._is_unnested(self.fields[twin])]:
                self.twins[place] = [*own, place]

    def is_json(self, place: int) -> bool:
        field = self.fields[place]
        return bool(field.keys) or field.start(0) in self.entries or place in self.twins

    def source(self, places: Sequence[int]) -> str:
        suppliers = [twin for place in places for twin in self.twins.get(place, [place])]
        source = self.outer.source([self.fields[place].place for place in (*suppliers, *self.needed)])
        source = f"(SELECT *, file_index FROM {source})"  # a star leaves it out
        for lists, unnested in self.levels:
            source = f"(SELECT *, {unnested} FROM (SELECT *, {lists} FROM {source}))"
        return selected(
            [f"{self._cell(place)} AS cell{place}" for place in dict.fromkeys(places)], places, source
        )

    def _cell(self, place: int) -> str:
        if place in self.twins:
            values = (
                f"nullif({self._value(self.fields[twin])}::VARCHAR, 'null')" for twin in self.twins[place]
            )
            return f"coalesce({', '.join(values)})::JSON"
        return self._value(self.fields[place]) if self.is_json(place) else f"c{self.fields[place].place}"

    def _value(self, field: Field, depth: int | None = None) -> str:
        """SQL for a field as JSON, down to `depth` keys. It ends at a list that is not unnested."""
        keys = field.keys[:depth]
        start = max((n for n in range(len(keys) + 1) if field.start(n) in self.entries), default=None)
        if start is not None:
            value = self.entries[field.start(start)]
        elif field.keys or self.outer.kind(field.place) == "JSON":
            value = as_json(self.outer, field.place)
        else:
            value = f"to_json(c{field.place})"
        end = min((n for n in field.lists if start is None or n > start), default=len(keys))
        return within(value, keys[start or 0 : end])

    def _unnest(self, place: int, depth: int, beside: Mapping[str, int], unless: int | None = None) -> None:
        own = self._list(self.fields[place], depth)
        if unless is not None:
            own = f"if({self._value(self.fields[unless])}::VARCHAR NOT IN ('null', '\"\"'), [], {own})"
        first = f"list{len(self.entries)}"
        lists = [f"{own} AS {first}"]
        # A record without entries stays, to be counted among the rows that have no id.
        unnested = {self.fields[place].start(depth): f"if(len({first}) > 0, {first}, [NULL])"}
        for column, other in beside.items():
            field = self.fields[other]
            name = f"{first}_{column}"
            lists.append(f"{self._list(field, len(field.keys))} AS {name}")
            problem = literal(
                f"a row's lists {self.scan.headers[place]} and {self.scan.headers[other]} differ in length; "
                f"to do without the second, set columns.{column}=null"
            )
            unnested[field[:2]] = f"if(len({name}) NOT IN (0, len({first})), error({problem}), {name})"
        for start in unnested:
            self.entries[start] = f"entry{len(self.entries)}"
        entries = (f"unnest({sql}) AS {self.entries[start]}" for start, sql in unnested.items())
        self.levels.append((", ".join(lists), ", ".join(entries)))
        self.needed += [place, *beside.values(), *([] if unless is None else [unless])]

    def _list(self, field: Field, depth: int) -> str:
        """SQL for the entries at a depth. Where some rows have a list, a lone value is a list of one."""
        value = self._value(field, depth)
        if (separator := self.written.get(field.start(depth))) is not None:
            parsed = text_lists.entries(f"({value} ->> '$')", separator)
            value = f"""if(prefix({value}::VARCHAR, '"'), {parsed}, {value})"""
        lone = "if(value::VARCHAR <> 'null', [value], [])"
        return f"[if(prefix(value::VARCHAR, '['), value::JSON[], {lone}) FOR value IN [{value}]][1]"

    def _inner_twins(self, place: int) -> list[int]:
        field = self.fields[place]
        return [other for other, one in enumerate(self.fields) if is_twin(field, one, self.outer.headers)]

    def _is_unnested(self, field: Field) -> bool:
        return all(field.start(depth) in self.entries for depth in field.lists)

    def _runs_along(self, field: Field, other: Field) -> bool:
        """Whether `other` is a list of plain values in the same record as `field`."""
        paths = [(self.outer.headers[one.place], *one.keys) for one in (field, other)]
        return len(other.keys) in other.lists and paths[0][:-1] == paths[1][:-1]
