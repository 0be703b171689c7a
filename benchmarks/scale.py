"""How time and memory grow with the data, on generated reviews of 60 words.

python -m benchmarks.scale FOLDER [ROWS ...] [key=value ...]

For each size, by default 1 and 10 million rows: `prepare`, 200 steps of `tafa_rank`, and an export for
20,000 users. Each runs in a process of its own, so that its peak memory is its own. FOLDER needs 40 GB.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
from itertools import islice
from pathlib import Path
from time import perf_counter

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.generated import write_reviews
from dist_rec.cli import main as command
from dist_rec.console import aligned
from dist_rec.io.storage import Location
from dist_rec.io.versions import current_version

STEPS, USERS = 200, 20_000


def peak_gb() -> float:
    """The highest resident memory since the last call."""
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def prepare(folder: Path, words: list[str]) -> dict[str, float]:
    start = perf_counter()
    assert command(["prepare", f"data={folder / 'raw'}", f"out={folder / 'prepared'}", "vectors=none"]) == 0
    return {"prepare, s": perf_counter() - start, "prepare, peak GB": peak_gb()}


def train(folder: Path, words: list[str]) -> dict[str, float]:
    from benchmarks.timing import fresh_loop, synchronise
    from dist_rec.training.saving import save_bundle

    start = perf_counter()
    loop = fresh_loop("tafa_rank", [f"data={folder / 'prepared'}", *words])
    found = {"users": loop.model.sizes.all_users, "items": loop.model.sizes.items}
    found |= {"statistics before training, s": perf_counter() - start, "statistics, peak GB": peak_gb()}
    times, rows, start = [], [], perf_counter()
    for batch, count in islice(loop.task.batches(0), STEPS):
        loop.step(batch, count)
        synchronise()
        times.append(-start + (start := perf_counter()))
        rows.append(len(batch.users.rows.numbers))
    held = [loop.model.tensors(), loop.optimizer.moments, loop.row_optimizer.moments, loop.average.tensors()]
    model, peak = sum(value.nbytes for tensors in held for value in tensors.values()) / 1e9, peak_gb()
    found |= {"a step, ms": 1000 * statistics.mean(times), "item rows in a step": statistics.mean(rows)}
    found |= {"model and optimiser, GB": model, "steps, peak GB beyond those": peak - model}
    task, start = loop.task, perf_counter()
    del loop, held
    task.model.eval()
    save_bundle(task, Location.of(folder / "model"))
    return found | {"saving the model, s": perf_counter() - start}


def export(folder: Path, words: list[str]) -> dict[str, float]:
    files = Path(current_version(Location.of(folder / "model")).folder.uri)
    ids = pq.read_table(files / "users", columns=["user_id"])
    pq.write_table(pa.table({"user_id": ids["user_id"][:USERS]}), folder / "users.parquet")
    start = perf_counter()
    keys = [f"run={folder / 'model'}", f"users={folder / 'users.parquet'}", f"out={folder / 'top.parquet'}"]
    assert command(["export", *keys, *(word for word in words if word.startswith("device="))]) == 0
    matrix = (files / "items.parquet").stat().st_size / 1e9
    return {
        "export, s": perf_counter() - start,
        "item matrix, GB": matrix,
        "export, peak GB beyond it": peak_gb() - matrix,
    }


def main(folder: str, *rest: str) -> None:
    phases, words = (
        {"prepare": prepare, "train": train, "export": export},
        [word for word in rest if "=" in word],
    )
    if rest and rest[0] in phases:
        (Path(folder) / f"{rest[0]}.json").write_text(json.dumps(phases[rest[0]](Path(folder), words)))
        return
    sizes, columns = [int(word) for word in rest if "=" not in word] or [10**6, 10**7], []
    for rows in sizes:
        here = write_reviews(Path(folder) / str(rows) / "raw", rows).parent
        shutil.rmtree(here / "prepared", ignore_errors=True)
        columns.append({})
        for phase in phases:
            subprocess.run([sys.executable, "-m", "benchmarks.scale", here, phase, *words], check=True)
            columns[-1] |= json.loads((here / f"{phase}.json").read_text())
    table = [
        [name, *(f"{c[name]:,.2f}" for c in columns), f"{columns[-1][name] / columns[0][name]:.1f}"]
        for name in columns[0]
    ]
    print(aligned([["rows", *(f"{rows:,}" for rows in sizes), "growth"], *table]))


if __name__ == "__main__":
    main(*sys.argv[1:])
