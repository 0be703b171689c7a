"""An epoch in bf16 beside fp32, and the share of it that the loop waits for its next batch.

python -m benchmarks.precision MODEL data=SOURCE device=cuda

On a CPU no thread works ahead, so the share is that of building batches.
"""

import sys
from functools import partial
from time import perf_counter

from benchmarks.timing import compare, fresh_loop, seconds
from dist_rec.training.loop import Loop


def epoch(loop: Loop, waits: list[float]) -> None:
    loop.model.train()
    start = perf_counter()
    for step in loop.task.batches(0):
        waits.append(perf_counter() - start)
        loop.step(*step)
        start = perf_counter()


def main(model: str, *words: str) -> None:
    loops = {
        precision: fresh_loop(model, [*words, f"precision={precision}"]) for precision in ("fp32", "bf16")
    }
    compare(f"{model} epoch", {name: partial(epoch, loop, []) for name, loop in loops.items()}, rounds=3)
    for name, loop in loops.items():
        taken = seconds(partial(epoch, loop, waits := []))
        print(f"  {name}: {sum(waits) / taken:.1%} of the epoch is spent waiting for data")


if __name__ == "__main__":
    main(*sys.argv[1:])
