"""How the served model does on an update's new rows, and whether its successor is clearly worse."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.commands.update.track_record import TrackRecord
from dist_rec.commands.update.version_lists import Questions, VersionLists
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.interactions.cases import with_values
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, TRAIN, VALID, Histories
from dist_rec.data.interactions.prepare.joining import ADDED, NEW_ROWS
from dist_rec.data.interactions.prepare.removal import REMOVED_ROWS
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.comparison import paired_p
from dist_rec.evaluation.tally import Metrics, Tally
from dist_rec.models.bundle import Bundle

_MOST_USERS = 4096
_MOST_SESSIONS = 1024
_BLOCK_USERS = 2**13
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
        self.targets = served.targets.reading(data.manifest)
        # A day may have too few purchases to show damage, so the checks count every positive.
        self._every_event = replace(self.targets, events=(), codes=())
        self.served = VersionLists(served, device)
        self._record = TrackRecord.of(served)

    def served_so_far(self) -> Metrics:
        """The served lists against the new rows' hits, which no model has seen yet."""
        asked = self._asked(self.data.table(ADDED), self.targets)
        tally = Tally()
        if len(asked.wanted):
            tally.add(self.served.score(asked), asked.sessions)
            ndcg = tally.metrics()["ndcg"]
            self.observer.on_message(
                f"on the new rows of {asked.sessions.max() + 1:,} users, the served version scores "
                f"NDCG {ndcg['mean']:.4f} +/- {ndcg['ci95']:.4f}"
            )
        return tally.metrics()

    def _asked(self, rows: pa.Table, targets: Targets) -> Questions:
        """Return what the served version is asked of these new rows."""
        if targets.event_by_event:
            return self._next_events(rows, targets)
        hits = rows.filter(pc.field("liked"))
        if targets.events:
            hits = hits.filter(pc.field("event").isin(targets.codes))
        users = one_chunk(hits["user_id"]).dictionary_encode()  # the rows are sorted by their users' hashes
        items = pc.index_in(hits["item_id"], self.data.catalogue().ids).to_numpy()
        wanted = Ragged.from_lengths(items, np.bincount(users.indices.to_numpy()))
        chosen = np.arange(min(len(wanted), _MOST_USERS))
        asked = Questions(users.dictionary.take(chosen), wanted.take(chosen).union())
        hidden = self.served.hidden(asked.user_ids)
        return asked.where(~hidden.contains(asked.wanted.owners, asked.wanted.values))

    def _next_events(self, rows: pa.Table, targets: Targets) -> Questions:
        """Ask for each new event of some sessions. A session's new rows are taken to be its last."""
        user_ids, counts = one_chunk(rows["user_id"]).value_counts()[:_MOST_SESSIONS].flatten()
        users = pa.concat_tables(
            block.filter(pc.is_in(block["user_id"], user_ids.cast(block["user_id"].type)))
            for block in self._changed_users(HISTORY_COLUMNS)
        )
        new_rows = counts.take(pc.index_in(users["user_id"].cast(user_ids.type), user_ids)).to_numpy()
        items = Ragged.from_arrow(users["items"])
        is_new = np.arange(len(items.values)) >= (items.offsets[1:] - new_rows)[items.owners]
        marked = with_values(users, {"splits": np.where(is_new, VALID, TRAIN).astype(np.int8)})
        return Questions.of_cases(targets.cases(marked, "valid"), targets)

    def _changed_users(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield blocks of the users who may have new rows. There is at least one block."""
        numbers = self.data.changed_users()
        for block in np.array_split(numbers, 1 + len(numbers) // _BLOCK_USERS):
            yield self.data.users_numbered(block, columns)

    def _foreseeable_ndcgs(self, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
        """Score the served lists and the popular items on the rows that the served version could foresee.

        Those are the later rows of known items, and of known users unless users are anonymous. So launches
        and backfills do not count.
        """
        rows = self.data.table(ADDED)
        if not self.targets.event_by_event:
            rows = rows.filter(self.served.numbers(one_chunk(rows["user_id"])).is_valid())
        times = Histories.from_table(next(self.earlier.shards("users").read(HISTORY_COLUMNS))).times
        if not np.isnan(times).all():  # the very last times may be wrong ones
            rows = rows.filter(pc.field("time") >= np.nanquantile(times, 0.99))
        asked = self._asked(rows, targets)
        asked = asked.where(np.isin(asked.wanted.values, np.flatnonzero(self.served.items.fitted_rows)))
        if not len(asked.wanted):
            return np.zeros(0), np.zeros(0)
        return asked.ndcgs(self.served.score(asked)), asked.ndcgs(self.served.score_popular(asked))

    def compare(self, draft: Bundle) -> tuple[dict[str, Any], str | None]:
        """Return what to record, and why the `draft` should not be published, if it should not."""
        own, popular = self._foreseeable_ndcgs(self._every_event)
        if self._record.scores or not self.targets.events:
            objection = self._record.objection(own, popular)
        else:  # there is only the training's score to go by, which is of the targets
            objection = self._record.objection(*self._foreseeable_ndcgs(self.targets))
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
        blocks = self._changed_users(new.items.model.user_columns)
        cases = pa.concat_tables(self._every_event.cases(block, "valid") for block in blocks)
        if not len(cases):
            return {}
        asked = Questions.of_cases(cases, self._every_event)
        if self.targets.event_by_event:
            before = self.served.score(asked)
            after = new.score(asked)
        else:
            assert asked.cases is not None
            before = self.served.score(asked._replace(cases=None))
            after = new.score_rows(asked.cases, asked.wanted)
        return {"new rows": (asked.ndcgs(before), asked.ndcgs(after))}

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
