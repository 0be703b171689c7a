"""The grid points that `tune` tries, and the ledger of how they did."""

import csv
import io
import math
import random
from dataclasses import asdict
from itertools import chain, count
from typing import Any

from dist_rec.config import TuneConfig, shown
from dist_rec.config.composition import flatten, with_values
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepared import Sizes
from dist_rec.models import model_class
from dist_rec.storage.storage import Location

GridPoint = dict[str, Any]
_CLIMB_ROUNDS = 3


class Grid:
    """The values to search, each key's in order, and the choice of the point to try next."""

    def __init__(self, config: TuneConfig, sizes: Sizes) -> None:
        idle = {f"model.{key}" for key in model_class(config.name).idle_keys(config.model, sizes)}
        self.axes: dict[str, list[Any]] = {}
        for key, values in sorted(config.search.items()):
            if not isinstance(values, list) or not values:
                raise DistRecError(f"search.{key}={values}: must be a list of values, such as [1,2]")
            # Through the config, so that a bad value is refused now and 1 and 1.0 are one point.
            typed = [flatten(asdict(with_values(config, {key: value})))[key] for value in values]
            if key not in idle:
                self.axes[key] = list(dict.fromkeys(typed))
        own = flatten(asdict(config))
        self.first = {key: own[key] if own[key] in values else values[0] for key, values in self.axes.items()}
        self.size = math.prod(map(len, self.axes.values()))
        self.budget = min(self.size, config.trials or self.size)  # the trials to run
        self.climbs = config.sampler == "climb"
        self.seed = config.seed

    @property
    def most_at_once(self) -> int:
        """Climbing learns only from finished trials, so it keeps most of its budget back for later rounds."""
        if not self.climbs or self.budget == self.size:
            return self.budget
        return min(self.budget, max(2, math.ceil(self.budget / _CLIMB_ROUNDS)))

    def next_point(self, tried: list[GridPoint], finished: list[dict[str, Any]]) -> GridPoint:
        """The config's own values first. After that, when climbing, an untried neighbour of the best
        trial that still has one; otherwise a random point. The grid must not be used up."""
        rng = random.Random(f"{self.seed} {len(tried)}")
        leaders = [entry["values"] for entry in ranked(finished) if "score" in entry]
        centres = [*leaders, self.first] if self.climbs else []
        nearby = (point for centre in centres for point in self._neighbours(centre, tried, rng))
        anywhere = ({key: rng.choice(values) for key, values in self.axes.items()} for _ in count())
        return next(point for point in chain([self.first], nearby, anywhere) if point not in tried)

    def _neighbours(self, centre: GridPoint, tried: list[GridPoint], rng: random.Random) -> list[GridPoint]:
        """One step along one key, in a random order, but first to the values that no trial has had.

        A null is a derived value, and borders any.
        """
        points = []
        for key, values in self.axes.items():
            place = values.index(centre[key])
            steps = [rng.choice(values)] if centre[key] is None else values[max(0, place - 1) : place + 2]
            points += [centre | {key: value} for value in steps]
        known = {pair for point in tried for pair in point.items()}
        return sorted(rng.sample(points, len(points)), key=lambda point: len(known & point.items()))


class Ledger:
    """A JSON file for each trial. A rerun reads these, whatever became of Ray Tune's state."""

    def __init__(self, run: Location) -> None:
        self.run = run

    def folder(self, number: int) -> Location:
        return self.run / "trials" / f"{number:04d}"

    def write(self, entry: dict[str, Any]) -> None:
        """An entry has `trial` and `values` from the start, and a `status` once it is finished."""
        (self.folder(entry["trial"]) / "trial.json").write_json(entry)

    def read(self, number: int) -> dict[str, Any]:
        return (self.folder(number) / "trial.json").read_json()

    def entries(self) -> list[dict[str, Any]]:
        files = (child / "trial.json" for child in (self.run / "trials").children() if child.name.isdigit())
        return [file.read_json() for file in files if file.exists()]


def ranked(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Best first, failures last; a tie goes to the earlier trial."""
    return sorted(entries, key=lambda entry: (-entry.get("score", -math.inf), entry["trial"]))


def leaderboard(entries: list[dict[str, Any]]) -> list[list[Any]]:
    """A header and a row for each trial, best first."""
    entries = ranked(entries)
    keys = list(entries[0]["values"])
    rows = [
        [
            "trial",
            f"valid_{entries[0].get('goal', 'score')}",
            *keys,
            "best_epoch",
            "epochs",
            "seconds",
            "status",
        ]
    ]
    for entry in entries:
        score = f"{entry['score']:.4f}" if "score" in entry else ""
        progress = [entry.get(key, "") for key in ("best_epoch", "epochs", "seconds")]
        rows.append(
            [
                entry["trial"],
                score,
                *(shown(entry["values"][key]) for key in keys),
                *progress,
                entry["status"],
            ]
        )
    return rows


def write_csv(file: Location, rows: list[list[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    file.write_bytes(text.getvalue().encode())
