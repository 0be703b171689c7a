"""A table in users' files, as its headers and the SQL that reads it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dist_rec.storage.storage import Location

Files = dict[str, Location]  # the paths that DuckDB reads, and the users' files that they stand for
Keys = tuple[str, ...]


class Field(NamedTuple):
    """Where a header's cells lie."""

    place: int  # of the files' own column
    keys: Keys = ()  # the path from there into its records
    lists: tuple[int, ...] = ()  # after so many of the keys, some row has a list

    def start(self, depth: int) -> tuple[int, Keys]:
        """Return a name for what the first `depth` keys lead to."""
        return self.place, self.keys[:depth]


class Scan(NamedTuple):
    files: Files
    headers: list[str]
    types: list[str]  # as the files declare them: JSON for every key of JSON, and none for delimited text
    # SQL for a table with `file_index`, and a column `c{place}` for at least each of the given places.
    source: Callable[[Sequence[int]], str]
    delimiter: str = ""
    # If records were opened, `fields` says where each header lies in the files' own columns, `outer`.
    fields: Sequence[Field] = ()
    outer: "Scan | None" = None

    def kind(self, place: int) -> str:
        return self.types[place] if self.types else ""
