"""The top items for each history in a file, such as sessions that the model was not fitted on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow as pa

from dist_rec.commands.export.item_lists import ItemLists
from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged, offsets_of
from dist_rec.data.interactions.baskets import NO_KEY
from dist_rec.data.read.columns import REVIEWS, names
from dist_rec.data.read.files import find_inputs
from dist_rec.data.read.headers import Headers, Misfit
from dist_rec.models.item_scoring import ItemModel
from dist_rec.recommend.query import Query
from dist_rec.recommend.row_meanings import HistoryRows, RowMeanings
from dist_rec.storage.scratch import read_scratch, write_scratch
from dist_rec.storage.storage import Location

if TYPE_CHECKING:
    from dist_rec.data.interactions.prepare.cell_formats import CellReader
    from dist_rec.data.read.tables import Loaded, Reader

_BLOCK_ROWS = 2**20
# Each column that `RowMeanings` takes, with its name among the typed rows.
_CELLS = {
    "times": "time",
    "ratings": "rating",
    "weights": "weight",
    "events": "event",
    "texts": "text",
    "quantities": "quantity",
    "basket_keys": "basket_key",
    "session_keys": "session_key",
}


class HistoryLists(ItemLists):
    """A list comes from the rows of one `user_id` alone, even if the model knows a user of that name."""

    inputs = ("histories", *ItemLists.inputs)

    def check(self) -> None:
        if self.config.users:
            raise DistRecError("users= does not go with histories=, whose every user_id gets a list")
        if cast(type[ItemModel], self.bundle.model_class).learns_users:
            raise DistRecError(
                f"{self.bundle.name} learns a vector for each user, so it cannot take histories="
            )

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        work = reader.work
        report = self.read_filters(reader, "item_id", self.bundle.catalogue)
        assert self.config.histories
        files = find_inputs(self.config.histories, self.config.out)
        loaded, _ = reader.load("histories_raw", files, REVIEWS, self._keep_typed)
        work.run("UPDATE histories_raw SET user_id = anonymous_id WHERE user_id IS NULL")
        if work.value("SELECT count(DISTINCT split) FROM histories_raw") > 1:
            raise DistRecError(
                f"histories={self.config.histories} has rows of several splits, and a list must not read the "
                "rows that it is scored on; give only the histories, or read all with columns.split=null"
            )
        unknown = self.name_unknown(reader, "histories", "item_id", "SELECT item_id FROM histories_raw")
        work.run(
            """CREATE TABLE wanted AS SELECT user_id, row_number() OVER (ORDER BY min(rowid)) - 1 AS list
            FROM histories_raw WHERE user_id NOT NULL GROUP BY user_id"""
        )
        work.run(
            """CREATE TABLE history_rows AS SELECT list, number, typed.*, text
            FROM histories_raw raw JOIN typed ON place = raw.rowid
            JOIN wanted USING (user_id) JOIN catalogue ON id = item_id ORDER BY list, place"""
        )
        if not work.value("SELECT count(*) FROM history_rows"):
            raise DistRecError(
                f"histories={self.config.histories}: none of its {loaded.rows:,} rows has a user_id and an "
                "item that the model knows"
            )
        report |= self.read_exclusions(reader, "item_id", "wanted")
        work.run(
            """CREATE TABLE requests AS SELECT user_id, list, coalesce(excluded, []) AS excluded
            FROM wanted LEFT JOIN exclusions USING (user_id) ORDER BY list"""
        )
        lists = self.keep_requests(reader)
        for part, start in enumerate(range(0, lists, self.part_lists)):
            sql = "FROM history_rows WHERE list >= ? AND list < ? ORDER BY list, place"
            write_scratch(self._rows_file(part), work.table(sql, start, start + self.part_lists))
        return lists, report | {"items in histories= are unknown": unknown}

    def blocks(self, part: int) -> Iterator[pa.Table]:
        histories = self._histories(part)
        for requests in self.in_blocks(self.requests(part)):
            excluded = Ragged.from_arrow(requests["excluded"])
            queries = [
                Query(history=next(histories), k=self.config.k, rules=self.rules, excluded=excluded[row])
                for row in range(len(requests))
            ]
            yield self.table_of([requests["user_id"]], self.saved.ids, self.engine.rank(queries), self.rules)

    def _keep_typed(self, loaded: "Loaded", headers: Headers) -> None:
        """Create `typed`: the rows' cells as `prepare` read those of the model's data, with their `place`."""
        from dist_rec.data.interactions.prepare.cell_formats import CellReader, settle
        from dist_rec.data.read.time_formats import UnreadTime

        for column in "rating", "timestamp", "text":
            # As in Python, the `score` of an earlier result must not pass for a rating.
            for header in headers.used[column] if headers.is_guess(column) else ():
                if not names(header, self.bundle.headers.get(column)):
                    raise Misfit(header, column, "the model's data had no such header")
        options = replace(DataOptions(**self.bundle.options), split_by="random")  # which reads no `split`
        options = replace(options, decimal=self.config.decimal)
        reader = CellReader(options, is_update=True, settled=None)
        self._type_rows(loaded, headers, reader)
        try:
            settled = settle(reader.blocks, options, is_update=True)
        except UnreadTime as error:
            raise error.without_keys() from error
        if settled.decimal:
            raise DistRecError(f"the histories have separators of thousands; set decimal={settled.decimal}")
        if settled.changes(reader.blocks):
            self._type_rows(loaded, headers, CellReader(options, is_update=True, settled=settled))

    def _type_rows(self, loaded: "Loaded", headers: Headers, reader: "CellReader") -> None:
        from dist_rec.data.interactions.prepare.basket_ids import with_keys
        from dist_rec.data.interactions.prepare.reading import typed_rows

        work = loaded.work
        misfits = self.bundle.data["misfits"]
        cells = ", ".join(
            f"NULL::VARCHAR AS {name}" if name in misfits else name for name in REVIEWS.optional
        )
        work.run("DROP TABLE IF EXISTS typed")
        for start in range(0, max(1, loaded.rows), _BLOCK_ROWS):
            work.run(
                f"""CREATE OR REPLACE VIEW some_rows AS SELECT rowid, user_id, item_id, {cells}
                FROM {loaded.name} WHERE rowid >= {start} AND rowid < {start + _BLOCK_ROWS} ORDER BY rowid"""
            )
            block = replace(loaded, name="some_rows")
            seconds = reader.seconds(block, work.table("FROM some_rows"), headers, delimiter="")
            typed = typed_rows(block, headers, None, reader.options).append_column("time", seconds)
            typed = typed.select(["rating", "time", "event", "weight", "quantity"])
            keys = with_keys(work, work.table("SELECT basket_id, session_id FROM some_rows"))
            for name in keys.column_names:
                typed = typed.append_column(name, keys[name].fill_null(NO_KEY))
            work.append("typed", typed.append_column("place", pa.array(start + np.arange(len(typed)))))

    def _rows_file(self, part: int) -> Location:
        return self.folder / "histories" / f"{part}.arrow"

    def _histories(self, part: int) -> Iterator[HistoryRows]:
        """Yield the rows of each of a part's lists. One with no known item has none."""
        rows = read_scratch(self._rows_file(part))
        meanings = RowMeanings(self.bundle.data)
        lists = rows["list"].to_numpy() - part * self.part_lists
        offsets = offsets_of(np.bincount(lists, minlength=self.part_lists))
        for start, stop in pairwise(offsets.tolist()):
            cells = rows[start:stop].to_pydict()
            yield meanings.rows(cells["number"], {name: cells[column] for name, column in _CELLS.items()})
