"""Ids in the tables of a workspace that are other spellings of each other, or of known ones."""

from itertools import compress
from typing import TYPE_CHECKING

import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.known_ids import NUMBER, SHORTEST, described, respellings, shortest
from dist_rec.data.read.headers import Headers, naming

if TYPE_CHECKING:
    from dist_rec.data.prepare.partitions import Partitions
    from dist_rec.data.read.workspace import Workspace

_PADDED = r"^-?0|\.|^ | $"  # a quick test that every id passes that is not in its shortest spelling
_IDS = "user_id", "item_id"
_FEWEST_CLASHES = 3  # that show a tool at work
ADVICE = "if they are the same, set numeric_ids=true"


def shortest_sql(text: str) -> str:
    return f"regexp_replace({text}, '{NUMBER}', '{SHORTEST}')"


def join_floats(rows: "Partitions", table: str) -> list[str]:
    """Drop the `.0` of a column's ids if it has both `17` and `17.0`; return a note for each such column.

    A rule or an erasure that named one would miss the other. Ids such as `1.1` show that the point counts.
    """
    notes = []
    are_floats = [
        f"suffix({column}, '.0') AND regexp_full_match({column}, '-?[0-9]+[.]0')" for column in _IDS
    ]
    found = rows.aggregate(table, *(f"bool_or({is_float})" for is_float in are_floats))
    for column, is_float in compress(zip(_IDS, are_floats, strict=True), found):
        whole = f"left({column}, -2)"
        ids = rows.grouped(
            f"SELECT DISTINCT if({is_float}, {whole}, {column}) AS key, {is_float} AS is_float FROM {table}"
        )
        twin, has_fractions = ids.aggregate(
            "(SELECT key, min(is_float) < max(is_float) AS has_twin FROM grouped GROUP BY key)",
            "min(key) FILTER (has_twin)",
            "bool_or(regexp_full_match(key, '[0-9.]+[.]0*[1-9][0-9]*'))",
        )
        if twin and not has_fractions:
            rows.run(f"UPDATE {table} SET {column} = {whole} WHERE {is_float}")
            notes.append(f"{column} has both {twin} and {twin}.0, so its numbers are read without the .0")
    return notes


def two_spellings(rows: "Partitions", table: str, headers: Headers) -> list[str]:
    """Warnings if a table's users or items have one number in two spellings, or all end in `.0`.

    Several such numbers are an error, unless the `columns` key names their header.
    """
    warnings = []
    for column in _IDS:
        are_floats, is_padded, first = rows.aggregate(
            table,
            f"bool_and(suffix({column}, '.0'))",
            f"bool_or(regexp_matches({column}, '{_PADDED}'))",
            f"min({column})",
        )
        if is_padded and not are_floats:
            warnings += _clashes(rows, table, column, headers)
        elif are_floats and shortest(first) != first:
            warnings.append(
                f"every {column} ends in .0, as pandas writes integers with gaps, so lists will "
                f"name {first!r}; numeric_ids=true makes that {shortest(first)!r}"
            )
    return warnings


def _clashes(rows: "Partitions", table: str, column: str, headers: Headers) -> list[str]:
    ids = rows.grouped(
        f"""SELECT id, if(regexp_matches(id, '{_PADDED}'), {shortest_sql("id")}, id) AS key
        FROM (SELECT DISTINCT {column} AS id FROM {table})"""
    )
    found = ids.table(
        """SELECT min(id) AS one, max(id) AS other, count(*) OVER () AS numbers
        FROM grouped GROUP BY key HAVING one < other ORDER BY one LIMIT 1""",
        "SELECT one, other, (sum(numbers) OVER ())::BIGINT AS numbers FROM parts ORDER BY one LIMIT 1",
    )
    if not found:
        return []
    [row] = found.to_pylist()
    example = f"{row['one']!r} and {row['other']!r}"
    clash = f"{column} has {row['numbers']:,} numbers in two spellings, such as {example}"
    if row["numbers"] >= _FEWEST_CLASHES and column not in headers.mapped:
        raise DistRecError(f"{clash}; {ADVICE}, and if not, {naming(column, headers.used[column][0])}")
    return [f"{clash}, which count as different ids; {ADVICE}"]


def match_known(
    work: "Workspace", table: str, column: str, known: str, respell: bool = True, source: str = ""
) -> str | None:
    """Respell a column's ids as the query `known` spells them, and return a note of that, if any differ.

    The pairs are left in the table `twins(given, id)`. Without `respell`, nothing else changes.
    """
    ours = f"SELECT DISTINCT id FROM ({known}) ours(id)"
    strangers = work.table(f"SELECT {column} FROM {table} WHERE {column} NOT NULL EXCEPT {ours}")[0]
    matches = {}
    if len(strangers):
        subject = f"{source}: the {column}" if source else f"the {column}"
        matches = respellings(
            one_chunk(strangers), one_chunk(work.table(ours)[0]), subject, column == "user_id"
        )
    work.run("DROP TABLE IF EXISTS twins")
    schema = pa.schema({"given": pa.string(), "id": pa.string()})
    work.append("twins", pa.table([list(matches), list(matches.values())], schema=schema))
    if not matches:
        return None
    if respell:
        work.run(f"UPDATE {table} SET {column} = twins.id FROM twins WHERE {table}.{column} = twins.given")
    return described(matches, column)
