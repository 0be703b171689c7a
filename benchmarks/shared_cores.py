"""Training steps alone on the cores, and beside busy processes.

python -m benchmarks.shared_cores MODEL data=SOURCE [key=value ...]

Each setting runs in a process of its own, since OpenMP reads it as it loads. Times are wall-clock.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from time import perf_counter

STEPS = 8
ROUNDS = 3
SETTINGS = {"OpenMP's own spin": {"GOMP_SPINCOUNT": "300000", "OPENBLAS_THREAD_TIMEOUT": "26"}, "ours": {}}


def measure(model: str, *words: str) -> None:
    from benchmarks.timing import fresh_loop
    from benchmarks.workers import batches
    from dist_rec.core.cores import usable_cores

    loop = fresh_loop(model, [*words, "device=cpu"])
    steps = batches(loop, STEPS)

    def seconds() -> float:
        start = perf_counter()
        for step in steps:
            loop.step(*step)
        return perf_counter() - start

    with ExitStack() as rivals:
        alone = min(seconds() for _ in range(ROUNDS + 1))
        for _ in range(usable_cores()):
            rival = rivals.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            rivals.callback(rival.kill)
        shared = sum(seconds() for _ in range(ROUNDS)) / ROUNDS  # it varies with where the threads land
    print(f"{alone:6.2f} s alone, {shared:6.2f} s shared, {shared / alone:5.1f} times as long")


def main(model: str, *words: str) -> None:
    print(f"{STEPS} training steps of {model}, alone and beside a busy process for each core")
    chosen = "GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OPENBLAS_THREAD_TIMEOUT"
    unset = {name: value for name, value in os.environ.items() if name not in chosen}
    for name, variables in SETTINGS.items():
        code = "import dist_rec, sys, benchmarks.shared_cores as own; own.measure(*sys.argv[1:])"
        command = [sys.executable, "-c", code, model, *words]
        print(f"  {name:<34}{subprocess.check_output(command, env=unset | variables, text=True)}", end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
