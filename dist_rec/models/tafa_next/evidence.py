"""The candidates that the sparse scores propose to a block of users, and every candidate's features."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, vstack

from dist_rec.data.histories import Histories
from dist_rec.data.matrices import counts_matrix, strongest
from dist_rec.data.ragged import Ragged
from dist_rec.data.recency import ages_by_marks
from dist_rec.models.tafa_next.sequence import seconds_before_last
from dist_rec.models.tafa_next.signals import Signals

_MONTH = 30 * 86_400
_MOST_FADED_ROWS = 20
_PROPOSED = 25  # by each sparse score, and of the new items
_SECOND_HOP = 100  # a user's best items by co-occurrence, whose own neighbours are scored
_MOST_CELLS = 2**24  # of the users' tastes, as a dense table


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
            self.views[name] = counts_matrix(rows.where(counts), signals.items, views[name][counts])

    @cached_property
    def _scores(self) -> dict[tuple[str, str], csr_array]:
        return {
            (table, view): self.views[view] @ self.signals.tables[table] for table, view in self.plan.scores
        }

    def proposals(self, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
        signals, found = self.signals, Ragged.empty(self.count)
        if self._scores and self.count:
            parts = list(self._scores.values())
            if self.plan.columns:
                alike = self._scores["likeness", "all"]
                parts.append(_with_values(alike, alike.data * signals.is_new[alike.indices]))
            scores = _stacked(parts)
            scores.data *= (scores.data > 0) & (True if is_allowed is None else is_allowed[scores.indices])
            best = strongest(scores - scores.multiply(self._marks(excluded, len(parts))), _PROPOSED)
            by_user = np.arange(best.shape[0]).reshape(len(parts), self.count).T.ravel()
            found = Ragged(best.indices, best.indptr).take(by_user)
            found = found.regroup(np.arange(self.count + 1) * len(parts))
        if not self.plan.times:
            return found
        rising = signals.rising if is_allowed is None else signals.rising[is_allowed[signals.rising]]
        for_all = Ragged.repeated(rising, self.count)
        return found.union(for_all.where(~excluded.contains(for_all.owners, for_all.values)))

    def features(self, candidates: Ragged) -> np.ndarray:
        """[candidates, `Plan.width`]. None depends on the other candidates."""
        signals, items = self.signals, candidates.values
        if not len(items):
            return np.zeros((0, self.plan.width), np.float32)
        parts = [signals.facts[items], self._user_facts()[candidates.owners]]
        scores, scales = list(self._scores.values()), [4.0] * len(self._scores)
        if "cooccurrence" in self.plan.tables:
            nearest = strongest(self._scores["cooccurrence", "all"], _SECOND_HOP)
            scores += [nearest @ signals.tables["cooccurrence"], self.views["all"] @ signals.overlap]
            scales += [0.1, 4.0]
            parts.append(signals.ties[items])
        if scores:
            parts.append(np.arcsinh(self._listed(scores, candidates) * scales))
        if self.plan.columns:
            parts.append(self._affinities(candidates))
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _marks(self, lists: Ragged, copies: int) -> csr_array:
        """Ones at each user's listed items, for so many stacked scores."""
        return counts_matrix(lists.take(np.tile(np.arange(self.count), copies)), self.signals.items).sign()

    def _listed(self, scores: list[csr_array], candidates: Ragged) -> np.ndarray:
        """[candidates, scores]. A product's rows are long and not sorted, so the rest is dropped first."""
        kept = _stacked(scores).multiply(self._marks(candidates, len(scores)))
        rows = np.arange(len(scores))[:, None] * self.count + candidates.owners
        return kept[rows.ravel(), np.tile(candidates.values, len(scores))].reshape(rows.shape).T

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

    def _affinities(self, candidates: Ragged) -> np.ndarray:
        """For each column of the catalogue and each view: a candidate's mean cosine to the user's items."""
        plan, signals = self.plan, self.signals
        queries = vstack(list(self.views.values()), format="csr")
        totals = abs(queries).sum(1).clip(min=1e-12)
        tastes = queries @ signals.whole_features
        tastes.data /= np.repeat(totals, np.diff(tastes.indptr))
        # Features that none of these users has all go to one spare place.
        used = np.flatnonzero(np.bincount(tastes.indices, minlength=tastes.shape[1]))
        places = np.zeros(tastes.shape[1], np.int32)
        places[used] = np.arange(1, len(used) + 1)
        width, found = len(used) + 1, []
        step = max(1, _MOST_CELLS // (width * len(plan.views)))
        for first in range(0, self.count, step):
            users = np.arange(first, min(first + step, self.count))
            own = tastes[(users[:, None] + np.arange(len(plan.views)) * self.count).ravel()].tocoo()
            table = np.zeros((len(users) * width, len(plan.views)), np.float32)
            table[own.row // len(plan.views) * width + places[own.col], own.row % len(plan.views)] = own.data
            listed = candidates.take(users)
            cells = signals.features[
                (listed.values[:, None] * plan.columns + np.arange(plan.columns)).ravel()
            ]
            lengths = np.diff(cells.indptr[listed.offsets * plan.columns])
            rows = np.repeat(np.arange(len(users), dtype=np.int32) * width, lengths) + places[cells.indices]
            indices, starts, weights = map(
                torch.from_numpy, (rows, cells.indptr[:-1].astype(np.int32), cells.data)
            )
            sums = F.embedding_bag(
                indices, torch.from_numpy(table), starts, mode="sum", per_sample_weights=weights
            )
            found.append(sums.numpy().reshape(len(listed.values), plan.columns * len(plan.views)))
        cosines = np.concatenate(found)
        return np.sign(cosines) * np.sqrt(np.abs(cosines))


def _stacked(scores: list[csr_array]) -> csr_array:
    """A copy. For one user, each call of SciPy costs more than its work."""
    return vstack(scores, format="csr") if len(scores) > 1 else scores[0].copy()


def _with_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)
