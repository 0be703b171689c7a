"""Ids are text, but tools that take them for numbers respell them: `17001.0`, or `007` without its zeros."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from dist_rec.data.read.workspace import Workspace

_NUMBER, _SHORTEST = r"^ *(-?)0*([0-9]+?)(?:\.0*|(\.[0-9]*?[1-9])0*)? *$", r"\1\2\3"
_PADDED = r"^-?0|\.|^ | $"  # a quick test that every id passes that is not in its shortest spelling
ADVICE = "if they are the same, set numeric_ids=true"


def shortest(name: str) -> str:
    """An id that is a number, without the zeros that pad it. Any other id stays as it is."""
    return re.sub(_NUMBER, _SHORTEST, name)


def shortest_sql(text: str) -> str:
    return f"regexp_replace({text}, '{_NUMBER}', '{_SHORTEST}')"


def two_spellings(work: "Workspace", table: str) -> list[str]:
    """Warnings if a table's users or items have one number in two spellings, or all end in `.0`."""
    warnings = []
    for column in "user_id", "item_id":
        if work.table(f"FROM {table} WHERE NOT suffix({column}, '.0') LIMIT 1"):
            warnings += _clashes(work, table, column)
        elif shortest(first := work.value(f"SELECT min({column}) FROM {table}")) != first:
            warnings.append(
                f"every {column} ends in .0, as pandas writes integers with gaps, so {first!r} is known and "
                f"{shortest(first)!r} is not; {ADVICE}"
            )
    return warnings


def _clashes(work: "Workspace", table: str, column: str) -> list[str]:
    found = work.table(
        f"""WITH padded AS (SELECT DISTINCT {column} AS id FROM {table}
                            WHERE regexp_matches({column}, '{_PADDED}')),
                 plain AS (SELECT {column} FROM {table}
                           WHERE {column} IN (SELECT {shortest_sql("id")} FROM padded))
        SELECT min(id) AS one, max(id) AS other, count(*) OVER () AS numbers
        FROM (FROM padded UNION FROM plain)
        GROUP BY {shortest_sql("id")} HAVING count(*) > 1 ORDER BY one LIMIT 1"""
    )
    return [
        f"{column} has {row['numbers']:,} numbers in two spellings, such as {row['one']!r} and "
        f"{row['other']!r}, which count as different ids; {ADVICE}"
        for row in found.to_pylist()
    ]


def match_known(work: "Workspace", table: str, column: str, known: str, respell: bool) -> str | None:
    """Find a column's unknown ids that are another spelling of an id that the query `known` gives.

    They are either respelled, or described in the warning that is returned.
    """
    count = work.value(
        f"""CREATE OR REPLACE TABLE twins AS
        WITH ours(id) AS ({known}), strangers(given) AS (SELECT {column} FROM {table} EXCEPT FROM ours)
        SELECT given, min(id) AS id FROM strangers JOIN ours ON {shortest_sql("given")} = {shortest_sql("id")}
        GROUP BY given HAVING count(DISTINCT id) = 1"""
    )
    if not count:
        return None
    if respell:
        work.run(f"UPDATE {table} SET {column} = twins.id FROM twins WHERE {column} = given")
        return None
    [first] = work.table("FROM twins ORDER BY given LIMIT 1").to_pylist()
    example = describe(first["given"], first["id"])
    return f"{count:,} of the {column}s differ from known ones only in spelling: {example}; {ADVICE}"


def describe(given: str, known: str) -> str:
    return f"{given!r} is given and {known!r} is known"


class Spellings:
    """The known ids that are padded numbers, by their shortest spelling."""

    def __init__(self, ids: pa.Array) -> None:
        self._ids = ids

    @cached_property
    def _padded(self) -> dict[str, str]:
        padded = self._ids.filter(pc.match_substring_regex(self._ids, _PADDED))
        numbers = padded.filter(pc.match_substring_regex(padded, _NUMBER))
        plain = pc.replace_substring_regex(numbers, _NUMBER, _SHORTEST)
        return dict(zip(plain.to_pylist(), numbers.to_pylist(), strict=True))

    def likely(self, name: str) -> str:
        """How the known ids would spell `name`, if it is among them."""
        return self._padded.get(plain := shortest(name), plain) if re.match(_NUMBER, name) else name
