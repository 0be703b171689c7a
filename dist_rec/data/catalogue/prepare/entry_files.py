"""The file of a catalogue or of the profiles, with or without a header, as a table of text."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.prepare.id_column import KEYS, joining_header, setting
from dist_rec.data.catalogue.prepare.layout import Layout
from dist_rec.data.catalogue.table import Catalogue, plain_name
from dist_rec.data.read.columns import OTHER, Columns, given_headers, names
from dist_rec.data.read.failures import NotTheTable
from dist_rec.data.read.headers import Misfit, listed
from dist_rec.data.read.known_headers import OF_ENTRIES, plain_header, usual_headers
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.storage import Location

_HEAD_ROWS = 50  # within which a header must stand


class Cells(NamedTuple):
    table: pa.Table  # the ids, and the other columns under their headers
    id_header: str

    @property
    def has_header(self) -> bool:
        """The reader calls the columns of a file without one by their places, and so does pandas."""
        return not all(header.isdigit() for header in (self.id_header, *self.table.column_names[1:]))

    def by_header(self) -> dict[str, pa.ChunkedArray]:
        headers = [self.id_header, *self.table.column_names[1:]]
        # A header that equals the ids' new name was given a suffix.
        id_column = self.table.column_names[0]
        headers = [id_column if header == f"{id_column}_2" else header for header in headers]
        return dict(zip(headers, self.table.columns, strict=True))


@dataclass(frozen=True)
class EntryFiles:
    work: Workspace
    files: Sequence[Location]
    options: DataOptions
    row_headers: Mapping[str, Sequence[str]]  # those that the rows' files had for each column
    id_column: str
    known: pa.Array  # the ids that have rows or entries
    earlier: Catalogue | None = None  # what the entries are added to

    @property
    def given(self) -> dict[str, Any]:
        return getattr(self.options, KEYS[self.id_column])

    def read(self) -> pa.Table:
        """Return the ids and the other cells, with their `Layout` noted."""
        self._check_key()
        columns = self.given
        if self.earlier is not None:
            sorts = {isinstance(entry, int) for entry in columns.values() if entry is not None}
            earlier = Layout.of(self.earlier.table).columns
            columns = {name: e for name, e in earlier.items() if sorts <= {isinstance(e, int)}} | columns
        wanted = columns.get(self.id_column)
        cells = self._by_place(wanted) if isinstance(wanted, int) else self._by_header(wanted)
        found = cells.id_header if cells.has_header else int(cells.id_header)
        columns = columns | {self.id_column: found}
        layout = Layout({name: entry for name, entry in columns.items() if name != entry})
        return layout.noted_in(self._renamed(cells, columns))

    def _check_key(self) -> None:
        key = KEYS[self.id_column]
        for name, entry in self.given.items():
            if not (entry is None or given_headers(entry) or (type(entry) is int and entry >= 0)):
                raise DistRecError(f"{key}.{name}={entry}: must be a header, or a place counted from 0")
        if len({isinstance(entry, int) for entry in self.given.values() if entry is not None}) > 1:
            raise DistRecError(f"{key}= mixes headers with places; places are for files without a header")

    def _by_place(self, place: int) -> Cells:
        """An update may bring a table with a header to a catalogue that had none."""
        if self.earlier is not None:
            with suppress(DistRecError):
                if (cells := self._read(self.id_column, guesses=False)).table.num_columns > 1:
                    return cells
        cells = self._read(place)
        first = cells.table[0][0].as_py() if len(cells.table) else None
        is_header = plain_header(first or "") in (*usual_headers(self.id_column), "id")
        if is_header and self.earlier is None:
            raise DistRecError(f"{self.files[0]} has a header, so set {setting(self.id_column, str(first))}")
        return self._by_header(None) if is_header or (cells.has_header and self.earlier) else cells

    def _by_header(self, wanted: Any) -> Cells:
        of_rows = given_headers(self.options.columns.get(self.id_column))
        try:
            cells = self._read(given_headers(wanted) + of_rows)
        except DistRecError as error:
            if not isinstance(error.__cause__, NotTheTable):
                raise
            if found := (wanted is None or self.earlier is not None) and self._without_known_header():
                return found
            raise
        # Rows that no usual delimiter splits pass for a plain list of ids.
        if cells.table.num_columns == 1 and not self._joining_header(cells, []):
            return self._without_known_header() or cells
        is_update = self.earlier is not None
        if names(cells.id_header, wanted) or (is_update and cells.id_header == self.id_column):
            return cells
        if wanted is not None and not is_update:
            raise self._lacks(self.id_column, wanted, list(cells.by_header()))
        header = self._joining_header(cells, of_rows) or cells.id_header
        if self.earlier is not None and self.earlier.has(header):
            raise DistRecError(
                f"{self.files[0]} has no {wanted or self.id_column}, and {header} is another column of the "
                f"model's {self.earlier.called}; if it holds the ids now, "
                f"set {setting(self.id_column, header)}"
            )
        return cells if header == cells.id_header else self._read(header)

    def _joining_header(self, cells: Cells, of_rows: list[str]) -> str | None:
        """A header that `columns` lists, and that the rows do not have, is meant for this file."""
        used = set(map(plain_header, self.row_headers.get(self.id_column, ())))
        meant = {plain_header(self.id_column), *(set(map(plain_header, of_rows)) - used)}
        candidates = cells.by_header()
        if self.earlier is not None:
            candidates = {h: column for h, column in candidates.items() if not self.earlier.has(h)}
        preferred = [header for header in candidates if plain_header(header) in meant]
        if not candidates:
            return None
        return joining_header(self.files[0], self.id_column, candidates, self.known, preferred)

    def _without_known_header(self) -> Cells | None:
        """Find the ids by their values. Their first cell then shows whether the file has a header."""
        try:
            cells = self._read(0)
        except DistRecError:
            return None
        header = self._joining_header(cells, [])
        if header is None:
            return None
        if cells.has_header:
            return self._read(header)
        ids = cells.by_header()[header]
        # A title above the table leaves most of its row blank.
        rows = cells.table.slice(0, _HEAD_ROWS).to_pylist()
        widths = [sum(map(bool, row.values())) for row in rows]
        top = next(place for place, width in enumerate(widths) if 2 * width > max(widths) or not max(widths))
        first = (ids[top].as_py() or "").strip()
        shapes = pc.replace_substring_regex(ids, r"\d+", "0")
        is_id = (
            first in self.known.to_pylist() or pc.equal(shapes, shapes[top]).combine_chunks().true_count > 1
        )
        return self._read(int(header) if is_id else first)

    def _read(self, entry: int | str | list[str], guesses: bool = True) -> Cells:
        options = replace(self.options, columns={self.id_column: entry})
        # Rows without a header have places for headers, and a first id such as `1` must not pass for one.
        of_rows = [header for header in self.row_headers.get(self.id_column, ()) if not header.isdigit()]
        also = (*of_rows, "id", *usual_headers(self.id_column), *OF_ENTRIES[self.id_column])
        columns = Columns((self.id_column,), keeps_others=True, also={self.id_column: also}, guesses=guesses)
        try:
            return read_cells(Reader(self.work, options), self.files, columns)
        except DistRecError as error:
            if not isinstance(error.__cause__, NotTheTable):
                raise
            advice = re.sub(r"\bcolumns(?=[.=])", KEYS[self.id_column], str(error))
            raise DistRecError(advice) from error.__cause__

    def _renamed(self, cells: Cells, columns: dict[str, Any]) -> pa.Table:
        headers = cells.table.column_names[1:]
        renamed: dict[str, str | None] = {h: h if cells.has_header else f"column_{h}" for h in headers}
        for name, entry in columns.items():
            wanted = name if entry is None else str(entry) if isinstance(entry, int) else entry
            found = [header for header in headers if names(header, wanted) or plain_name(header) == wanted]
            if name != self.id_column and found:
                renamed = {h: f"{new}_2" if new == name else new for h, new in renamed.items()}
                renamed[found[0]] = None if entry is None else name
            elif name != self.id_column and self.earlier is None:
                raise self._lacks(name, entry, headers)
        kept = {new: cells.table[header] for header, new in renamed.items() if new is not None}
        return pa.table({self.id_column: cells.table[0], **kept})

    def _lacks(self, name: str, entry: Any, headers: list[str]) -> DistRecError:
        key = f"{KEYS[self.id_column]}.{name}={'null' if entry is None else entry}"
        return DistRecError(f"{key}: {self.files[0]} has no such column; it has {listed(headers)[:300]}")


def read_cells(reader: Reader, files: Sequence[Location], columns: Columns) -> Cells:
    """Return the files' cells as text, under their headers. The ids come first."""
    try:
        return _all_cells(reader, files, columns.knowing(reader.trained_with))
    except Misfit as misfit:  # reading the articles has warned of it
        return read_cells(reader, files, columns.rejecting(misfit.header))


def _all_cells(reader: Reader, files: Sequence[Location], columns: Columns) -> Cells:
    tables = [pa.schema(dict.fromkeys(columns.names, pa.large_string())).empty_table()]
    id_headers: list[str] = []
    for scan in reader.scans(files, columns):
        with reader.blocks(scan, columns) as (headers, blocks):
            id_headers += headers.used[columns.names[0]]
            for _, rows in blocks:
                cells = {name: rows[name] for name in columns.names}
                for name in rows.column_names:
                    header = " ".join(name.removeprefix(OTHER).partition(":")[2].split())
                    # pandas writes its index as a column without a name.
                    is_index = header in ("", "Unnamed: 0", "__index_level_0__")
                    if name.startswith(OTHER) and not is_index:
                        cells[header if header not in cells else f"{header}_2"] = rows[name]
                tables.append(pa.table(cells))
    id_header = " ".join(min(id_headers, default=columns.names[0]).split())
    return Cells(pa.concat_tables(tables, promote_options="permissive"), id_header)
