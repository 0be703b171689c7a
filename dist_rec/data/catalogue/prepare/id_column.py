"""Which column of a catalogue, or of the profiles, holds the ids of the rows. Its header may mislead."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.categories import holds_codes
from dist_rec.data.catalogue.prepare.layout import Layout
from dist_rec.data.known_ids import respellings
from dist_rec.data.read.known_headers import plain_header, usual_headers
from dist_rec.storage.storage import Location

KEYS = {"item_id": "item_columns", "user_id": "profile_columns"}
_ABOUT_EQUAL = 0.8  # of the most ids that any column has
_SMALL_NUMBER = r"^\d{1,6}(\.0)?$"
_LEAST_PROFILED = 0.1  # many visitors have no profile, and many customers no recent row


class _Join(NamedTuple):
    header: str
    rows: pa.Array  # the row of each known id, or null
    is_named: bool  # whether its header is that of an id

    @property
    def matches(self) -> int:
        return len(self.rows) - self.rows.null_count


def setting(id_column: str, header: str | int) -> str:
    """Return the word of a command that makes this column the id."""
    return shlex.quote(f"{KEYS[id_column]}.{id_column}={header}")


def joining_header(
    file: Location,
    id_column: str,
    cells: Mapping[str, pa.ChunkedArray],
    known: pa.Array,
    preferred: Collection[str],
) -> str | None:
    """Return the header of the cells that hold the `known` ids, or None if none do.

    The first column is the one that the headers, or their absence, suggest. A `preferred` one wins a tie.
    """
    first = next(iter(cells))
    # A count or a position meets small numbers by chance, so among those only an id's header counts.
    by_chance = (pc.mean(pc.match_substring_regex(known, _SMALL_NUMBER)).as_py() or 0) > 0.5
    joins: list[_Join] = []
    for header, column in cells.items():
        # A file that is read by places may yet have a header, in its first row.
        name = (column[0].as_py() or "") if header.isdigit() and len(column) else header
        is_named = header == first or holds_codes(name) or plain_header(name) in usual_headers(id_column)
        if is_named or not (by_chance or joins[0].matches >= _ABOUT_EQUAL * len(known)):
            values = pc.utf8_trim_whitespace(one_chunk(column))
            if header == first or not by_chance or _is_key(values):
                joins.append(_Join(header, _rows_of(known, values, is_named, id_column), is_named))
        if first in preferred and joins[0].matches >= _ABOUT_EQUAL * len(known):
            return first  # no other column could beat it
    most = max(join.matches for join in joins)
    if not most:
        return None
    close = [join for join in joins if join.matches >= _ABOUT_EQUAL * most]
    if chosen := [join for join in close if join.header in preferred]:
        return chosen[0].header
    close = [join for join in close if join.is_named] or close
    close = [join for join in close if join.header == first or _is_key(cells[join.header])] or close
    close += [join for join in joins if join.header in preferred and 2 * join.matches >= most]
    best = max(close, key=lambda join: join.matches)
    if rivals := [join for join in close if _differ(best, join)]:
        raise _ambiguity(file, id_column, best, rivals[0])
    return best.header


def _is_key(values: pa.Array | pa.ChunkedArray) -> bool:
    """Whether the values tell their rows apart, as those of `brand_id` do not."""
    values = values.filter(pc.not_equal(values, ""))
    return pc.count_distinct(values).as_py() >= 0.9 * len(values)


def _rows_of(known: pa.Array, values: pa.Array, in_any_spelling: bool, id_column: str) -> pa.Array:
    known = known.cast(values.type)
    rows = pc.index_in(known, values)
    if in_any_spelling and rows.null_count:
        with suppress(DistRecError):  # if the column is taken, reading it will tell
            matches = respellings(values, known.filter(rows.is_null()), "", id_column == "user_id")
            places = pc.index_in(known, pa.array(list(matches.values()), known.type))
            as_given = pa.array(list(matches), known.type).take(places)
            rows = pc.coalesce(rows, pc.index_in(as_given, values, skip_nulls=True))
    return rows


def _differ(one: _Join, other: _Join) -> bool:
    """Whether the two give an id different entries, or have no id in common."""
    return not pc.all(pc.equal(one.rows, other.rows)).as_py()


def _ambiguity(file: Location, id_column: str, one: _Join, other: _Join) -> DistRecError:
    noun = id_column.removesuffix("_id")
    return DistRecError(
        f"{file} has two columns that could be the {id_column}, and they give different entries: "
        f"{one.header} has {one.matches:,} of the {len(one.rows):,} {noun}s that have rows, "
        f"and {other.header} has {other.matches:,}. "
        f"Set {setting(id_column, one.header)} or {setting(id_column, other.header)}"
    )


def check_ids(file: Location, entries: pa.Table, numbered: pa.Array, options: DataOptions) -> list[str]:
    """Stop if few of the entries have rows, and few rows an entry. Return notes of the join."""
    given = entries[0].cast(pa.string())
    id_column = entries.column_names[0]
    noun = id_column.removesuffix("_id")
    header = Layout.of(entries).columns.get(id_column, id_column)
    is_given = getattr(options, KEYS[id_column]).get(id_column) is not None
    if not len(given):
        raise DistRecError(f"{file} has no row with {'an' if noun == 'item' else 'a'} {id_column}")
    lacking = numbered.filter(pc.invert(pc.is_in(numbered, given)))
    unused = given.filter(pc.invert(pc.is_in(given, numbered)))
    joined = len(numbered) - len(lacking)
    notes = [
        f"{'catalogue' if noun == 'item' else 'profiles'}: column {header} has {joined:,} of the "
        f"{len(numbered):,} {noun}s that have rows ({100 * joined // max(len(numbered), 1)}%)"
    ]
    if 2 * len(lacking) <= len(numbered) or not len(unused):
        return notes
    spellings = f"it has ids such as {unused[0].as_py()!r}, and the rows such as {lacking[0].as_py()!r}"
    advice = f"If another column than {header} holds them, set {setting(id_column, 'HEADER')}"
    if not joined:
        raise DistRecError(f"{file} lists none of the {noun}s that have rows: {spellings}. {advice}")
    problem = f"{file} lacks {len(lacking):,} of the {len(numbered):,} {noun}s that have rows: {spellings}"
    least = 0.5 if noun == "item" else _LEAST_PROFILED
    if joined < least * min(len(numbered), len(given)) and not is_given:
        raise DistRecError(f"{problem}. {advice}; if that one is right, set {setting(id_column, header)}")
    return [*notes, f"warning: {problem}"]
