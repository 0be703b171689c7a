"""How the served model does on an update's new rows, and whether its successor is clearly worse."""

from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.config import ListOptions
from dist_rec.data.histories import HISTORY_COLUMNS, TRAIN, VALID, Histories
from dist_rec.data.prepare.interactions.joining import ADDED, NEW_ROWS
from dist_rec.data.prepare.interactions.removal import REMOVED_ROWS
from dist_rec.data.prepared import Prepared, vector_column
from dist_rec.data.ragged import Ragged, one_chunk
from dist_rec.data.row_columns import NEVER, with_row_columns
from dist_rec.evaluation.comparison import paired_p
from dist_rec.evaluation.items import DEPTH, ITEM_METRICS, ranking_metrics, with_a_positive
from dist_rec.evaluation.tally import Metrics, Tally
from dist_rec.models.item_scoring import ItemModel
from dist_rec.observer import Observer
from dist_rec.retrieval.ranking import Ranking
from dist_rec.retrieval.rules import ListRules
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.items import ItemServer
from dist_rec.serving.recommending import Recommending
from dist_rec.serving.searching import Searching

_MOST_USERS, _EARLIER_USERS = 4096, 500
_NDCG = ITEM_METRICS.index("ndcg")
# The share of its NDCG that a model may lose. On earlier rows it may lose more, the more of the rows are
# new, since tastes move on.
_TOLERATED_ON_NEW, _TOLERATED_ON_EARLIER, _MOST_TOLERATED = 0.05, 0.1, 0.3
_CHANCE = 0.02  # of so large a loss between two equal models


class Judge:
    def __init__(
        self, served: Bundle, earlier: Prepared, data: Prepared, device: torch.device, observer: Observer
    ) -> None:
        self.earlier = earlier
        self.data = data
        self.device = device
        self.observer = observer
        self.served = self._server(served)

    def _server(self, bundle: Bundle) -> ItemServer:
        return ItemServer(bundle, Searching("auto", 0.95, DEPTH, self.device))

    def served_so_far(self) -> Metrics:
        """The served lists against the new rows' positives, which no model has seen yet."""
        added = self.data.table(ADDED).filter(pc.field("liked"))
        users = one_chunk(
            added["user_id"]
        ).dictionary_encode()  # its rows are in the order of the users' hashes
        items = pc.index_in(added["item_id"], self.data.catalogue().ids).to_numpy()
        wanted = Ragged.from_lengths(items, np.bincount(users.indices.to_numpy()))
        rows = np.arange(min(len(wanted), _MOST_USERS))
        found, seen = self._served_lists(users.dictionary.take(rows))
        wanted = wanted.take(rows).union(Ragged.empty(len(rows)))
        wanted = wanted.where(~seen.contains(wanted.owners, wanted.values))
        tally = Tally(ITEM_METRICS)
        if len(scored := np.flatnonzero(wanted.lengths)):
            tally.add(ranking_metrics(found.take(scored), wanted.take(scored)))
            ndcg = tally.metrics()["ndcg"]
            self.observer.on_message(
                f"on the new rows of {ndcg['n']:,} users, the served version scores "
                f"NDCG {ndcg['mean']:.4f} +/- {ndcg['ci95']:.4f}"
            )
        return tally.metrics()

    @cached_property
    def _recommending(self) -> Recommending:
        return Recommending(self.served, None)

    def _served_lists(self, user_ids: pa.Array) -> tuple[Ranking, Ragged]:
        """What these users get now, and the items that they had."""
        numbers = pc.index_in(user_ids, self.served.bundle.ids("users").cast(user_ids.type))
        is_known, rules = (
            numbers.is_valid().to_numpy(zero_copy_only=False),
            ListRules.of(self.served.catalogue, ListOptions()),
        )
        known, unknown = np.flatnonzero(is_known), np.flatnonzero(~is_known)
        parts = [(unknown, self._recommending.for_strangers(rules, DEPTH, Ragged.empty(len(unknown))))]
        seen, lengths = np.zeros(0, int), np.zeros(len(user_ids), int)
        if len(known):
            users = self.served.users.take(numbers.drop_null().to_numpy())
            parts.append((known, self._recommending.for_users(users, rules, DEPTH, Ragged.empty(len(known)))))
            items = Histories.from_table(users).items
            seen, lengths[known] = items.values, items.lengths
        return Ranking.merged(parts), Ragged.from_lengths(seen, lengths)

    def compare(self, draft: Bundle) -> tuple[dict[str, Any], str | None]:
        """Both models' NDCG, and why the `draft` should not be published, if it should not."""
        if cast(type[ItemModel], draft.model_class).learns_users:
            self.observer.on_message(
                "this model learns a vector for each user, so it cannot be validated here"
            )
            return {}, None
        new, pairs = self._server(draft), {}
        columns = _columns(new.model)
        if self.data.scorable("valid"):
            users = pa.concat_tables(
                with_a_positive(t, "valid") for t in self.data.shards("users").read(columns)
            )
            lists, wanted = (
                self._served_lists(one_chunk(users["user_id"]))[0],
                Histories.from_table(users).liked_in("valid"),
            )
            pairs["new rows"] = ranking_metrics(lists, wanted)[:, _NDCG], _ndcgs(new, users)
        # Damaged new rows would pass a test on others like them.
        users = _with_last_like_hidden(next(self.earlier.shards("users").read(columns))[:_EARLIER_USERS])
        is_left = self.data.table("items", ["all_positives"])[0].to_numpy() > 0  # after a removal
        if len(users := users.filter(is_left[Histories.from_table(users).liked_in("valid").values])):
            pairs["earlier rows"] = _ndcgs(self.served, users), _ndcgs(new, users)
        report = self.data.manifest["report"]
        new_share = (report[NEW_ROWS] + report.get(REMOVED_ROWS, 0)) / self.data.sizes.rows
        on_earlier = min(_MOST_TOLERATED, _TOLERATED_ON_EARLIER + new_share)
        tolerated, results, objection = {"new rows": _TOLERATED_ON_NEW, "earlier rows": on_earlier}, {}, None
        for name, (before, after) in pairs.items():
            found = {
                "users": len(before),
                "served": before.mean(),
                "new": after.mean(),
                "p": paired_p(after, before),
            }
            change = f"NDCG goes from {before.mean():.4f} to {after.mean():.4f}"
            said = f"on {name} of {len(before):,} users, {change}"
            self.observer.on_message(f"{said} (p={found['p']:.2g})")
            if after.mean() < (1 - tolerated[name]) * before.mean() and found["p"] < _CHANCE:
                objection = said
            results[name.replace(" ", "_")] = found
        only_removes = report.get(REMOVED_ROWS) and not report[NEW_ROWS]  # whatever that costs, it is wanted
        return results, None if only_removes else objection


def _columns(model: ItemModel) -> list[str]:
    texts = ["tokens", "sentences"] if model.reads_sentences else ["tokens"]
    return HISTORY_COLUMNS + (texts if model.reads_text else [])


def _ndcgs(server: ItemServer, users: pa.Table) -> np.ndarray:
    """Each user is read with their training rows, and scored on their validation rows."""
    histories, server.last_split = Histories.from_table(users), "train"
    if (vectors := server.model.user_vectors(histories.through("train"))) is not None:
        users = users.append_column("vector", vector_column(vectors))
    found = server.search(None)(users, DEPTH, histories.before("valid"))
    return ranking_metrics(found, histories.liked_in("valid"))[:, _NDCG]


def _with_last_like_hidden(users: pa.Table) -> pa.Table:
    """Those who have other items too. That like is their validation row, and all others train."""
    histories = Histories.from_table(users := with_row_columns(users))
    rows, stands = histories.items.with_values(np.arange(len(histories.liked))), histories.replaced == NEVER
    splits = np.full(len(stands), TRAIN, np.int8)
    splits[rows.where(histories.liked & stands).last(1).values] = VALID
    for name, values in ("splits", splits), ("replaced", np.where(stands, NEVER, TRAIN).astype(np.int8)):
        users = users.set_column(
            users.column_names.index(name), name, rows.with_values(values).to_arrow(pa.int8())
        )
    return with_a_positive(users.filter(rows.where(stands).lengths > 1), "valid")
