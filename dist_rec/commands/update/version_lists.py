"""The scores by which an update is judged. They are those of the lists that users get."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import vector_column
from dist_rec.evaluation.items import DEPTH
from dist_rec.evaluation.loop import score_queries
from dist_rec.evaluation.tally import Values
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.query import Query
from dist_rec.recommend.searching import Searching


class VersionLists:
    """One version's lists, under the default rules."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self.items = SavedItems(bundle, Searching("auto", 0.95, DEPTH, device))

    def numbers(self, user_ids: pa.Array) -> pa.Array:
        """An unknown user's number is null."""
        return pc.index_in(user_ids, self.items.bundle.ids("users").cast(user_ids.type))

    def seen(self, user_ids: pa.Array) -> Ragged:
        """Return the items that these users had. An unknown user had none."""
        if not len(user_ids):
            return Ragged.empty(0)
        engine, queries = self._queries(user_ids)
        return Ragged.from_lists(
            [[] if one.user is None else engine.users.seen[one.user].tolist() for one in queries]
        )

    def score_ids(self, user_ids: pa.Array, wanted: Ragged) -> Values:
        """Score what these users get."""
        return score_queries(*self._queries(user_ids), wanted)

    def score_popular(self, excluded: Ragged, wanted: Ragged) -> Values:
        engine = Engine.of(self.items, self.items.users.take(np.zeros(1, int)))
        return score_queries(engine, [Query(excluded=excluded[row]) for row in range(len(excluded))], wanted)

    def score_rows(self, users: pa.Table, wanted: Ragged) -> Values:
        """Score what known users would get if these were all their rows."""
        model = self.items.model
        if model.learns_users:
            numbers = self.numbers(one_chunk(users["user_id"])).to_numpy()
            users = users.append_column("vector", self.items.users.take(numbers)["vector"])
        else:
            vectors = model.user_vectors(Histories.from_table(users).through(self.items.last_split))
            if vectors is not None:
                users = users.append_column("vector", vector_column(vectors))
        return score_queries(Engine.of(self.items, users), [Query(row) for row in range(len(users))], wanted)

    def on_hidden(self, users: pa.Table, hidden: Ragged) -> np.ndarray:
        """Return each user's NDCG on their one `hidden` item, whose rows are taken from their history."""
        items = Ragged.from_arrow(users["items"])
        return self.score_rows(with_rows(users, items.values != hidden.values[items.owners]), hidden)["ndcg"]

    def _queries(self, user_ids: pa.Array) -> tuple[Engine, list[Query]]:
        """The engine holds a user for each id. The first stored user takes an unknown one's place, unread."""
        numbers = self.numbers(user_ids)
        engine = Engine.of(self.items, self.items.users.take(numbers.fill_null(0).to_numpy()))
        is_known = numbers.is_valid().to_pylist()
        return engine, [Query(row if known else None) for row, known in enumerate(is_known)]


def with_rows(users: pa.Table, keep: np.ndarray) -> pa.Table:
    """Return the users with some of their rows only. `keep` runs parallel to the rows."""
    rows = Ragged.from_arrow(users["items"]).places.where(keep)
    offsets = pa.array(rows.offsets, pa.int32())
    lists = {
        name: pa.ListArray.from_arrays(offsets, one_chunk(users[name]).flatten().take(rows.values))
        for name in users.column_names
        if name not in ("user", "user_id")
    }
    return pa.table({"user": users["user"], "user_id": users["user_id"]} | lists)
