"""The sentences and tables that set a model beside its baselines."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dist_rec.evaluation.comparison import TOP, paired_p
from dist_rec.evaluation.tally import Tally, Values, ci95
from dist_rec.report.figures import ANSWER, Figure, Table

LEADING = f"ndcg@{TOP}"
_SIGNIFICANT = 0.05
_COLUMNS = {
    LEADING: f"NDCG@{TOP}",
    f"recall@{TOP}": f"recall@{TOP}",
    "hit_rate": "hit rate",
    "coverage": "coverage",
    "diversity": "diversity",
}


class System(NamedTuple):
    """The model or a baseline, scored on the same users or queries as the others."""

    name: str
    description: str  # as it reads after "better than"
    values: Values
    coverage: float
    sessions: np.ndarray | None = None  # of each value, where several may be of one session

    def metrics(self) -> dict[str, Any]:
        means = Tally()
        means.add(self.values, self.sessions)
        metrics: dict[str, Any] = means.metrics()
        # Only accuracy is shown with its interval.
        return metrics | {
            "hit_rate": float((self.values[f"recall@{TOP}"] > 0).mean()),
            "coverage": self.coverage,
            "diversity": metrics.get("diversity", {}).get("mean"),
            "listed_repeats": metrics.get("listed_repeats", {}).get("mean"),
        }


@dataclass
class Headline:
    answer: list[str] = field(default_factory=list)  # one sentence for each baseline, the strongest first
    method: str = ""
    figures: list[Figure] = field(default_factory=list)


def comparison(model: System, baseline: System) -> str:
    """A gap is called one only if a paired test finds it."""
    ours, theirs = model.values[LEADING], baseline.values[LEADING]
    scores = f"NDCG@{TOP} {ours.mean():.3f} against {theirs.mean():.3f}"
    if paired_p(ours, theirs, model.sessions) >= _SIGNIFICANT:
        doubt = f"which over {len(ours):,} lists could be chance"
        return f"{model.name} is not clearly better or worse than {baseline.description}: {scores}, {doubt}."
    direction = "better" if ours.mean() > theirs.mean() else "worse"
    if not theirs.mean():
        return f"{model.name} is {direction} than {baseline.description}: {scores}."
    differences = ours - theirs
    change = abs(differences.mean()) / theirs.mean()
    margin = ci95(differences, model.sessions) / theirs.mean()
    return (
        f"{model.name} is {change:,.0%} (± {margin:,.0%}) {direction} than {baseline.description}: {scores}."
    )


def headline(systems: list[System], method: str, groups: Mapping[str, str], diversity: str) -> Headline:
    """The model comes first in `systems`. `groups` labels the prefixes of their metrics."""
    metrics = {system.name: system.metrics() for system in systems}
    rows = [[name, *(found.get(column) for column in _COLUMNS)] for name, found in metrics.items()]
    note = (
        f"Each list's top {TOP}, with 95% intervals. "
        "The hit rate is the share of lists with a held-out positive. "
        f"Coverage is the share of the catalogue that is in some list. Diversity is {diversity}."
    )
    overall = Table("headline", "Against the baselines", note, ["", *_COLUMNS.values()], rows, section=ANSWER)
    rows = []
    for prefix, label in groups.items():
        cells = [found.get(f"{prefix}_{LEADING}") for found in metrics.values()]
        rows.append([label, cells[0]["n"] if cells[0] else 0, *cells])
    note = f"NDCG@{TOP}. New means that the training rows do not have it."
    by_group = Table("groups", "New and known", note, ["", "lists", *metrics], rows, section=ANSWER)
    figures = [overall, *_repeats(metrics), by_group]
    return Headline(_answer(systems[0], systems[1:]), method, figures)


def _answer(model: System, baselines: list[System]) -> list[str]:
    """A win over a weak baseline is not told while a stronger one beats the model."""
    if not baselines:
        return []
    strongest, *others = sorted(baselines, key=lambda system: -system.values[LEADING].mean())
    if others:
        strongest = strongest._replace(description=f"the strongest simple baseline, {strongest.description}")
    ours = model.values[LEADING]
    theirs = strongest.values[LEADING]
    if ours.mean() < theirs.mean() and paired_p(ours, theirs, model.sessions) < _SIGNIFICANT:
        others = []
    return [comparison(model, baseline) for baseline in [strongest, *others]]


def _repeats(metrics: Mapping[str, dict[str, Any]]) -> list[Figure]:
    if not (wanted := next(iter(metrics.values())).get("wanted_repeats")):
        return []
    columns = {
        "listed_repeats": f"share of repeats in the top {TOP}",
        f"repeat_{LEADING}": f"NDCG@{TOP} on repeats",
        f"explore_{LEADING}": f"NDCG@{TOP} on other items",
    }
    rows = [[name, *(found.get(column) for column in columns)] for name, found in metrics.items()]
    note = f"A repeat is an item that the user had before, as {wanted['mean']:.0%} of a user's hits are."
    return [Table("repeats", "Repeats and other items", note, ["", *columns.values()], rows, section=ANSWER)]


def day(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s").astype("datetime64[D]"))
