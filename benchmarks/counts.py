"""What `tafa_next`'s second stage costs to count, to add 2,000 rows to, and to ask for one user's candidates.

usage: python -m benchmarks.counts FOLDER ROWS ...      on generated logs of so many rows, with a catalogue
       python -m benchmarks.counts FOLDER ROWS.parquet [key=value ...]

The second form replays the last nine weeks of dated rows as updates, and compares with a full count.
Times are CPU seconds of one process. No model is trained.
"""

import shutil
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from benchmarks.generated import write_events, write_later_events
from benchmarks.timing import quietly
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.prepared import Prepared
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next import counting
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.counted_data import Change, CountedData
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.rows import RatingScale
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

WEEK = 7 * 86_400
SCALE = RatingScale(1, 4, 5)


def viewed(data: Prepared, users: np.ndarray | None = None) -> CountedData:
    shown = TrainingData.of(data, refit=True).with_whole_catalogue()
    spec = FeatureSpec.of(TafaNextConfig(), shown.sizes)
    if users is None:
        return CountedData.viewing(shown, spec)
    chosen = data.users_numbered(users[users < shown.sizes.all_users], HISTORY_COLUMNS)
    return CountedData.viewing(shown, spec, chosen=chosen)


def counted(data: Prepared, folder: Path) -> FeatureStore:
    shown = viewed(data)
    place = Location.of(folder)
    return counting.count_rows(counting.count_catalogue(shown, place), shown, SCALE, place)


def change_of(before: Prepared, after: Prepared) -> Change:
    return Change(*(viewed(data, after.changed_users()) for data in (before, after)))


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def megabytes_written(folder: Path) -> float:
    """A file that is shared with an earlier folder has several links."""
    files = (file.stat() for file in folder.rglob("*") if file.is_file())
    return sum(file.st_size for file in files if file.st_nlink == 1) / 1e6


def request_times(store: FeatureStore, data: CountedData) -> list[float]:
    """Return milliseconds: to load and answer once, then for each of 500 users, and for each again."""
    users = next(data.all_histories())
    with torch.device("meta"):
        model = TafaNext(TafaNextConfig(), data.sizes)
    model.statistics = type(model.statistics)()
    model.blend = torch.nn.Parameter(torch.ones(len(model.parts)))
    model.statistics.keep(popularity=torch.zeros(data.sizes.items), rating_scale=torch.tensor(SCALE))
    found = np.random.default_rng(0).zipf(1.2, (len(users), model.pool)) % data.sizes.items

    start = time.process_time()
    folders = {name: cast(StoredArrays, part).folder for name, part in store.parts.items()}
    model.set_signals({name: StoredArrays.open(folder).hold() for name, folder in folders.items()})
    generator = model.candidate_generator()

    def ask(user: int) -> float:
        own = users.take(np.array([user]))
        return timed(generator.by_counts, own, Ragged.from_arrays([found[user]]), own.items, None, 10)[1]

    ask(0)
    loading = time.process_time() - start
    medians = (np.median([*map(ask, range(min(500, len(users))))]) for _ in range(2))
    return [1e3 * float(seconds) for seconds in (loading, *medians)]


def costs(folder: Path, sizes: list[int]) -> None:
    later = Location.of(write_later_events(folder / "later.parquet", min(sizes)))
    for rows in [min(sizes), *sizes]:  # the first round loads the kernels
        catalogue = folder / f"items{rows}.parquet"
        events = write_events(folder / f"events{rows}", rows, catalogue=catalogue)
        prepared = folder / f"prepared{rows}"
        if not prepared.exists():
            quietly("prepare", f"data={events}", f"items={catalogue}", f"out={prepared}")
        before = Prepared.open(Location.of(prepared))
        after = add_rows(before, [later], Location.of(folder / f"added{rows}"))
        shutil.rmtree(work := folder / "work", ignore_errors=True)
        tracemalloc.start()
        store, full_seconds = timed(counted, before, work / "full")
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        size = megabytes_written(work / "full")
        change = change_of(before, after)
        store, seconds = timed(counting.add_rows, store, change, SCALE, Location.of(work / "added"))
        loading, first, again = request_times(store, viewed(after))
        print(
            f"{rows:>11,} rows, {viewed(before).sizes.items:,} items: "
            f"count {full_seconds:.1f} s, {peak:.0f} MB allocated, {size:.0f} MB written; "
            f"update {seconds:.2f} s, {megabytes_written(work / 'added'):.2f} MB; "
            f"load {loading:.0f} ms, request {first:.2f} ms, then {again:.2f} ms"
        )


def drift(folder: Path, file: Path, keys: list[str]) -> None:
    rows = pq.read_table(file)
    rows = rows.drop_columns([name for name in ("split", "text") if name in rows.column_names])
    weeks = np.ceil((rows["timestamp"].to_numpy() - pc.max(rows["timestamp"]).as_py()) / WEEK).clip(min=-9)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for week in range(10):
        pq.write_table(rows.filter(weeks == week - 9), folder / f"{week}.parquet")
    quietly("prepare", f"data={folder}/0.parquet", f"out={folder}/data0", *keys)
    data = Prepared.open(Location.of(folder / "data0"))
    store = stale = counted(data, folder / "counts0")
    counting.MOST_GROWTH = np.inf  # or a small table would soon be counted in full
    for week in range(1, 10):
        after = add_rows(data, [Location.of(folder / f"{week}.parquet")], Location.of(folder / f"data{week}"))
        added = counting.add_rows(store, change_of(data, after), SCALE, Location.of(folder / f"counts{week}"))
        assert added is not None
        store = added
        data = after
    full = counted(data, folder / "full")
    print(f"{(weeks > -9).mean():.1%} of the rows are new")
    for name, own in ("updated", store), ("not updated", stale):
        items = np.arange(len(own.parts["items"]["is_cold"]))
        for table in full.spec.tables:
            exact = full.table(table).matrix()
            found = own.table(table).matrix()
            found.resize(exact.shape)
            cosine = found.multiply(exact).sum() / np.sqrt(found.power(2).sum() * exact.power(2).sum())
            shared = exact.multiply(found > 0).sum() / exact.sum()
            print(f"{name}, {table}: cosine {cosine:.4f}, with {shared:.1%} of the weight of the full count")
        exact = full.items.derived(items)
        errors = np.abs(own.items.derived(items) - exact).mean(0) / exact.std(0).clip(min=1e-6)
        print(f"{name}, items' features: mean error in standard deviations", errors.round(3))


if __name__ == "__main__":
    if sys.argv[2].isdigit():
        costs(Path(sys.argv[1]), [int(rows) for rows in sys.argv[2:]])
    else:
        drift(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
