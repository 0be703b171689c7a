"""The columns of users' tables, and which header stands for which."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dist_rec.errors import DistRecError, nearest

# Each column's other headers, in order of preference.
_ALIASES: dict[str, tuple[str, ...]] = {
    "user_id": ("reviewerID",),
    # Amazon's 2023 files have both; their `asin` is one colour or size of `parent_asin`.
    "item_id": ("parent_asin", "asin", "business_id"),
    "rating": ("overall", "stars"),
    "timestamp": ("unixReviewTime", "date"),
    "text": ("reviewText", "review_text", "review", "description"),
    "event": ("event_type", "event_name", "behavior_type", "interaction_type"),
    **dict.fromkeys(["weight", "split", "article_id", "query_id", "label", "title", "abstract"], ()),
}
OTHER = "other "


@dataclass(frozen=True)
class Columns:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    keeps_others: bool = False  # a block then has each further column too, named `{OTHER}{number}:{header}`

    @property
    def names(self) -> tuple[str, ...]:
        return self.required + self.optional

    def match(self, headers: Sequence[str], given: Mapping[str, Any]) -> dict[str, int]:
        """The place among `headers` of each column that is there. `given` is the `columns` key."""
        plain, found = [_plain(header) for header in headers], {}
        for column in self.names:
            if isinstance(name := given.get(column), int):
                places = [name] if name < len(headers) else []
            else:
                names = [_plain(other) for other in (name, column, *_ALIASES[column]) if other]
                places = [plain.index(other) for other in names if other in plain]
            if places:
                found[column] = places[0]
        taken = {place for column, place in found.items() if column in given}
        return {column: place for column, place in found.items() if column in given or place not in taken}

    def missing(self, found: Iterable[str]) -> str | None:
        """A required column that is not among `found`, with its other names."""
        for column in self.required:
            if column not in found:
                return column + (f" (or {', '.join(_ALIASES[column])})" if _ALIASES[column] else "")
        return None


REVIEWS = Columns(("user_id", "item_id"), ("rating", "timestamp", "text", "split", "event", "weight"))
ARTICLES = Columns(("article_id",), ("title", "abstract"))
JUDGMENTS = Columns(("query_id", "article_id"), ("label", "user_id"))
QUERIES = Columns(("query_id",), ("user_id",))
FEEDBACK = Columns(("user_id", "article_id"), ("label",))
NEW_ITEMS = Columns(("item_id", "text"))


def check_mapping(given: Mapping[str, Any]) -> None:
    for column, header in given.items():
        if column not in _ALIASES:
            raise DistRecError(f"unknown column {column!r}; the nearest is {nearest(column, _ALIASES)!r}")
        if not (isinstance(header, str) or (type(header) is int and header >= 0)):
            raise DistRecError(f"columns.{column}={header}: must be a header, or a place counted from 0")
    if len({type(header) for header in given.values()}) > 1:
        raise DistRecError("columns= mixes headers with places; places are for files without a header")


def require_mapped(given: Mapping[str, Any], used: Iterable[str]) -> None:
    """Refuse an entry of `columns` that no file had, which would leave an optional column unread."""
    for column in given.keys() - set(used):
        raise DistRecError(f"columns.{column}={given[column]}: no file has such a column")


def names(header: str, column: Any) -> bool:
    return isinstance(column, int) or _plain(header) == _plain(column)


def _plain(header: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` all name `user_id`."""
    return re.sub(r":(token|float)(_seq)?$|[\s_-]", "", header).casefold()
