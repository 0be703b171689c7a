"""The grid points that `tune` tries, and the ledger of how they did."""

import csv
import io
import math
import random
from dataclasses import asdict
from typing import Any

from dist_rec.composition import flatten, with_values
from dist_rec.config import TuneConfig, shown
from dist_rec.data.prepared import Sizes
from dist_rec.errors import DistRecError
from dist_rec.models import model_class
from dist_rec.storage import Location

Point = dict[str, Any]


def grid_points(config: TuneConfig, sizes: Sizes) -> list[Point]:
    """The config's own values, then the grid in a seeded order. More `trials` only extend the list."""
    idle = {f"model.{key}" for key in model_class(config.name).idle_keys(config.model, sizes)}
    grid = {}
    for key, values in sorted(config.search.items()):
        if not isinstance(values, list) or not values:
            raise DistRecError(f"search.{key}={values}: must be a list of values, such as [1,2]")
        # Through the config, so that a bad value is refused now and 1 and 1.0 are one point.
        typed = [flatten(asdict(with_values(config, {key: value})))[key] for value in values]
        if key not in idle:
            grid[key] = list(dict.fromkeys(typed))
    own = flatten(asdict(config))
    first = {key: own[key] if own[key] in values else values[0] for key, values in grid.items()}
    size = math.prod(map(len, grid.values()))
    rng, points = random.Random(config.seed), {tuple(first.values()): first}
    while len(points) < min(size, config.trials or size):
        point = {key: rng.choice(values) for key, values in grid.items()}
        points.setdefault(tuple(point.values()), point)
    return list(points.values())


class Ledger:
    """One JSON file for each finished trial. A rerun skips those, whatever became of Ray Tune's state."""

    def __init__(self, run: Location) -> None:
        self.run = run

    def folder(self, number: int) -> Location:
        return self.run / "trials" / f"{number:04d}"

    def write(self, entry: dict[str, Any]) -> None:
        (self.folder(entry["trial"]) / "trial.json").write_json(entry)

    def read(self, number: int) -> dict[str, Any] | None:
        file = self.folder(number) / "trial.json"
        return file.read_json() if file.exists() else None

    def entries(self) -> list[dict[str, Any]]:
        numbers = [int(child.name) for child in (self.run / "trials").children() if child.name.isdigit()]
        return [entry for entry in map(self.read, numbers) if entry]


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
