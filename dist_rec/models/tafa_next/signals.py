"""What the re-ranker knows beside the vectors' scores. It is sparse, and stays on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, hstack, vstack

from dist_rec.data.histories import Histories
from dist_rec.data.likeness import features_by_column, joined_features
from dist_rec.data.matrices import counts_matrix, strongest
from dist_rec.data.prepared import Sizes
from dist_rec.data.ragged import Ragged
from dist_rec.data.recency import Timeline
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next import tables
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.sequence import seconds_before_last
from dist_rec.models.tafa_next.verdicts import RatingScale

_MONTH = 30 * 86_400
_MOST_COLUMNS = 8  # of the catalogue that are told apart; further ones join them
_MOST_FADED_ROWS = 20
_PROPOSED = 25  # by each sparse score, and of the new and the rising items
_FEW_ROWS = 5
_TIME_MARKS = 256
_MOST_CELLS = 2**24  # of the users' tastes, as a dense table


@dataclass(frozen=True)
class Plan:
    """Which signals a model has. A view weighs a user's rows: all alike, the recent more, or the last alone."""

    views: tuple[str, ...]
    scores: tuple[tuple[str, str], ...]  # a table, and the view that is multiplied by it
    columns: int  # of the catalogue
    times: bool
    verdicts: bool

    @classmethod
    def of(cls, config: TafaNextConfig, sizes: Sizes) -> "Plan":
        times, catalogue = config.reads_times(sizes), config.reads_catalogue(sizes)
        views = ("all", "recent", "last") if times else ("all",)
        wanted = {
            "transitions": views[1:] if config.transitions else (),
            "cooccurrence": views[:2] if config.cooccurrence else (),
            "likeness": views[:2] if catalogue else (),
        }
        scores = tuple((table, view) for table, own in wanted.items() for view in own)
        columns = min(sizes.catalogue_columns, _MOST_COLUMNS) if catalogue else 0
        return cls(views, scores, columns, times, config.verdicts)

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(table for table, _ in self.scores))

    @property
    def width(self) -> int:
        """The features of a candidate."""
        of_items = 1 + 2 * self.verdicts + (1 + len(tables.HALF_LIVES)) * self.times
        of_users = 1 + 2 * self.times
        return len(self.scores) + self.columns * len(self.views) + of_items + of_users


class Signals:
    """`arrays` is all that a saved model holds of them."""

    def __init__(self, plan: Plan, arrays: Mapping[str, np.ndarray]) -> None:
        self.plan = plan
        self.arrays = arrays
        self.facts = arrays["facts"]
        self.items = len(self.facts)

    @classmethod
    def measure(cls, plan: Plan, data: TrainingData, scale: RatingScale) -> "Signals":
        timeline = Timeline(data) if plan.times else None
        arrays = {"facts": tables.item_facts(data, scale if plan.verdicts else None, timeline)}
        if timeline:
            arrays["time_marks"] = timeline.marks(_TIME_MARKS)
        columns = features_by_column(data.catalogue()) if plan.columns else []
        builders = {
            "transitions": lambda: tables.transitions(data),
            "cooccurrence": lambda: tables.cooccurrence(data),
            "likeness": lambda: tables.likeness(joined_features(columns)),
        }
        if plan.tables:
            arrays |= _stored(
                "tables", vstack([_unit_median(builders[name]()) for name in plan.tables], format="csr")
            )
        if columns:
            arrays |= _stored("features", _by_item_and_column(columns, plan.columns))
        return cls(plan, arrays)

    @cached_property
    def tables(self) -> csr_array:
        """One below the other."""
        return _matrix(self.arrays, "tables")

    @cached_property
    def features(self) -> csr_array:
        """A row for each item and column of the catalogue."""
        return _matrix(self.arrays, "features")

    @cached_property
    def whole_features(self) -> csr_array:
        """A row for each item."""
        split = self.features
        parts = split.data, split.indices, split.indptr[:: self.plan.columns]
        return csr_array(parts, shape=(self.items, split.shape[1]))

    @cached_property
    def is_new(self) -> np.ndarray:
        return np.expm1(self.facts[:, 0]).round() < _FEW_ROWS

    @cached_property
    def rising(self) -> np.ndarray:
        """The items that are most popular under the shortest half-life."""
        return np.argsort(-self.facts[:, -len(tables.HALF_LIVES)], kind="stable")[:_PROPOSED]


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
        self.views = {
            name: (rows.where(views[name] != 0), views[name][views[name] != 0]) for name in self.plan.views
        }

    def _queries(self, views: list[str], shifts: list[int], width: int) -> csr_array:
        """A row for each view and user, with the items' numbers shifted."""
        lists, weights = zip(*(self.views[name] for name in views), strict=True)
        values = np.concatenate([rows.values + shift for rows, shift in zip(lists, shifts, strict=True)])
        joined = Ragged.from_lengths(values, np.concatenate([rows.lengths for rows in lists]))
        return counts_matrix(joined, width, np.concatenate(weights))

    @cached_property
    def _scores(self) -> csr_array:
        """A row for each sparse score and user."""
        plan, items = self.plan, self.signals.items
        if not plan.scores:
            return csr_array((0, items), dtype=np.float32)
        shifts = [plan.tables.index(table) * items for table, _ in plan.scores]
        queries = self._queries([view for _, view in plan.scores], shifts, len(plan.tables) * items)
        scores = queries @ self.signals.tables
        scores.sort_indices()
        return scores

    def proposals(self, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
        if not self.count:
            return excluded
        scores, signals = self._scores, self.signals
        everyone = np.tile(np.arange(self.count), len(self.plan.scores))
        eligible = scores.data > 0
        if is_allowed is not None:
            eligible &= is_allowed[scores.indices]
        hidden = counts_matrix(excluded.take(everyone), signals.items)
        scores = csr_array((scores.data * eligible, scores.indices, scores.indptr), shape=scores.shape)
        scores = scores - scores.multiply(hidden.sign())
        parts = [strongest(scores, _PROPOSED)]
        if self.plan.columns:  # the last score is by the catalogue
            alike = scores[scores.shape[0] - self.count :]
            alike.data *= signals.is_new[alike.indices]
            alike.eliminate_zeros()
            parts.append(strongest(alike, _PROPOSED))
        best = vstack(parts, format="csr")
        by_user = np.arange(best.shape[0]).reshape(-1, self.count).T
        found = Ragged(best.indices, best.indptr).take(by_user.ravel())
        found = found.regroup(np.arange(self.count + 1) * by_user.shape[1])
        if not self.plan.times:
            return found
        rising = signals.rising if is_allowed is None else signals.rising[is_allowed[signals.rising]]
        for_all = Ragged.repeated(rising, self.count)
        return found.union(for_all.where(~excluded.contains(for_all.owners, for_all.values)))

    def features(self, candidates: Ragged) -> np.ndarray:
        """[candidates, `Plan.width`]. None depends on the other candidates."""
        owners, items = candidates.owners, candidates.values
        if not len(items):
            return np.zeros((0, self.plan.width), np.float32)
        parts = [self.signals.facts[items], self._user_facts()[owners]]
        if self.plan.scores:
            rows = owners[:, None] + np.arange(len(self.plan.scores)) * self.count
            found = self._scores[rows.T.ravel(), np.tile(items, rows.shape[1])]
            parts.append(np.arcsinh(4 * found.reshape(rows.T.shape).T))
        if self.plan.columns:
            parts.append(self._affinities(candidates))
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _user_facts(self) -> np.ndarray:
        """How many rows each has; how long their last gap was; and how much has happened since their last."""
        rows = self.users.items
        facts = [np.log1p(rows.lengths)]
        if self.plan.times:
            times = np.append(self.users.times, np.nan)
            last, before = (times[np.where(rows.lengths >= n, rows.offsets[1:] - n, -1)] for n in (1, 2))
            marks = self.signals.arrays["time_marks"]
            since = 1 - np.searchsorted(marks, last, "right") / len(marks)  # a missing time is now
            facts += [np.log1p(np.nan_to_num(last - before).clip(0, 1e12) / 3600), np.sqrt(since)]
        return np.stack(facts, axis=1)

    def _affinities(self, candidates: Ragged) -> np.ndarray:
        """For each column of the catalogue and each view: a candidate's mean cosine to the user's items."""
        plan, signals = self.plan, self.signals
        queries = self._queries(list(plan.views), [0] * len(plan.views), signals.items)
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


def _unit_median(table: csr_array) -> csr_array:
    return table / np.median(table.data) if table.nnz else table


def _by_item_and_column(columns: list[csr_array], count: int) -> csr_array:
    """Row `item * count + column` has that column's features of the item, under the numbers of all features."""
    joined = hstack(columns, format="coo")
    column_of = np.repeat(np.arange(len(columns)) % count, [column.shape[1] for column in columns])
    cells = joined.row * count + column_of[joined.col], joined.col
    return csr_array((joined.data, cells), shape=(joined.shape[0] * count, joined.shape[1]))


def _stored(name: str, matrix: csr_array) -> dict[str, np.ndarray]:
    numbers = np.int32 if matrix.nnz < 2**31 else np.int64
    return {
        f"{name}.values": matrix.data.astype(np.float32),
        f"{name}.columns": matrix.indices.astype(numbers),
        f"{name}.offsets": matrix.indptr.astype(numbers),
        f"{name}.shape": np.array(matrix.shape),
    }


def _matrix(arrays: Mapping[str, np.ndarray], name: str) -> csr_array:
    parts = tuple(arrays[f"{name}.{part}"] for part in ("values", "columns", "offsets"))
    return csr_array(parts, shape=tuple(arrays[f"{name}.shape"].tolist()))
