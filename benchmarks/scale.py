"""How time and memory grow with the data, on generated reviews of 60 words.

python -m benchmarks.scale FOLDER [ROWS ...] [PHASE ...] [steps=200] [key=value ...]

For each size, by default 1 and 10 million rows, it runs the named phases, or else all: `prepare`, `train`
(`tafa_rank`'s statistics and some steps), `save` (which repeats `train` first) and `export` (for 20,000
users). A phase uses what earlier commands left in FOLDER, which needs 40 GB. Each runs in a process of its
own, so that its peak memory is its own. Times are CPU seconds, of all threads.
"""

import multiprocessing
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from time import process_time

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.generated import write_reviews
from dist_rec.commands.main import main as command
from dist_rec.core.console import aligned
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import current_version

PHASES = "prepare", "train", "save", "export"
STEPS, USERS = 200, 20_000
Figures = dict[str, float]


def peak_gb() -> float:
    """The highest resident memory since the last call."""
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def prepare(folder: Path) -> Figures:
    shutil.rmtree(folder / "prepared", ignore_errors=True)
    start = process_time()
    assert command(["prepare", f"data={folder / 'raw'}", f"out={folder / 'prepared'}", "vectors=none"]) == 0
    return {"prepare, s": process_time() - start, "prepare, peak GB": peak_gb()}


def train(folder: Path, keys: list[str], steps: int, saves: bool) -> Figures:
    # Imported here, since torch would add to the peak of `prepare`, which does without it.
    from benchmarks.timing import fresh_task, loop_of, synchronise
    from dist_rec.training.saving import save_bundle

    start = process_time()
    task = fresh_task("tafa_rank", [f"data={folder / 'prepared'}", *keys])
    items = task.model.sizes.items
    found: Figures = {"users": task.model.sizes.all_users, "items": items}
    found |= {"statistics, s": process_time() - start, "statistics, peak GB": peak_gb()}
    loop, start = loop_of(task), process_time()
    next(task.batches(0))
    found |= {"loading the share, s": process_time() - start}
    rows, start = [], process_time()
    for batch, count in islice(task.batches(0), steps):
        loop.step(batch, count)
        numbers = batch.users.rows.numbers
        rows.append(items if isinstance(numbers, slice) else len(numbers))
    synchronise()
    found |= {"users in a step": count, "a step, ms": 1000 * (process_time() - start) / len(rows)}
    found |= {"item rows in a step": sum(rows) / len(rows)}
    held = [task.model.tensors(), loop.optimizer.moments, loop.row_optimizer.moments, loop.average.tensors()]
    sizes = [(value.shape[:1], value.nbytes) for tensors in held for value in tensors.values()]
    found |= {"an item, bytes": sum(size for height, size in sizes if height == (items,)) / items}
    found |= {"model, optimiser and average, GB": sum(size for _, size in sizes) / 1e9}
    found |= {"loading and steps, peak GB": peak_gb()}
    if saves:
        del loop, held
        start = process_time()
        task.model.eval()
        save_bundle(task, Location.of(folder / "model"))
        found |= {"saving the model, s": process_time() - start, "saving, peak GB": peak_gb()}
    return found


def export(folder: Path, keys: list[str]) -> Figures:
    files = Path(current_version(Location.of(folder / "model")).folder.uri)
    ids = pq.read_table(files / "users", columns=["user_id"])
    pq.write_table(pa.table({"user_id": ids["user_id"][:USERS]}), folder / "users.parquet")
    start = process_time()
    paths = [f"run={folder / 'model'}", f"users={folder / 'users.parquet'}", f"out={folder / 'top.parquet'}"]
    assert command(["export", *paths, *(key for key in keys if key.startswith("device="))]) == 0
    matrix = sum(file.stat().st_size for file in (files / "items").iterdir()) / 1e9
    return {
        "export, s": process_time() - start,
        "item matrix, GB": matrix,
        "export, peak GB beyond it": peak_gb() - matrix,
    }


def measured(folder: Path, rows: int, phases: list[str], keys: list[str], steps: int) -> Figures:
    found: Figures = {}
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as processes:
        if "prepare" in phases:
            write_reviews(folder / "raw", rows)
            found |= processes.submit(prepare, folder).result()
        if "train" in phases or "save" in phases:
            found |= processes.submit(train, folder, keys, steps, "save" in phases).result()
        if "export" in phases:
            found |= processes.submit(export, folder, keys).result()
    return found


def main(folder: str, *words: str) -> None:
    phases = [word for word in words if word in PHASES] or list(PHASES)
    sizes = [int(word) for word in words if "=" not in word and word not in PHASES] or [10**6, 10**7]
    steps = next((int(word.removeprefix("steps=")) for word in words if word.startswith("steps=")), STEPS)
    keys = [word for word in words if "=" in word and not word.startswith("steps=")]
    columns = [measured(Path(folder) / str(rows), rows, phases, keys, steps) for rows in sizes]
    table = [[name, *(f"{column[name]:,.2f}" for column in columns)] for name in columns[0]]
    print(aligned([["rows", *(f"{rows:,}" for rows in sizes)], *table]))


if __name__ == "__main__":
    main(*sys.argv[1:])
