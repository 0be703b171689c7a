"""Ids in the table `raw` that stand for nobody and nothing, such as `NULL` or the `0` of every guest."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dist_rec.config import DataOptions
from dist_rec.data.interactions.prepare.reading import USER_HASH, draw
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.read.headers import listed
from dist_rec.data.read.workspace import literal

_NO_UUID = "00000000-0000-0000-0000-000000000000"
# What programs write for a missing value, and nobody is called.
_CERTAIN = (
    *("NULL", "\\N", "None", "NaN", "nan", "undefined", "#N/A", "#REF!", "<NA>", "(null)", "<null>", "<nil>"),
    *("(not set)", "(none)", "(blank)", "(other)", "[object Object]", _NO_UUID),
)
_NULLS = "null", "Null", "none", "NONE", "nil"  # which a user or an item with a name may be called
_BLANKS = "NA", "N/A", "n/a", "-", "?", "unknown", "Unknown", "UNKNOWN"
_GUESTS = "guest", "Guest", "GUEST", "anonymous", "Anonymous", "ANONYMOUS", "anon"
_NUMBERS = "0", "-1", "0.0", "-1.0"
# The best seller may well be item 0.
_DOUBTFUL = {"user_id": (*_NULLS, *_BLANKS, *_GUESTS, *_NUMBERS), "item_id": (*_NULLS, *_BLANKS)}
_FEWEST = 10  # rows of a placeholder, or other ids, that can show it to be one
_FAR_MORE = 2  # times the rows of any other id


class Placeholders(NamedTuple):
    ids: dict[str, list[str]]  # of each column
    notes: list[str]


def blank_placeholders(
    rows: Partitions,
    options: DataOptions,
    earlier: Mapping[str, Sequence[str]] | None = None,
) -> Placeholders:
    """Blank the placeholders. A row's anonymous id then serves as its user's.

    An update gives the `earlier` placeholders, which stay so. The ids that it has numbered stay real.
    """
    found = Placeholders({}, [])
    for column, doubtful in _DOUBTFUL.items():
        before = (earlier or {}).get(column, ())
        known = "" if earlier is None else f"ANTI JOIN numbered_{column[:4]}s USING ({column})"
        is_suspect = _among(column, _CERTAIN + doubtful)
        suspects = rows.table(
            f"SELECT {column}, count(*) AS rows FROM raw WHERE {is_suspect} GROUP BY 1",
            f"SELECT {column}, sum(rows)::BIGINT FROM parts {known} GROUP BY 1 ORDER BY 1",
        )
        counts = dict(zip(*suspects.to_pydict().values(), strict=True))
        if counts.keys() - {*_CERTAIN, *before}:
            fits = _test_of_placeholders(rows, column, _CERTAIN + doubtful)
            counts = {name: n for name, n in counts.items() if name in (*_CERTAIN, *before) or fits(name, n)}
        if ids := sorted({*counts, *before}):
            found.ids[column] = ids
        if counts:
            _blank(rows, column, list(counts), options)
            found.notes.append(
                f"{sum(counts.values()):,} rows have a placeholder as their {column}, which counts as blank: "
                + listed(list(counts))
            )
    return found


def _test_of_placeholders(
    rows: Partitions, column: str, suspects: Sequence[str]
) -> Callable[[str, int], bool]:
    """Return a function that tells by an id and its rows whether it is unlike the column's other ids."""
    ids = rows.grouped(
        f"SELECT {column} AS key, count(*) AS rows FROM raw WHERE NOT {_among(column, suspects)} GROUP BY ALL"
    )
    found = ids.aggregate(
        "(SELECT key AS id, sum(rows) AS rows FROM grouped GROUP BY key)",
        "count(*)",
        "max(rows)",
        "count(try_cast(id AS DOUBLE))",
        "count(*) FILTER (regexp_matches(id, '[0-9@]'))",
        "max(rows) FILTER (id = '1')",
        "max(rows) FILTER (id > '1')",
    )
    others, most, numbers, with_digits, of_one, of_two = (count or 0 for count in found)

    def is_placeholder(name: str, count: int) -> bool:
        unlike = with_digits if name in _NULLS else numbers
        if name not in _NUMBERS and unlike == others >= _FEWEST:
            return True
        if name == "0" and of_one == most > 1.5 * of_two:  # the users are numbered by their activity
            return False
        return others >= 3 and count >= _FEWEST and count > _FAR_MORE * most

    return is_placeholder


def _blank(rows: Partitions, column: str, ids: Sequence[str], options: DataOptions) -> None:
    if column == "item_id":
        rows.run(f"UPDATE raw SET item_id = NULL WHERE {_among(column, ids)}")
        return
    is_nobody = _among("anonymous_id", (*ids, *_CERTAIN, *_DOUBTFUL[column]))
    rows.run(
        f"""UPDATE raw SET user_id = CASE WHEN NOT {is_nobody} THEN anonymous_id END
        WHERE {_among(column, ids)}"""
    )
    rows.run(
        f"""UPDATE raw SET user_hash = {USER_HASH}, draw = {draw(options.split_seed)}
        WHERE user_id = anonymous_id"""
    )
    if rows.rows_in("raw WHERE user_id = anonymous_id"):
        rows.move_users("raw")


def _among(column: str, ids: Sequence[str]) -> str:
    return f"({column} IN (SELECT unnest([{', '.join(map(literal, ids))}])))"
