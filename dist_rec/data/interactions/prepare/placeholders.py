"""Ids in the table `raw` that stand for nobody and nothing, such as `NULL` or the `0` of every guest."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dist_rec.config import DataOptions
from dist_rec.data.interactions.prepare.reading import USER_HASH, draw
from dist_rec.data.read.headers import listed
from dist_rec.data.read.workspace import Workspace, literal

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
    work: Workspace,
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
        suspects = work.table(
            f"""FROM (SELECT {column}, count(*) AS rows FROM raw WHERE {_among(column, _CERTAIN + doubtful)}
                      GROUP BY ALL) {known} ORDER BY {column}"""
        )
        counts = dict(zip(*suspects.to_pydict().values(), strict=True))
        if counts.keys() - {*_CERTAIN, *before}:
            fits = _test_of_placeholders(work, column, _CERTAIN + doubtful)
            counts = {name: n for name, n in counts.items() if name in (*_CERTAIN, *before) or fits(name, n)}
        if ids := sorted({*counts, *before}):
            found.ids[column] = ids
        if counts:
            _blank(work, column, list(counts), options)
            found.notes.append(
                f"{sum(counts.values()):,} rows have a placeholder as their {column}, which counts as blank: "
                + listed(list(counts))
            )
    return found


def _test_of_placeholders(
    work: Workspace, column: str, suspects: Sequence[str]
) -> Callable[[str, int], bool]:
    """Return a function that tells by an id and its rows whether it is unlike the column's other ids."""
    others, most, numbers, with_digits, of_one, of_two = work.value(
        f"""SELECT [count(*), coalesce(max(rows), 0), count(try_cast(id AS DOUBLE)),
                    count(*) FILTER (regexp_matches(id, '[0-9@]')),
                    coalesce(max(rows) FILTER (id = '1'), 0), coalesce(max(rows) FILTER (id > '1'), 0)]
        FROM (SELECT {column} AS id, count(*) AS rows FROM raw
              WHERE NOT {_among(column, suspects)} GROUP BY ALL)"""
    )

    def is_placeholder(name: str, rows: int) -> bool:
        unlike = with_digits if name in _NULLS else numbers
        if name not in _NUMBERS and unlike == others >= _FEWEST:
            return True
        if name == "0" and of_one == most > 1.5 * of_two:  # the users are numbered by their activity
            return False
        return others >= 3 and rows >= _FEWEST and rows > _FAR_MORE * most

    return is_placeholder


def _blank(work: Workspace, column: str, ids: Sequence[str], options: DataOptions) -> None:
    if column == "item_id":
        work.run(f"UPDATE raw SET item_id = NULL WHERE {_among(column, ids)}")
        return
    is_nobody = _among("anonymous_id", (*ids, *_CERTAIN, *_DOUBTFUL[column]))
    work.run(
        f"""UPDATE raw SET user_id = CASE WHEN NOT {is_nobody} THEN anonymous_id END
        WHERE {_among(column, ids)}"""
    )
    work.run(f"UPDATE raw SET user_hash = {USER_HASH}, draw = {draw(options)} WHERE user_id = anonymous_id")


def _among(column: str, ids: Sequence[str]) -> str:
    return f"({column} IN (SELECT unnest([{', '.join(map(literal, ids))}])))"
