"""The lists by which an update is judged. They come from the `Engine`, as a user's do."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import vector_column
from dist_rec.evaluation.items import DEPTH, ITEM_METRICS, ranking_metrics
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.query import Query
from dist_rec.recommend.searching import Searching
from dist_rec.search.ranking import Ranking

_NDCG = ITEM_METRICS.index("ndcg")


class VersionLists:
    """One version's lists, under the default rules."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self.server = SavedItems(bundle, Searching("auto", 0.95, DEPTH, device))

    def numbers(self, user_ids: pa.Array) -> pa.Array:
        """An unknown user's number is null."""
        return pc.index_in(user_ids, self.server.bundle.ids("users").cast(user_ids.type))

    def popular(self, excluded: Ragged) -> Ranking:
        engine = Engine.of(self.server, self.server.users.take(np.zeros(1, int)))
        return engine.rank([Query(k=DEPTH, excluded=excluded[row]) for row in range(len(excluded))])

    def for_ids(self, user_ids: pa.Array) -> tuple[Ranking, Ragged]:
        """Return what these users get, and the items that they had."""
        numbers = self.numbers(user_ids)
        is_known = numbers.is_valid().to_numpy(zero_copy_only=False)
        known = np.flatnonzero(is_known)
        unknown = np.flatnonzero(~is_known)
        parts = [(unknown, self.popular(Ragged.empty(len(unknown))))]
        seen = np.zeros(0, int)
        lengths = np.zeros(len(user_ids), int)
        if len(known):
            users = self.server.users.take(numbers.drop_null().to_numpy())
            parts.append((known, self._for_users(users)))
            items = Histories.from_table(users).items
            seen = items.values
            lengths[known] = items.lengths
        return Ranking.merged(parts), Ragged.from_lengths(seen, lengths)

    def for_rows(self, users: pa.Table) -> Ranking:
        """Return what known users would get if these were all their rows."""
        model = self.server.model
        if model.learns_users:
            numbers = self.numbers(one_chunk(users["user_id"])).to_numpy()
            return self._for_users(users.append_column("vector", self.server.users.take(numbers)["vector"]))
        vectors = model.user_vectors(Histories.from_table(users).through(self.server.last_split))
        return self._for_users(
            users if vectors is None else users.append_column("vector", vector_column(vectors))
        )

    def on_hidden(self, users: pa.Table, hidden: Ragged) -> np.ndarray:
        """Return each user's NDCG on their one `hidden` item, whose rows are taken from their history."""
        items = Ragged.from_arrow(users["items"])
        return ndcgs(self.for_rows(with_rows(users, items.values != hidden.values[items.owners])), hidden)

    def _for_users(self, users: pa.Table) -> Ranking:
        engine = Engine.of(self.server, users)
        return engine.rank_users(np.arange(len(users)), DEPTH, engine.users.seen)


def ndcgs(found: Ranking, wanted: Ragged) -> np.ndarray:
    return ranking_metrics(found, wanted)[:, _NDCG]


def with_rows(users: pa.Table, keep: np.ndarray) -> pa.Table:
    """Return the users with some of their rows only. `keep` runs parallel to the rows."""
    rows = Ragged.from_arrow(users["items"]).with_values(np.arange(len(keep))).where(keep)
    offsets = pa.array(rows.offsets, pa.int32())
    lists = {
        name: pa.ListArray.from_arrays(offsets, one_chunk(users[name]).flatten().take(rows.values))
        for name in users.column_names
        if name not in ("user", "user_id")
    }
    return pa.table({"user": users["user"], "user_id": users["user_id"]} | lists)
