"""Another system's ranked lists, from a user's file to item or article numbers."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.read.cells import filled
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.headers import Headers
from dist_rec.data.read.tables import Loaded, Reader
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.storage import Location

_ORDER_COLUMNS = ("rank", "score")
_OF_USERS = Columns(("user_id", "item_id"), _ORDER_COLUMNS)
_OF_QUERIES = Columns(("query_id", "article_id"), (*_ORDER_COLUMNS, "user_id"))
_ORDER = "rank NULLS LAST, score DESC NULLS LAST, line"


class GivenLists:
    """The lists of a file, kept in the workspace and handed out for a block of users or queries at a time.

    An id that the model lacks keeps its place, under the number `unknown`, which no item has.
    """

    def __init__(self, reader: Reader, files: Sequence[Location], columns: Columns, ids: pa.Array) -> None:
        """The workspace has a table `list_owners(id, number)` of the known users or queries."""
        self.work = reader.work
        self.unknown = len(ids)
        owner, entry = columns.required
        self.work.append("list_entries", _numbered(ids))
        reader.known |= {owner: "SELECT id FROM list_owners", entry: "SELECT id FROM list_entries"}
        raw, _ = reader.load("lists_raw", files, columns, _check_order)
        reader.notes.append(f"each list is in the order of its {_ordered_by(raw)}")
        self.counts = _keep_entries(raw, owner, entry, self.unknown)
        for column, table, found in (
            (owner, "list_owners", "SELECT count(*) FROM given_lists"),
            (entry, "list_entries", f"SELECT count(*) FROM given_lists WHERE entry < {self.unknown}"),
        ):
            if not self.work.value(found):
                hint = _example(self.work, column, table)
                raise DistRecError(f"{files[0]}: none of its {raw.rows:,} rows has a known {column}{hint}")
        self.by_user = bool(self.work.value("SELECT count(reader) FROM given_lists"))

    @classmethod
    def of_users(
        cls, reader: Reader, files: Sequence[Location], users: Iterable[pa.Table], item_ids: pa.Array
    ) -> "GivenLists":
        """`users` are blocks of `user_id` and `user`."""
        for block in users:
            reader.work.append("list_owners", pa.table({"id": block["user_id"], "number": block["user"]}))
        return cls(reader, files, _OF_USERS, item_ids)

    @classmethod
    def of_queries(cls, reader: Reader, files: Sequence[Location], article_ids: pa.Array) -> "GivenLists":
        reader.work.append("list_owners", _numbered(article_ids))
        return cls(reader, files, _OF_QUERIES, article_ids)

    def ignore_users(self) -> None:
        """For judgments that name no users. Each query must then have one list."""
        lists = "SELECT DISTINCT owner, reader FROM given_lists"
        if self.work.value(f"SELECT count(*) > count(DISTINCT owner) FROM ({lists})"):
            raise DistRecError(
                "lists= has several users' lists for one query; give judgments=FILE with a user_id column"
            )
        self.by_user = False

    def take(self, owners: np.ndarray, user_ids: pa.ChunkedArray | None = None) -> Ragged:
        """The numbered users' or queries' lists, best first. One that the file lacks is empty.

        A query's list is that of its user among `user_ids`, if the file names users.
        """
        asked = pa.table({"owner": owners, "number": np.arange(len(owners))})
        same = "asked.owner = given_lists.owner"
        if self.by_user and user_ids is not None:
            asked = asked.append_column("user_id", user_ids)
            same += " AND user_id IS NOT DISTINCT FROM reader"
        self.work.db.register("asked", asked)
        found = self.work.table(
            f"""SELECT number, entry FROM asked JOIN given_lists ON {same}
            WHERE given_lists.owner BETWEEN ? AND ? ORDER BY number, given_lists.rowid""",
            int(owners.min()),
            int(owners.max()),
        )
        lengths = np.bincount(found["number"].to_numpy(), minlength=len(owners))
        return Ragged.from_lengths(found["entry"].to_numpy().astype(np.int64), lengths)


def _numbered(ids: pa.Array) -> pa.Table:
    return pa.table({"id": ids, "number": np.arange(len(ids), dtype=np.int32)})


def _number(column: str) -> str:
    """SQL for a rank or score. It may be infinite: libraries give that to the items that they filtered."""
    return f"""nullif(try_cast(replace("{column}", ',', '.') AS DOUBLE), 'nan')"""


def _check_order(raw: Loaded, headers: Headers) -> None:
    for column in _ORDER_COLUMNS:
        raw.refuse(column, f"{_number(column)} IS NULL AND {filled(column)}", "is not a number")


def _ordered_by(raw: Loaded) -> str:
    if raw.work.value(f"SELECT count({_number('rank')}) FROM {raw.name}"):
        return "ranks, lowest first"
    if raw.work.value(f"SELECT count({_number('score')}) FROM {raw.name}"):
        return "scores, highest first"
    return "rows in the file"


def _keep_entries(raw: Loaded, owner: str, entry: str, unknown: int) -> dict[str, int]:
    """Create `given_lists(owner, reader, entry)` in the lists' order; return what became of how many rows.

    `reader` is the user for whom a query's list was made.
    """
    work = raw.work
    named = work.value(f"SELECT count(*) FROM {raw.name} WHERE {owner} NOT NULL AND {entry} NOT NULL")
    of_known = work.value(
        f"""CREATE TABLE list_rows AS
        SELECT number AS owner, {"NULL::VARCHAR" if owner == "user_id" else "user_id"} AS reader,
               {entry} AS id, {_number("rank")} AS rank, {_number("score")} AS score, raw.rowid AS line
        FROM {raw.name} raw JOIN list_owners ON list_owners.id = {owner} WHERE {entry} NOT NULL"""
    )
    kept = work.value(
        f"""CREATE TABLE given_lists AS
        SELECT owner, reader, coalesce(number, {unknown}) AS entry
        FROM list_rows LEFT JOIN list_entries USING (id)
        QUALIFY row_number() OVER (PARTITION BY owner, reader, id ORDER BY {_ORDER}) = 1
        ORDER BY owner, reader, {_ORDER}"""
    )
    work.run("DROP TABLE list_rows")
    return {
        "rows read": raw.rows,
        "rows dropped: blank id": raw.rows - named,
        f"rows dropped: unknown {owner}": named - of_known,
        "rows dropped: repeats in a list": of_known - kept,
        f"rows count as misses: unknown {entry}": work.value(
            f"SELECT count(*) FROM given_lists WHERE entry = {unknown}"
        ),
    }


def _example(work: Workspace, column: str, known_table: str) -> str:
    given = work.value(f"SELECT min({column}) FROM lists_raw")
    known = work.value(f"SELECT min(id) FROM {known_table}")
    return f"; it has ids such as {given[:60]!r}, and the model such as {known[:60]!r}" if given else ""
