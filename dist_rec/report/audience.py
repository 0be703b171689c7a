"""An item model's lists, looked at by who gets them and by what is in them."""

from dataclasses import dataclass, field

import numpy as np
import torch

from dist_rec.evaluation.comparison import TOP
from dist_rec.evaluation.items import DEPTH
from dist_rec.evaluation.loop import ScoredUsers, score_users
from dist_rec.evaluation.sampling import sampled_cases, spread
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.report.figures import PAPERS, Chart, Figure, Point, Table
from dist_rec.search.faiss_index import faiss_library, has_faiss

GROUPS, NEIGHBOURS, _POPULARITY_GROUPS = 10, 10, 5
_MOST_LINES = 9  # TAFA's figure 4 has so many
_NOT_IN_FIGURE_4 = "tafa_base", "tafa_base_nce", "tafa_base_nce_review", "tafa_paper"
_OF_FIGURE_5 = "tafa_base", "tafa_base_nce"


def even_groups(values: np.ndarray, count: int) -> np.ndarray:
    """Groups of one size, by rising value. Equal values go by their order, which for users is random."""
    return np.argsort(np.argsort(values, kind="stable")) * count // len(values)


def same_group_shares(vectors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each user, the share of their nearest others, by Euclidean distance, who are in their group."""
    (index := faiss_library().IndexFlatL2(vectors.shape[1])).add(vectors)
    found = index.search(vectors, min(NEIGHBOURS + 1, len(vectors)))[1]
    # Among equal vectors a user need not come first, nor be found at all.
    others = np.argsort(found == np.arange(len(found))[:, None], axis=1, kind="stable")[:, :-1]
    return (groups[np.take_along_axis(found, others, 1)] == groups[:, None]).mean(1)


@dataclass
class Audience:
    """Gathers one series for each model of the same data."""

    sample: int
    split: str | None = None
    by_activity: list[Point] = field(default_factory=list)
    by_popularity: list[Point] = field(default_factory=list)
    popularity: list[Point] = field(default_factory=list)
    same_group: list[Point] = field(default_factory=list)
    sizes: list[Point] = field(default_factory=list)
    summary: list[list] = field(default_factory=list)

    @torch.no_grad()
    def add(self, name: str, items: SavedItems) -> None:
        self.split = items.scored
        table = items.users.take(spread(items.users.rows, self.sample))
        targets = items.bundle.targets
        if self.split and targets.event_by_event:
            table = sampled_cases(items.bundle, self.split, targets, self.sample)
        if not len(table):
            return
        engine = Engine.of(items, table)
        users = engine.users.stored
        seen = users.through(items.last_split)
        groups = even_groups(seen.items.lengths, min(GROUPS, len(users)))
        self.sizes = _means("", groups, seen.items.lengths, users.numbers)
        if self.split:
            scored = next(score_users([engine], self.split, targets))
            self._add_accuracy(name, scored, groups, items.counts)
            found = scored.ranking
        else:
            found = engine.rank_users(np.arange(len(table)), DEPTH, engine.hidden())
        listed, shares = items.counts[found.items.values[found.ranks <= TOP]], None
        if not len(listed):
            return
        self._add_popularity(name, listed, items.counts.max())
        if items.bundle.model_class.has_vectors and has_faiss() and len(users) > 1:
            vectors = items.model.preference_vectors(seen)
            if vectors is None:
                vectors = np.array(engine.users.vectors)
            shares = same_group_shares(vectors, groups)
            self.same_group += _means(name, groups, shares, users.numbers)
        mean = None if shares is None else float(shares.mean())
        self.summary.append([name, float(np.median(listed)), float(listed.mean()), mean])

    def _add_accuracy(self, name: str, scored: ScoredUsers, groups: np.ndarray, counts: np.ndarray) -> None:
        assert self.split
        wanted = scored.wanted
        if not len(judged := np.flatnonzero(wanted.lengths)):
            return
        self.by_activity += _means(
            name, groups[judged], scored.values["ndcg"][judged], scored.users.numbers[judged]
        )
        hits = scored.ranking.items.contains(wanted.owners, wanted.values)
        sessions = scored.users.numbers[wanted.owners]
        fame = counts[wanted.values].astype(int)
        bars = np.unique(np.quantile(fame, np.arange(1, _POPULARITY_GROUPS) / _POPULARITY_GROUPS))
        for band in np.unique(bands := np.searchsorted(bars, fame)):
            inside = bands == band
            self.by_popularity.append(
                Point.mean(
                    name, _span(fame[inside].min(), fame[inside].max()), hits[inside], sessions[inside]
                )
            )

    def _add_popularity(self, name: str, listed: np.ndarray, most: float) -> None:
        edges = np.unique(np.geomspace(1, most + 2, 13).round().astype(int)) - 1
        shares = np.histogram(listed, edges - 0.5)[0] / len(listed)
        self.popularity += map(Point, [name] * len(shares), map(_span, edges, edges[1:] - 1), shares.tolist())

    def figures(self) -> list[Figure]:
        groups, fame = "users by their number of rows, fewest first", "training positives of the item"
        as_in_the_paper = [point for point in self.same_group if point.series in _OF_FIGURE_5]
        crowding = _NOT_IN_FIGURE_4 if len(self.summary) > _MOST_LINES else ()
        charts = [
            Chart(
                "by_activity",
                "Accuracy by user activity",
                f"On the {self.split} rows, in ten groups of one size.",
                "lines",
                groups,
                "NDCG",
                self.by_activity,
            ),
            Chart(
                "by_popularity",
                "Accuracy by item popularity",
                f"The share of {self.split} positives that are in their user's top {DEPTH}.",
                "lines",
                fame,
                f"recall@{DEPTH}",
                self.by_popularity,
            ),
            Chart(
                "popularity",
                f"Popularity of the top {TOP}",
                "TAFA's figure 4. Further left is less known.",
                "lines",
                fame,
                "share of recommendations",
                [point for point in self.popularity if point.series not in crowding],
                section=PAPERS,
            ),
            Chart(
                "activity",
                "The activity groups",
                "TAFA's figure 5a.",
                "bars",
                groups,
                "mean rows",
                self.sizes,
                section=PAPERS,
            ),
            Chart(
                "same_group",
                "Neighbours in the same activity group",
                f"TAFA's figure 5b: {NEIGHBOURS} nearest users through FAISS, by the preference encoder's "
                "vectors for TAFA and the query vectors otherwise. Chance is 0.1.",
                "lines",
                groups,
                "share in the same group",
                as_in_the_paper if len({point.series for point in as_in_the_paper}) > 1 else self.same_group,
                section=PAPERS,
            ),
        ]
        header = ["model", "median popularity", "mean popularity", "same-group share"]
        summary = Table(
            "lists",
            "What is recommended",
            f"Popularity is of the top {TOP}.",
            header,
            self.summary,
            section=PAPERS,
        )
        return [*(chart for chart in charts if chart.points), summary]


def _means(name: str, groups: np.ndarray, values: np.ndarray, sessions: np.ndarray) -> list[Point]:
    return [
        Point.mean(name, group + 1, values[groups == group], sessions[groups == group])
        for group in np.unique(groups).tolist()
    ]


def _span(low: int, high: int) -> str:
    return f"{low}" if low == high else f"{low}-{high}"
