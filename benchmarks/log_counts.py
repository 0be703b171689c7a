"""What it costs to count habits, votes, baskets and lifts, to add 2,000 rows to them, and to call them.

usage: python -m benchmarks.log_counts FOLDER ROWS [RANKS]

The log is generated, with repeats, about four baskets a user, and a profile of two columns. The seconds are
the processor's, on the busiest rank. The memory is how far a rank's rose above its start, on Linux.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import process_time
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

from benchmarks.generated import taste_of, write_events, write_later_events
from benchmarks.timing import quietly
from dist_rec import load
from dist_rec.api.items import ItemRecommender
from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.worker import new_task
from dist_rec.config import TrainConfig
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.counted_data import Change, CountedData
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.log_counts import add_logs, count_logs
from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location
from dist_rec.storage.temporary import temporary_folder
from dist_rec.training.basket_fit import save_baskets
from dist_rec.training.increment import Increment
from dist_rec.training.saving import save_bundle

T = TypeVar("T")
_SMALLEST_LOG = 100_000
_SEASON = 90 * 86_400


def with_baskets(rows: pa.Table) -> pa.Table:
    """Give a user's rows of one season the time of the last."""
    seasons = rows.append_column("season", pa.array(rows["timestamp"].to_numpy() // _SEASON))
    ends = seasons.group_by(["user_id", "season"]).aggregate([("timestamp", "max")])
    joined = seasons.join(ends, ["user_id", "season"], use_threads=False)
    return joined.select(["user_id", "item_id", "timestamp_max"]).rename_columns(rows.column_names)


def prepare(folder: Path, rows: int) -> None:
    log = with_baskets(pq.read_table(write_events(folder / "events", rows, repeats=0.3)))
    pq.write_table(log, folder / "log.parquet")
    ids = pc.unique(log["user_id"])
    tastes = np.array([taste_of(one) for one in ids.to_pylist()])
    profiles = {
        "user_id": ids,
        "region": (tastes % 50).astype(str),
        "plan": np.array(["a", "b", "c"])[tastes % 3],
    }
    pq.write_table(pa.table(profiles), folder / "profiles.parquet")
    files = f"data={folder}/log.parquet", f"profiles={folder}/profiles.parquet"
    quietly("prepare", *files, "vectors=none", f"out={folder}/before")
    later = write_later_events(folder / "later.parquet", _SMALLEST_LOG)
    pq.write_table(with_baskets(pq.read_table(later)), later)
    add_rows(
        Prepared.open(Location.of(folder / "before")), [Location.of(later)], Location.of(folder / "after")
    )


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measured(name: str, work: Callable[[], T], folder: Location, world: World) -> T:
    Path("/proc/self/clear_refs").write_text("5")  # it resets the peak
    held = peak_bytes()
    start = process_time()
    result = work()
    seconds, peaks = np.array(world.gather((process_time() - start, peak_bytes() - held))).T
    stats = [file.stat() for file in Path(folder.uri).rglob("*") if file.is_file()]
    written = sum(stat.st_size for stat in stats if stat.st_nlink == 1)
    if world.leads:
        costs = f"{seconds.max():6.2f} s, {seconds.max() / seconds.sum():4.0%} of all ranks'"
        print(f"{name:<32}{costs}, {peaks.max() / 1e6:6.0f} MB held, {written / 1e6:7.2f} MB written")
    return result


def time_calls(folder: Location) -> None:
    model = load(folder.uri, device="cpu")
    assert isinstance(model, ItemRecommender)
    calls: dict[str, Callable[[int], object]] = {
        "complete": lambda n: model.complete([f"item-{n + 100 * line}" for line in range(3)], f"user-{n}"),
        "profile": lambda n: model.recommend_new([], profile={"region": str(n % 50), "plan": "a"}),
    }
    for name, call in calls.items():
        ends = [process_time()]
        for number in range(300):
            call(number)
            ends.append(process_time())
        seconds = 1000 * np.diff(ends)
        print(f"{name:<32}{seconds[0]:.0f} ms at first, then {np.median(seconds):.2f} ms")


def main(rank: int, ranks: int, folder: Path, scratch: str) -> None:
    torch.set_num_threads(1)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{scratch}/rendezvous", rank=rank, world_size=ranks)
    world = World.current(torch.device("cpu"))
    out = Location.of(scratch)
    config = model_command_config(TrainConfig, ["popular"])
    first, second = (
        new_task(config, Prepared.open(Location.of(folder / name)), world, refit=True)
        for name in ("before", "after")
    )
    first.scratch = out / "scratch"
    measured("baskets", lambda: save_baskets(first, out / "baskets"), out / "baskets", world)
    first.model.fit(first.data, 0)
    save_bundle(first, out / "model")
    second.increment = increment = Increment(
        Bundle.open(out / "model"), first.data, second.data, second.data.changed_users()
    )
    measured("  2,000 more rows", lambda: save_baskets(second, out / "added"), out / "added", world)

    spec = FeatureSpec.of(TafaNextConfig(), first.data.sizes)
    before, after = (CountedData.viewing(task.data, spec, world=world) for task in (first, second))
    timeline = before.timeline()
    logs = out / "logs"
    earlier = measured("habits, votes and lifts", lambda: count_logs(before, timeline, logs), logs, world)
    users = increment.own_users(world)
    change = Change(
        replace(before, chosen=increment.rows_before(users, HISTORY_COLUMNS)),
        replace(after, chosen=increment.rows_after(users, HISTORY_COLUMNS)),
    )
    timeline = timeline.advanced(*(data.large_histories() for data in change), world.gather)
    measured(
        "  2,000 more rows", lambda: add_logs(earlier, change, timeline, out / "more"), out / "more", world
    )
    if world.leads:
        time_calls(out / "model")
    world.barrier()


if __name__ == "__main__":
    ranks = int(sys.argv[3]) if len(sys.argv) > 3 else 1
    folder = Path(sys.argv[1]) / sys.argv[2]
    if not (folder / "after").exists():
        prepare(folder, int(sys.argv[2]))
    with temporary_folder() as scratch:
        torch.multiprocessing.spawn(main, (ranks, folder, str(scratch)), nprocs=ranks)
