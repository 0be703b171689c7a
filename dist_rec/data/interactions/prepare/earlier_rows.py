"""What an update reads of the earlier data, as tables of a workspace. It reads only what it needs."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.histories import TRAIN
from dist_rec.data.interactions.prepare.reading import USER_HASH, draw
from dist_rec.data.interactions.prepare.shards import LISTS
from dist_rec.data.interactions.prepare.user_index import indexed_lookalikes
from dist_rec.data.interactions.prepare.weights import stored_verdict
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.interactions.segments import segments_of
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.shards import read_pieces

_TEXTS = "tokens", "texts", "sentences"
_MADE_AGAIN = "baskets", "sessions"
ROW_LISTS = ["user", "user_id", *(name for name in LISTS if name not in (*_TEXTS, *_MADE_AGAIN))]
_SAMPLED = ["user_id", "items", "liked", "times", "ratings", "events", "own_weights", "basket_keys"]
_SAMPLE_ROWS = 300_000
_BLOCK_ROWS = 100_000


def stored_rows(data: Prepared) -> int:
    """Return the rows of all splits, or without a report at least those that train."""
    return data.manifest["report"].get("rows kept") or max(
        1, data.sizes.rows, segments_of(data.manifest)[0]["rows"]
    )


def user_blocks(data: Prepared, users: np.ndarray) -> Iterator[np.ndarray]:
    """Cut the users into blocks whose rows and texts fit in memory. There is at least one."""
    size = max(1, _BLOCK_ROWS * data.sizes.all_users // stored_rows(data))
    return (users[start : start + size] for start in range(0, max(1, len(users)), size))


def unpacked(work: Workspace, users: pa.Table) -> pa.Table:
    """Turn a block of `users` into rows, each with its `user_hash` and its `position` in its history."""
    with work.seeing({"ids": users.select(["user_id"])}):
        users = users.append_column("user_hash", work.table(f"SELECT {USER_HASH} FROM ids")[0])
    items = Ragged.from_arrow(users["items"])
    rows = {
        LISTS.get(name, name): one_chunk(column).flatten() if name in LISTS else column.take(items.owners)
        for name, column in zip(users.column_names, users.columns, strict=True)
    }
    return pa.table(rows | {"position": np.arange(len(items.values)) - items.offsets[items.owners]})


def append_stored(
    work: Workspace,
    table: str,
    data: Prepared,
    rows: pa.Table,
    item_ids: pa.Array,
    chunk: int,
    all_train: bool,
) -> None:
    """Add `unpacked` rows to a table that has the columns of `kept`, and their weights as `standing`."""
    rows = rows.append_column("item_id", item_ids.take(one_chunk(rows["item"])))
    rows = rows.append_column("origin", [np.arange(len(rows)) + (chunk << 32)])
    replaced = f"if(stored.replaced = {NEVER}, {NEVER}, {TRAIN})" if all_train else "stored.replaced"
    sql = f"""SELECT stored.* EXCLUDE (split, replaced, own_time), {draw(data.options["split_seed"])} AS draw,
               if(basket_key IS NULL, time, stored.own_time) AS own_time,
               {f"{TRAIN}::TINYINT" if all_train else "split"} AS split,
               {stored_verdict(data.manifest["events"])} AS verdict,
               {replaced}::TINYINT AS replaced, 0 AS precedence,
               (stored.replaced <= stored.split)::UBIGINT AS tie, 0::UINTEGER AS file,
               if(stored.replaced = {NEVER}, weight, NULL) AS standing
        FROM stored"""
    with work.seeing({"stored": rows}):
        work.run(f"CREATE TABLE IF NOT EXISTS {table} AS {sql} LIMIT 0")
        work.run(f"INSERT INTO {table} {sql}")


class Earlier:
    """Fills `numbered_users` and `numbered_items` with the ids that it is asked about, `old` and `sample`."""

    def __init__(self, work: Workspace, data: Prepared) -> None:
        self.work = work
        self.data = data
        work.run("CREATE OR REPLACE TABLE numbered_users (user_id VARCHAR, number INT)")
        work.run("CREATE OR REPLACE TABLE numbered_items (item_id VARCHAR, number INT)")

    @cached_property
    def item_ids(self) -> pa.Array:
        """Those that only the catalogue lists come last."""
        name = "catalogue" if "catalogue" in self.data.manifest else "items"
        return one_chunk(self.data.table(name, ["item_id"])[0]).cast(pa.string())

    @cached_property
    def _user_ids(self) -> pa.Array:
        return self.data.user_ids().cast(pa.string())

    @cached_property
    def _unindexed(self) -> pa.Table:
        numbers = np.arange(self.data.manifest["user_index"]["users"], self.data.sizes.all_users)
        return self.data.users_numbered(numbers, ["user_id", "user"])

    def all_ids(self, of: str) -> pa.Array:
        """Return every `user` or `item`, by their numbers. Of large data, that is slow."""
        return self._user_ids if of == "user" else self.item_ids

    def lookalikes(self, of: str, names: pa.Array) -> pa.Table:
        """Return ids and their numbers, in order, among which are all that the names could be forms of."""
        if of == "item" or "user_index" not in self.data.manifest:
            return pa.table(
                {"id": self.all_ids(of), "number": np.arange(len(self.all_ids(of)), dtype=np.int32)}
            )
        found = pa.concat_tables([indexed_lookalikes(self.work, self.data, names), self._unindexed])
        firsts = np.unique(found["user"].to_numpy(), return_index=True)[1]
        return found.take(firsts).rename_columns(["id", "number"]).combine_chunks()

    def strangers(self, of: str, ids: str) -> pa.Array:
        """Return the ids of a query that are not numbered."""
        sql = f"""SELECT DISTINCT id FROM ({ids}) given(id)
            ANTI JOIN numbered_{of}s ON id = {of}_id WHERE id NOT NULL"""
        return one_chunk(self.work.table(sql)[0]).cast(pa.string())

    def number(self, of: str, ids: str) -> None:
        """Number those of a query's ids that are known."""
        if len(names := self.strangers(of, ids)):
            known = self.lookalikes(of, names)
            self.work.append(f"numbered_{of}s", known.filter(pc.is_in(known["id"], names)))

    def number_all(self, of: str) -> None:
        self.work.run(f"DELETE FROM numbered_{of}s")
        ids = self.all_ids(of)
        self.work.append(
            f"numbered_{of}s", pa.table({"id": ids, "number": np.arange(len(ids), dtype=np.int32)})
        )

    def load_old(self, first_chunk: int, all_train: bool) -> None:
        """Make `old` of the rows of the known users in `kept`, with the times that they came with."""
        sql = "SELECT number FROM numbered_users SEMI JOIN kept USING (user_id) ORDER BY number"
        for chunk, block in enumerate(
            user_blocks(self.data, self.work.table(sql)[0].to_numpy()), first_chunk
        ):
            rows = unpacked(self.work, self.data.users_numbered(block, [*ROW_LISTS, "texts"]))
            with self.work.seeing({"texts": rows.select(["text"])}):
                rows = rows.append_column("text_hash", self.work.table("SELECT hash(text) FROM texts")[0])
            append_stored(
                self.work, "old", self.data, rows.drop_columns("text"), self.item_ids, chunk, all_train
            )
        self.work.run("UPDATE old SET time = own_time WHERE basket_key NOT NULL")

    def load_sample(self) -> float:
        """Make `sample` of the rows of users from all over the table. Return for how many each stands."""
        return self._sample_scale

    @cached_property
    def _sample_scale(self) -> float:
        table = self.data.shards("users")
        pieces = table.pieces(0, table.rows)
        count = min(len(pieces), -(-len(pieces) * _SAMPLE_ROWS // stored_rows(self.data)))
        chosen = [pieces[(2 * place + 1) * len(pieces) // (2 * count)] for place in range(count)]
        users = pa.concat_tables(read_pieces(chosen, _SAMPLED))
        with self.work.seeing({"sampled": unpacked(self.work, users)}):
            self.work.run(
                f"""CREATE TABLE sample AS
                SELECT * EXCLUDE (user_id, position), hash(user_hash, item) AS draw,
                       {stored_verdict(self.data.manifest["events"])} AS verdict
                FROM sampled"""
            )
        return table.rows / len(users)
