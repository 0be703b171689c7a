"""Training steps on two one-core workers beside one, and a projection to 8 and 64 GPUs.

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
from dist_rec.console import aligned
from dist_rec.models.layers.rows import sparse_tables
from dist_rec.training.loop import Loop
from dist_rec.training.world import World

STEPS = 20
# Assumed, not measured: a GPU against one core, and the 40 Gbit/s between the nodes of cluster/aws.yaml.
GPU_SPEEDUP, LINK_BYTES_A_SECOND, HOP_SECONDS = 50, 5e9, 30e-6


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


def project(loop: Loop, step_seconds: float) -> None:
    """Each GPU takes one worker's batch. A ring all-reduce sends the bytes about twice, in 2 (n - 1) hops."""
    start, drawn = perf_counter(), [batch for batch, _ in batches(loop, 64)]
    host = (perf_counter() - start) / len(drawn)
    compute = (step_seconds - host) / GPU_SPEEDUP
    dense = sum(weight.nbytes for weight in loop.model.parameters() if weight.requires_grad)
    row_bytes = sum(table.weight[0].nbytes for table in sparse_tables(loop.model).values())
    rows = [["GPUs", "MB a step", "host ms", "GPU ms", "exchange ms", "users/s", "bound by"]]
    for gpus in 1, 8, 64:
        # All ranks draw one batch's negatives; each adds the items of its own users.
        own = [
            part
            for batch in drawn[:gpus]
            if row_bytes
            for part in (batch.rows[batch.visible.items], batch.rows[batch.targets.items.items])
        ]
        size = dense + (row_bytes and row_bytes * len(torch.cat([drawn[0].rows, *own]).unique()))
        exchange = 2 * (gpus - 1) * (size / gpus / LINK_BYTES_A_SECOND + HOP_SECONDS)
        costs = {"building batches": host, "the GPU": compute, "the exchange": exchange}
        rate = gpus * loop.config.batch_size / max(host, compute + exchange)
        rows.append(
            [
                gpus,
                f"{size / 1e6:.1f}",
                *(f"{1000 * c:.1f}" for c in costs.values()),
                f"{rate:,.0f}",
                max(costs, key=costs.get),
            ]
        )
    print(f"a projection, from a step of {1000 * step_seconds:.0f} ms on one core\n{aligned(rows)}")


def main(model: str, *words: str) -> None:
    torch.set_num_threads(1)
    loop = fresh_loop(model, [*words, "device=cpu"])
    alone, size = users_a_second(loop), loop.config.batch_size
    print(f"{model} training steps of {size} users\n  {'one worker':<28}{alone:8.0f} users/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (model, [*words, "device=cpu"], folder, alone, size), nprocs=2)
    project(loop, loop.task.training.total / loop.task.steps / alone)


if __name__ == "__main__":
    main(*sys.argv[1:])
