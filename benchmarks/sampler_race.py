"""The samplers of `tune` beside Optuna's TPE in Ray Tune, with equal budgets. It needs `pip install optuna`.

python -m benchmarks.sampler_race FOLDER

FOLDER holds the data of docs/results.md. Each grid is scored once on the validation rows, and the searches
are then replayed over those scores, two trials at a time. A search starts from the defaults, or from a
random point, which stands for data that the defaults do not suit.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import count, product
from pathlib import Path

import numpy as np
import optuna
import pyarrow.compute as pc
import pyarrow.parquet as pq
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from benchmarks.timing import fresh_task
from dist_rec.commands.command import model_command_config
from dist_rec.commands.tune.grid import Grid, GridPoint
from dist_rec.config import TuneConfig
from dist_rec.config.composition import with_values

Scores = dict[tuple, float]  # by a point's values, in the order of the grid's keys
Search = Callable[[Grid, Scores], list[GridPoint]]

BUDGETS = 6, 12, 24
SEEDS = 30
AT_ONCE = 2
# A model, a file, the most users to draw from it, and further keys.
RACES = [
    ("rp3beta", "reviews/ratebeer", 3000, ["positive_above=3.95"]),
    ("tifu_knn", "shop/retail", 600, []),
    ("personal_top", "shop/brands", 250, []),
    (
        "session_knn",
        "sessions/diginetica",
        3000,
        ["model.decay=0.7", "model.own_weight=3"],  # which leaves six keys of three values
    ),
]


def sample_users(file: Path, users: int, out: Path) -> Path:
    rows = pq.read_table(file)
    names = pc.unique(rows["user_id"])
    drawn = names.take(np.random.default_rng(0).permutation(len(names))[:users])
    pq.write_table(rows.filter(pc.is_in(rows["user_id"], drawn)), out)
    return out


def score_grid(model: str, words: list[str]) -> tuple[Grid, Scores]:
    task = fresh_task(model, words)
    grid = Grid(model_command_config(TuneConfig, [model, *words]), task.data.sizes)
    scores = {}
    for values in product(*grid.axes.values()):
        config = with_values(task.config, dict(zip(grid.axes, values, strict=True)))
        task.model = type(task.model)(config.model, task.data.sizes)
        task.model.fit(task.data, config.seed)
        scores[values] = task.validation()["score"]
    return grid, scores


def score_of(point: GridPoint, scores: Scores) -> float:
    return scores[tuple(point.values())]


def ours(grid: Grid, scores: Scores, climbs: bool) -> list[GridPoint]:
    grid.climbs = climbs
    entries: list[dict] = []
    for number in range(max(BUDGETS)):
        finished = entries[: max(0, number - AT_ONCE + 1)]
        point = grid.next_point([entry["values"] for entry in entries], finished)
        entries.append({"trial": number, "values": point, "score": score_of(point, scores)})
    return [entry["values"] for entry in entries]


def tpe(grid: Grid, scores: Scores, ordered: bool = True, **settings: int) -> list[GridPoint]:
    """A point that TPE asks for again costs it no trial. If `ordered`, it knows the values are ordered."""
    sizes = {key: len(values) for key, values in grid.axes.items()}
    space = {
        key: tune.randint(0, size) if ordered else tune.choice(range(size)) for key, size in sizes.items()
    }
    first = {key: values.index(grid.first[key]) for key, values in grid.axes.items()}
    sampler = optuna.samplers.TPESampler(seed=grid.seed, **settings)
    searcher = OptunaSearch(OptunaSearch.convert_search_space(space), "score", "max", [first], sampler)
    points: list[GridPoint] = []
    running: dict[str, GridPoint] = {}
    for name in map(str, count()):
        places = searcher.suggest(name)
        point = {key: values[places[key]] for key, values in grid.axes.items()}
        if point in running.values():
            searcher.on_trial_complete(name, error=True)
        elif point in points:
            searcher.on_trial_complete(name, {"score": score_of(point, scores)})
        else:
            points.append(point)
            running[name] = point
        if len(running) == AT_ONCE:
            oldest = next(iter(running))
            searcher.on_trial_complete(oldest, {"score": score_of(running.pop(oldest), scores)})
        if len(points) == max(BUDGETS):
            break
    return points


SEARCHES: dict[str, Search] = {
    "climb": partial(ours, climbs=True),
    "random": partial(ours, climbs=False),
    "TPE, as it comes": tpe,
    "TPE, tuned": partial(tpe, n_startup_trials=1),
}


def shortfalls(search: Search, grid: Grid, scores: Scores, from_defaults: bool, seeds: range) -> np.ndarray:
    """For each seed and number of trials: how far the best so far is below the grid's best, in percent."""
    found = []
    for seed in seeds:
        seeded = copy(grid)
        seeded.seed = seed
        if not from_defaults:
            rng = random.Random(seed)
            seeded.first = {key: rng.choice(values) for key, values in grid.axes.items()}
        found.append([score_of(point, scores) for point in search(seeded, scores)])
    return 100 * (1 - np.maximum.accumulate(found, axis=1) / max(scores.values()))


def race(title: str, grid: Grid, scores: Scores) -> None:
    for from_defaults in True, False:
        start = "the defaults" if from_defaults else "a random point"
        print(f"{title}, {grid.size} points, from {start}: % below the best after {(1, *BUDGETS)} trials")
        for name, search in SEARCHES.items():
            below = shortfalls(search, grid, scores, from_defaults, range(SEEDS))
            columns = [below[:, trials - 1] for trials in (1, *BUDGETS)]
            cells = [f"{column.mean():7.2f} ± {column.std() / SEEDS**0.5:.2f}" for column in columns]
            print(f"  {name:<18}", *cells, flush=True)


def main(folder: Path, scratch: Path) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for model, name, users, words in RACES:
        file = sample_users(folder / f"{name}.parquet", users, scratch / f"{model}.parquet")
        race(f"{model} on {name}", *score_grid(model, [f"data={file}", *words]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
