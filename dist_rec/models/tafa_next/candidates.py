"""The candidates that the sparse scores propose to a block of users, and every candidate's features."""

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, counts_matrix, rows_of
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import ages_by_marks
from dist_rec.kernels.sparse_scores import best_scores, listed_products, listed_scores
from dist_rec.models.tafa_next.feature_store import Signals
from dist_rec.models.tafa_next.sequence import seconds_before_last

_MONTH = 30 * 86_400
_MOST_FADED_ROWS = 20
_PROPOSED = 25  # by each sparse score, and of the new items
_SECOND_HOP = 100  # a user's best items by co-occurrence, whose own neighbours are scored


class UserSignals:
    """The signals of a block of users. `weights` are their rows', and negative for a strong dislike."""

    def __init__(self, signals: Signals, users: Histories, weights: np.ndarray) -> None:
        self.signals = signals
        self.plan = signals.plan
        self.users = users
        self.count = len(users)
        rows = users.items
        back = rows.offsets[rows.owners + 1] - 1 - np.arange(len(weights))
        recency = 0.6**back * np.exp(-seconds_before_last(users) / _MONTH).clip(min=0.3)
        views = {
            "all": weights / np.sqrt(rows.lengths)[rows.owners],
            "recent": weights * recency * (back < _MOST_FADED_ROWS),
            "last": weights * (back == 0),
        }
        self.views = {}
        for name in self.plan.views:
            counts = views[name] != 0
            self.views[name] = rows_of(counts_matrix(rows.where(counts), signals.items, views[name][counts]))

    def proposals(self, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
        signals = self.signals
        is_allowed = np.ones(signals.items, bool) if is_allowed is None else is_allowed
        searches = [(table, view, is_allowed) for table, view in self.plan.scores]
        if self.plan.columns:
            searches.append(("likeness", "all", is_allowed & signals.is_new))
        owners, items = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
        for table, view, eligible in searches:
            offsets, best, _ = best_scores(
                self.views[view], signals.tables[table], _PROPOSED, eligible, excluded
            )
            owners.append(np.repeat(np.arange(self.count), np.diff(offsets)))
            items.append(best)
        if self.plan.times:
            rising = Ragged.repeated(signals.rising[is_allowed[signals.rising]], self.count)
            rising = rising.where(~excluded.contains(rising.owners, rising.values))
            owners.append(rising.owners)
            items.append(rising.values)
        whose = np.concatenate(owners)
        by_user = np.concatenate(items)[np.argsort(whose, kind="stable")]
        return Ragged.from_lengths(by_user, np.bincount(whose, minlength=self.count))

    def features(self, candidates: Ragged) -> np.ndarray:
        """[candidates, `Plan.width`]. None depends on the other candidates."""
        signals, items = self.signals, candidates.values

        def score(queries: Rows, table: Rows, scale: float = 4) -> np.ndarray:
            return np.arcsinh(scale * listed_scores(queries, table, signals.items, candidates))

        parts = [signals.facts[items], self._user_facts()[candidates.owners]]
        columns = [score(self.views[view], signals.tables[table]) for table, view in self.plan.scores]
        if "cooccurrence" in self.plan.tables:
            table, rows = signals.tables["cooccurrence"], self.views["all"]
            nearest = best_scores(
                rows, table, _SECOND_HOP, np.ones(signals.items, bool), Ragged.empty(self.count)
            )
            columns += [score(nearest, table, 0.1), score(rows, signals.overlap)]
            parts.append(signals.ties[items])
        for features, width in signals.columns:
            columns += [self._affinities(view, features, width, candidates) for view in self.views.values()]
        return np.column_stack([*parts, *columns]).astype(np.float32)

    def _user_facts(self) -> np.ndarray:
        """How many rows each has; how long their last gap was; and how much has happened since their last."""
        rows = self.users.items
        facts = [np.log1p(rows.lengths)]
        if self.plan.times:
            times = np.append(self.users.times, np.nan)
            last, before = (times[np.where(rows.lengths >= n, rows.offsets[1:] - n, -1)] for n in (1, 2))
            since = ages_by_marks(self.signals.arrays["time_marks"], last)
            facts += [np.log1p(np.nan_to_num(last - before).clip(0, 1e12) / 3600), np.sqrt(since)]
        return np.stack(facts, axis=1)

    def _affinities(self, view: Rows, features: Rows, width: int, candidates: Ragged) -> np.ndarray:
        """The signed root of each candidate's mean cosine to its user's items, in one catalogue column."""
        offsets, _, weights = view
        totals = np.bincount(np.repeat(np.arange(self.count), np.diff(offsets)), np.abs(weights), self.count)
        sums = listed_products(view, features, width, features, candidates)
        return np.sign(sums) * np.sqrt(np.abs(sums) / totals.clip(min=1e-12)[candidates.owners])
