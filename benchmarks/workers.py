"""Training steps on two one-core workers beside one.

python -m benchmarks.workers MODEL data=SOURCE [key=value ...]

The workers run the product's loop over gloo. Ray would only start them, so it is left out.
"""

import sys
import tempfile
from itertools import count, islice
from time import perf_counter

import torch
import torch.distributed as dist

from benchmarks.timing import fresh_loop
from dist_rec.parallel.world import World
from dist_rec.training.loop import Loop

STEPS = 20


def batches(loop: Loop, steps: int) -> list:
    return list(islice((batch for epoch in count() for batch in loop.task.batches(epoch)), steps))


def users_a_second(loop: Loop) -> float:
    """The better of two rounds, building the batches included."""
    rates = []
    for _ in range(2):
        loop.world.barrier()
        start, steps = perf_counter(), batches(loop, STEPS)
        for step in steps:
            loop.step(*step)
        rates.append(sum(users for _, users in steps) / (perf_counter() - start))
    return max(rates)


def rank_main(rank: int, model: str, words: list[str], folder: str, alone: float, size: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    for name, batch_size in ("the same batch shared", size), ("that batch each", 2 * size):
        loop = fresh_loop(model, [*words, f"batch_size={batch_size}"], World.current(torch.device("cpu")))
        if (rate := users_a_second(loop)) and rank == 0:
            print(f"  two, {name:<23}{rate:8.0f} users/s  {rate / alone:5.2f} times", flush=True)
    dist.destroy_process_group()


def main(model: str, *words: str) -> None:
    torch.set_num_threads(1)
    loop = fresh_loop(model, [*words, "device=cpu"])
    alone, size = users_a_second(loop), loop.config.batch_size
    print(f"{model} training steps of {size} users\n  {'one worker':<28}{alone:8.0f} users/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (model, [*words, "device=cpu"], folder, alone, size), nprocs=2)


if __name__ == "__main__":
    main(*sys.argv[1:])
