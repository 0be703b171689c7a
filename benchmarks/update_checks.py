"""Whether real days pass as updates, and damaged copies of them do not.

usage: python -m benchmarks.update_checks FOLDER MODEL ROWS.parquet UPDATES DAYS EVERY [key=value ...]

The rows have times in seconds. The last UPDATES periods of DAYS days that have rows are given as updates to a
model of the rows before them. Before each EVERY-th, each damaged form of it is given to a copy of the run.
"""

import hashlib
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dist_rec
from benchmarks.timing import quietly
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location

DAY = 86_400
YEAR_2100 = 4_102_444_800


def damaged_forms(rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
    rng = np.random.default_rng(0)

    def replaced(column: str, values: object, table: pa.Table = rows) -> pa.Table:
        return table.drop_columns(column).append_column(column, pa.array(values))

    def rewritten(column: str, change: Callable[[str], str]) -> pa.Table:
        return replaced(column, [change(name) for name in rows[column].to_pylist()])

    items = rows["item_id"].to_numpy()
    times = rows["timestamp"].to_numpy()
    yield "items with a prefix", rewritten("item_id", lambda name: f"SKU-{name}")
    yield (
        "a third of the items with a prefix",
        rewritten("item_id", lambda name: "EU_" * (name[-1] in "123") + name),
    )
    yield "users with a suffix", rewritten("user_id", lambda name: f"{name}@shop")
    yield "hashed items", rewritten("item_id", lambda name: hashlib.md5(name.encode()).hexdigest())
    yield "ids in the other case", rewritten("item_id", str.swapcase)
    yield "padded items", rewritten("item_id", lambda name: name.zfill(8) if name.isdigit() else name)
    yield "users as 100.0", rewritten("user_id", lambda name: f"{name}.0" if name.isdigit() else name)
    yield "swapped ids", rows.rename_columns({"user_id": "item_id", "item_id": "user_id"})
    yield "shuffled items", replaced("item_id", rng.permutation(items))
    yield "items sorted alone", replaced("item_id", np.sort(items))
    yield "times in days", replaced("timestamp", times // DAY)
    yield "times in minutes", replaced("timestamp", times // 60)
    yield "a row from 2100", replaced("timestamp", np.append(times[1:], YEAR_2100))
    for column in "timestamp", "rating", "event":
        if column in rows.column_names:
            yield f"no {column} column", rows.drop_columns(column)
    if "rating" in rows.column_names:
        ratings = rows["rating"].to_numpy()
        yield "ratings of 0 and 1", replaced("rating", (ratings > np.median(ratings)).astype(int))
        yield "ratings doubled", replaced("rating", ratings * 2)


def launch(rows: pa.Table) -> pa.Table:
    """Return the rows, and as many generated ones of the same users and 300 new items."""
    numbers = np.random.default_rng(0).integers(300, size=len(rows))
    new = pa.array([f"new-{number}" for number in numbers], rows["item_id"].type)
    place = rows.column_names.index("item_id")
    return pa.concat_tables([rows, rows.set_column(place, rows.field(place), new)])


def update(run: Path, rows: pa.Table) -> tuple[int, int] | None:
    """Return the new version's numbers of users and items, or None if the rows are refused."""
    pq.write_table(rows, file := run.parent / "update.parquet")
    with (run.parent / "log.txt").open("a") as log, redirect_stderr(log):
        try:
            dist_rec.load(run).update(file)
        except dist_rec.DistRecError as error:
            print(f"refused: {error}", file=log)
            return None
    sizes = Bundle.open(Location.of(run)).sizes
    return sizes.all_users, sizes.items


def on_a_copy(run: Path, rows: pa.Table) -> tuple[int, int] | None:
    shutil.rmtree(copy := run.parent / "copy", ignore_errors=True)
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints"))
    return update(copy, rows)


def main(folder: Path, model: str, file: str, updates: int, days: int, every: int, words: list[str]) -> None:
    rows = pq.read_table(file)
    rows = rows.select([name for name in rows.column_names if name != "split"])
    periods = rows["timestamp"].to_numpy() // (days * DAY)
    replayed = np.unique(periods)[-updates:]
    folder.mkdir(parents=True)
    pq.write_table(rows.filter(periods < replayed[0]), earlier := folder / "earlier.parquet")
    quietly("train", model, f"data={earlier}", f"out={(run := folder / 'run')}", *words)
    outcomes = defaultdict[str, Counter[str]](Counter)
    for number, period in enumerate(replayed):
        real = rows.filter(periods == period)
        tried = {}
        if number % every == 0:
            for name, form in damaged_forms(real):
                if not form.select(real.column_names if form.num_columns == real.num_columns else []).equals(
                    real
                ):
                    tried[name] = on_a_copy(run, form)
            outcomes["with a launch"]["accepted" if on_a_copy(run, launch(real)) else "REFUSED"] += 1
        sizes = update(run, real)
        outcomes["real"]["accepted" if sizes else "REFUSED"] += 1
        for name, found in tried.items():
            is_matched = found == sizes and name.startswith(("ids in", "padded", "users as"))
            outcomes[name]["refused" if found is None else "matched" if is_matched else "ACCEPTED"] += 1
    for name, counts in outcomes.items():
        print(f"{name:36}", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


if __name__ == "__main__":
    updates, days, every = map(int, sys.argv[4:7])
    main(Path(sys.argv[1]).resolve(), sys.argv[2], sys.argv[3], updates, days, every, sys.argv[7:])
