"""The parts of a report. Each holds its numbers, which go into the JSON file as they are."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dist_rec.evaluation.tally import ci95
from dist_rec.report.item_explanations import ItemExplanation, Review
from dist_rec.report.pair_explanations import PairExplanation

ANSWER, DETAILS, PAPERS = SECTIONS = "Is it good?", "In detail", "The papers' figures"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Okabe and Ito's
_LINES = ("-", "--", ":")


class Point(NamedTuple):
    series: str
    x: Any
    y: float
    ci95: float | None = None

    @classmethod
    def mean(cls, series: str, x: Any, values: np.ndarray, sessions: np.ndarray | None = None) -> "Point":
        return cls(series, x, float(values.mean()), ci95(values, sessions))


@dataclass
class Figure:
    key: str
    title: str
    note: str
    section: str = field(default=DETAILS, kw_only=True)


@dataclass
class Table(Figure):
    header: list[str]
    rows: list[list[Any]]


@dataclass
class Examples(Figure):
    explanations: list[ItemExplanation | PairExplanation] = field(default_factory=list)
    reviews: list[Review] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)  # of the ids that they name


class Entry(NamedTuple):
    id: str
    title: str
    category: str
    reason: str
    is_hit: bool  # whether the held-out rows confirm it


class ExampleList(NamedTuple):
    heading: str
    context: str  # what the model knew
    entries: list[Entry]


@dataclass
class ExampleLists(Figure):
    lists: list[ExampleList]


@dataclass
class Chart(Figure):
    kind: str  # `curves` over numbers, or `lines` or `bars` over named values
    x_label: str
    y_label: str
    points: list[Point]

    def image(self, models: Sequence[str] = ()) -> str:
        """An SVG as a data URL. Each of the page's `models` has the same line in every chart."""
        import matplotlib
        from matplotlib.figure import Figure as Canvas

        style: Any = {"svg.fonttype": "none", "svg.hashsalt": "0", "text.parse_math": False, "font.size": 9}
        with matplotlib.rc_context(style):
            canvas = Canvas(figsize=(5.2, 3.1), layout="constrained")
            self._draw(canvas.add_subplot(), models)
            canvas.savefig(drawn := io.BytesIO(), format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()

    def _draw(self, axes: Any, models: Sequence[str]) -> None:
        names, ticks = (list(dict.fromkeys(point[place] for point in self.points)) for place in (0, 1))
        of_models = self.kind != "bars" and len(models) > 1 and set(names) <= set(models)
        for name in names:
            number = (models if of_models else names).index(name)
            points = [point for point in self.points if point.series == name]
            x = np.array([point.x if self.kind == "curves" else ticks.index(point.x) for point in points])
            y, spread = np.array([(point.y, point.ci95 or 0) for point in points]).T
            look = {"label": name, "color": _COLOURS[number % len(_COLOURS)]}
            if self.kind == "bars":
                width = 0.8 / len(names)
                axes.bar(x + (number + 0.5) * width - 0.4, y, width, yerr=spread, error_kw={"lw": 1}, **look)
                continue
            line = _LINES[number // len(_COLOURS) % len(_LINES)]
            axes.plot(x, y, line, marker="o" if len(x) < 30 else None, markersize=3, **look)
            if len(names) < 4:
                axes.fill_between(x, y - spread, y + spread, color=look["color"], alpha=0.15, linewidth=0)
        if self.kind == "curves":
            axes.xaxis.get_major_locator().set_params(integer=True)
        else:
            crowded = sum(len(str(tick)) + 2 for tick in ticks) > (55 if len(names) < 4 else 40)
            turned = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
            axes.set_xticks(range(len(ticks)), map(str, ticks), **turned)
        axes.set(xlabel=self.x_label, ylabel=self.y_label, axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
        if of_models or len(names) > 1:
            axes.figure.legend(
                frameon=False,
                loc="outside right upper" if len(names) > 3 else "outside upper center",
                ncols=1 if len(names) > 3 else 3,
            )


@dataclass
class ReportPage:
    title: str
    summary: str
    answer: list[str] = field(default_factory=list)
    method: str = ""  # how the answer was measured
    models: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
