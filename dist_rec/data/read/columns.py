"""The columns of users' tables, and which header stands for which."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dist_rec.core.errors import DistRecError, nearest
from dist_rec.data.read.known_headers import ALIASES, LIKELY, path_endings, plain_header

_ONLY_GUESSED = "time_of_day", "event", "weight", "basket_id", "session_id", "quantity", "anonymous_id"
# A quantity that is read as the weight still counts returns, and an order's number may also be its time.
_MAY_SHARE = ("quantity", "weight"), ("basket_id", "timestamp")
OTHER = "other "
BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n")  # what tools write for a missing number


class _Places(NamedTuple):
    whole: dict[str, int]  # by `plain_header`
    endings: dict[str, int]  # by the `path_endings` of nested fields


@dataclass(frozen=True)
class Columns:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    keeps_others: bool = False  # a block then has each further column too, named `{OTHER}{number}:{header}`
    also: Mapping[str, Sequence[str]] = field(default_factory=dict)  # headers that are likely in this table
    rejected: frozenset[str] = frozenset()  # guessed headers whose values did not fit
    chosen: Mapping[str, Sequence[str]] = field(default_factory=dict)  # headers that their cells speak for
    guesses: bool = True  # whether likely headers are taken

    @property
    def names(self) -> tuple[str, ...]:
        return self.required + self.optional

    def knowing(self, headers: Mapping[str, Sequence[str]]) -> "Columns":
        """These columns, also under the headers that a model's training data had."""
        also = {name: (*headers.get(name, ()), *self.also.get(name, ())) for name in self.names}
        return replace(self, also=also)

    def rejecting(self, *headers: str) -> "Columns":
        return replace(self, rejected=self.rejected.union(headers))

    def match(self, headers: Sequence[str], given: Mapping[str, Any]) -> dict[str, int]:
        """The place among `headers` of each column that is there. `given` is the `columns` key."""
        places = self._places(headers)
        found: dict[str, int] = {}
        for column in sorted(self.names, key=lambda column: column not in given):
            if column in given and given[column] is None:
                continue
            if isinstance(given.get(column), int):
                options = [given[column]] if given[column] < len(headers) else []
            else:
                options = self._options(column, given, places)
            taken = [place for other, place in found.items() if (column, other) not in _MAY_SHARE]
            if free := [place for place in options if column in given or place not in taken]:
                found[column] = free[0]
        if "anonymous_id" in self.names and "anonymous_id" not in given:
            named = (places.whole.get(plain_header(header)) for header in given_headers(given.get("user_id")))
            if len(listed := [place for place in dict.fromkeys(named) if place is not None]) > 1:
                found["anonymous_id"] = listed[1]
        if "user_id" in self.required and "user_id" not in found:
            # Visitors who are not known are their browsers, or else their sessions.
            if "anonymous_id" in found and (given.get("user_id") is None or "anonymous_id" in given):
                found["user_id"] = found.pop("anonymous_id")
            elif "session_id" in found and given.get("user_id") is None:
                found["user_id"] = found["session_id"]
        return {column: found[column] for column in self.names if column in found}

    def is_guess(self, column: str, header: str, given: Mapping[str, Any]) -> bool:
        """Whether `header` was taken for an optional column only because it is a likely name of it."""
        if (
            column in self.required
            or names(header, given.get(column))
            or header in self.chosen.get(column, ())
        ):
            return False
        if plain_header(header) in map(plain_header, LIKELY.get(column, "").split()):
            return True
        return plain_header(header) not in map(plain_header, (column, *ALIASES.get(column, ())))

    def missing(self, found: Iterable[str]) -> str | None:
        """A required column that is not among `found`, with its other names."""
        for column in self.required:
            if column not in found:
                return column + (f" (or {', '.join(ALIASES[column])})" if ALIASES.get(column) else "")
        return None

    def _places(self, headers: Sequence[str]) -> _Places:
        places = _Places({}, {})
        for place, header in sorted(enumerate(headers), key=lambda pair: pair[1].count(".")):
            if header not in self.rejected:
                places.whole.setdefault(plain_header(header), place)
                for ending in path_endings(header):
                    places.endings.setdefault(ending, place)
        return places

    def _options(self, column: str, given: Mapping[str, Any], places: _Places) -> list[int]:
        """Return the places of the headers that could be a column, the surest first."""
        exact = (*given_headers(given.get(column)), *self.chosen.get(column, ()))
        usual = (column, *ALIASES.get(column, ()))
        if self.guesses:
            usual += (*self.also.get(column, ()), *LIKELY.get(column, "").split())
        elif column in _ONLY_GUESSED:
            return []
        found = [places.whole.get(plain_header(name)) for name in (*exact, *usual)]
        if places.endings:
            found += [places.endings.get(plain_header(name)) for name in usual]
        return [place for place in found if place is not None]


ROW_CELLS = (
    "rating",
    "timestamp",
    "text",
    "event",
    "weight",
    "basket_id",
    "session_id",
    "quantity",
    "time_of_day",
)
REVIEWS = Columns(("user_id", "item_id"), (*ROW_CELLS[:3], "split", *ROW_CELLS[3:], "anonymous_id"))
ARTICLES = Columns(("article_id",), ("title", "abstract"), also={"article_id": ("id",)})
CITING_ARTICLES = replace(ARTICLES, optional=(*ARTICLES.optional, "references"))
JUDGMENTS = Columns(("query_id", "article_id"), ("label", "user_id"))
QUERIES = Columns(("query_id",), ("user_id",))
FEEDBACK = Columns(("user_id", "article_id"), ("label",))


def check_mapping(given: Mapping[str, Any]) -> None:
    for column, header in given.items():
        if column not in ALIASES:
            raise DistRecError(f"unknown column {column!r}; the nearest is {nearest(column, ALIASES)!r}")
        is_list = isinstance(header, list) and all(isinstance(one, str) for one in header)
        if not (is_list or isinstance(header, str | None) or (type(header) is int and header >= 0)):
            raise DistRecError(f"columns.{column}={header}: must be a header, or a place counted from 0")
    if len({isinstance(header, int) for header in given.values() if header is not None}) > 1:
        raise DistRecError("columns= mixes headers with places; places are for files without a header")


def require_mapped(given: Mapping[str, Any], used: Iterable[str]) -> None:
    """Refuse an entry of `columns` that no file had, which would leave an optional column unread."""
    for column in given.keys() - set(used):
        if given[column] is not None:
            raise DistRecError(f"columns.{column}={given[column]}: no file has such a column")


def given_headers(entry: Any) -> list[str]:
    """The headers that an entry of `columns` names. `[a,b]` is a list, unless a header is written so."""
    if isinstance(entry, str) and entry:
        is_list = entry.startswith("[") and entry.endswith("]")
        return [entry, *entry[1:-1].split(",")] if is_list else [entry]
    return entry if isinstance(entry, list) else []


def names(header: str, entry: Any) -> bool:
    """Whether an entry of `columns` stands for `header`."""
    return isinstance(entry, int) or plain_header(header) in map(plain_header, given_headers(entry))
