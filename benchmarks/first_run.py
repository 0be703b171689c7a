"""The README's `demo`, `train` and `report` after a fresh install, and once more, in two checkouts.

python -m benchmarks.first_run CHECKOUT

Each package is copied without its caches, so the first round compiles its modules and its kernels. Times are
wall-clock, on all cores.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from dist_rec.core.console import aligned

COMMANDS = (
    "demo",
    "train tafa_next data=demo_data/events.csv items=demo_data/catalogue.csv out=shop",
    "report run=shop",
)


def seconds(installed: Path, folder: Path) -> list[float]:
    folder.mkdir()
    environment = os.environ | {"PYTHONPATH": str(installed), "DIST_REC_STORAGE": str(folder / "storage")}
    for name in "NUMBA_CACHE_DIR", "PYTHONDONTWRITEBYTECODE":
        environment.pop(name, None)
    times = []
    for command in COMMANDS:
        start = perf_counter()
        words = [sys.executable, "-m", *f"dist_rec.{command}".split()]
        subprocess.run(words, cwd=folder, env=environment, check=True, capture_output=True)
        times.append(perf_counter() - start)
    return [*times, sum(times)]


def main(other: str) -> None:
    table = [["seconds", *(command.split()[0] for command in COMMANDS), "all"]]
    for side, checkout in ("the other", Path(other)), ("this", Path(__file__).parents[1]):
        with tempfile.TemporaryDirectory() as scratch:
            installed = Path(scratch, "installed")
            for part in "dist_rec", "configs":
                shutil.copytree(
                    checkout / part, installed / part, ignore=shutil.ignore_patterns("__pycache__")
                )
            for turn in "first", "again":
                times = seconds(installed, Path(scratch, turn))
                table.append([f"{side}, {turn}", *(f"{time:.1f}" for time in times)])
    print(aligned(table))


if __name__ == "__main__":
    main(*sys.argv[1:])
