"""How the served model does on an update's new rows, and whether its successor is clearly worse."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.commands.update.track_record import TrackRecord
from dist_rec.commands.update.version_lists import VersionLists, with_rows
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, VALID, Histories
from dist_rec.data.interactions.prepare.joining import ADDED, NEW_ROWS
from dist_rec.data.interactions.prepare.removal import REMOVED_ROWS
from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.comparison import paired_p
from dist_rec.evaluation.items import with_a_positive
from dist_rec.evaluation.tally import Metrics, Tally
from dist_rec.models.bundle import Bundle

_MOST_USERS = 4096
_EARLIER_USERS = 500
# The share of its NDCG that a model may lose. On earlier rows it may lose more, the more of the rows are
# new, since tastes move on. A history that has grown leads further away from them still.
_TOLERATED_ON_NEW = 0.05
_TOLERATED_ON_EARLIER = 0.1
_MOST_TOLERATED = 0.3
_CHANCE = 0.02  # of so large a loss between two equal models
_Tests = dict[str, tuple[np.ndarray, np.ndarray]]  # each user's NDCG under the served and the new version


class Judge:
    def __init__(
        self, served: Bundle, earlier: Prepared, data: Prepared, device: torch.device, observer: Observer
    ) -> None:
        self.earlier = earlier
        self.data = data
        self.device = device
        self.observer = observer
        self.served = VersionLists(served, device)
        self._record = TrackRecord.of(served)

    def served_so_far(self) -> Metrics:
        """The served lists against the new rows' positives, which no model has seen yet."""
        user_ids, wanted, _ = self._asked(self.data.table(ADDED))
        tally = Tally()
        if len(wanted):
            tally.add(self.served.score_ids(user_ids, wanted))
            ndcg = tally.metrics()["ndcg"]
            self.observer.on_message(
                f"on the new rows of {ndcg['n']:,} users, the served version scores "
                f"NDCG {ndcg['mean']:.4f} +/- {ndcg['ci95']:.4f}"
            )
        return tally.metrics()

    def _asked(self, rows: pa.Table) -> tuple[pa.Array, Ragged, Ragged]:
        """Return the ids of the users who have new likes in `rows`, those likes, and their seen items."""
        likes = rows.filter(pc.field("liked"))
        users = one_chunk(likes["user_id"]).dictionary_encode()  # the rows are sorted by their users' hashes
        items = pc.index_in(likes["item_id"], self.data.catalogue().ids).to_numpy()
        wanted = Ragged.from_lengths(items, np.bincount(users.indices.to_numpy()))
        chosen = np.arange(min(len(wanted), _MOST_USERS))
        seen = self.served.seen(users.dictionary.take(chosen))
        wanted = wanted.take(chosen).union(Ragged.empty(len(chosen)))
        wanted = wanted.where(~seen.contains(wanted.owners, wanted.values))
        scored = np.flatnonzero(wanted.lengths)
        return users.dictionary.take(scored), wanted.take(scored), seen.take(scored)

    def _foreseeable_ndcgs(self) -> tuple[np.ndarray, np.ndarray]:
        """Score the served lists and the popular items on the rows that the served version could foresee.

        Those are the later rows of known users and items, so that launches and backfills do not count.
        """
        items = self.served.items
        rows = self.data.table(ADDED)
        rows = rows.filter(self.served.numbers(one_chunk(rows["user_id"])).is_valid())
        known = items.ids.filter(items.fitted_rows > 0)
        rows = rows.filter(pc.is_in(rows["item_id"], known.cast(rows["item_id"].type)))
        times = Histories.from_table(next(self.earlier.shards("users").read(HISTORY_COLUMNS))).times
        if not np.isnan(times).all():  # the very last times may be wrong ones
            rows = rows.filter(pc.field("time") >= np.nanquantile(times, 0.99))
        user_ids, wanted, seen = self._asked(rows)
        if not len(wanted):
            return np.zeros(0), np.zeros(0)
        own = self.served.score_ids(user_ids, wanted)
        return own["ndcg"], self.served.score_popular(seen, wanted)["ndcg"]

    def compare(self, draft: Bundle) -> tuple[dict[str, Any], str | None]:
        """Return what to record, and why the `draft` should not be published, if it should not."""
        own, popular = self._foreseeable_ndcgs()
        objection = self._record.objection(own, popular)
        results: dict[str, Any] = self._record.followed_by(own, popular)
        new = VersionLists(draft, self.device)
        report = self.data.manifest["report"]
        new_share = (report[NEW_ROWS] + report.get(REMOVED_ROWS, 0)) / self.data.sizes.rows
        on_earlier = min(_MOST_TOLERATED, _TOLERATED_ON_EARLIER + new_share)
        tolerated = {
            "new rows": _TOLERATED_ON_NEW,
            "earlier rows": on_earlier,
            "whole histories": 2 * on_earlier,
        }
        for name, (before, after) in (self._on_new_rows(new) | self._on_earlier_rows(new)).items():
            p = paired_p(after, before)
            change = f"NDCG goes from {before.mean():.4f} to {after.mean():.4f}"
            said = f"on {name} of {len(before):,} users, {change}"
            self.observer.on_message(f"{said} (p={p:.2g})")
            if after.mean() < (1 - tolerated[name]) * before.mean() and p < _CHANCE:
                objection = said
            found = {"users": len(before), "served": before.mean(), "new": after.mean(), "p": p}
            results[name.replace(" ", "_")] = found
        only_removes = report.get(REMOVED_ROWS) and not report[NEW_ROWS]  # whatever that costs, it is wanted
        return results, None if only_removes else objection

    def _on_new_rows(self, new: VersionLists) -> _Tests:
        """Both versions' NDCG on the new rows that were held out of training."""
        if not self.data.scorable("valid"):
            return {}
        blocks = self.data.shards("users").read(new.items.model.user_columns)
        users = pa.concat_tables(with_a_positive(block, "valid") for block in blocks)
        histories = Histories.from_table(users)
        wanted = histories.liked_in("valid")
        before = self.served.score_ids(one_chunk(users["user_id"]), wanted)
        after = new.score_rows(with_rows(users, histories.splits != VALID), wanted)
        return {"new rows": (before["ndcg"], after["ndcg"])}

    def _on_earlier_rows(self, new: VersionLists) -> _Tests:
        """Both versions' NDCG on an earlier like that is hidden, since damaged rows predict their own kind.

        From the earlier rows alone, the last like shows harm to the weights. From all the rows that each
        version serves with, a random like also shows harm to the histories. The last one would favour the
        version that has no later row.
        """
        columns = new.items.model.user_columns
        earlier = next(self.earlier.shards("users").read(columns))[:_EARLIER_USERS]
        later = next(self.data.shards("users").read(columns))[:_EARLIER_USERS]
        # Users keep their order, so both tables begin with the same ones, but for those who were removed.
        earlier = earlier.filter(pc.is_in(earlier["user_id"], one_chunk(later["user_id"])))
        later = later.filter(pc.is_in(later["user_id"], one_chunk(earlier["user_id"])))
        liked, still_liked = (Histories.from_table(one).through("test").positives for one in (earlier, later))
        liked = liked.where(still_liked.contains(liked.owners, liked.values))
        if not len(chosen := np.flatnonzero(liked.lengths > 1)):
            return {}
        earlier = earlier.take(chosen)
        liked = liked.take(chosen)
        last = liked.last(1)
        drawn = last.with_values(
            liked.values[np.random.default_rng(0).integers(liked.offsets[:-1], liked.offsets[1:])]
        )
        return {
            "earlier rows": (self.served.on_hidden(earlier, last), new.on_hidden(earlier, last)),
            "whole histories": (
                self.served.on_hidden(earlier, drawn),
                new.on_hidden(later.take(chosen), drawn),
            ),
        }
