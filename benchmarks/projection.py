"""A projection of whole `tafa_next` runs on 1, 8 and 64 H100s. On a real device it measures them instead.

../shared/bin/pretend-gpu python -m benchmarks.projection FOLDER [ROWS ...] [KEY=value ...] [parts] [one]
python -m benchmarks.projection FOLDER [ROWS ...] [epochs=28]

The sizes are 10 and 100 million generated rows by default, with a tenth as many users and items. To project,
it runs the product on a small form of that data, on one rank and on two, and scales each part's cost by the
law in run_parts.py. Steps and a search's tiles are counted at their true size. `parts` also lists the largest
parts, and `one` leaves out more GPUs than one.
FOLDER keeps the data, and the counts of each form in JSON: delete those when the code has changed.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import asdict, astuple, replace
from functools import cache
from importlib.util import find_spec
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean, median
from time import thread_time
from typing import Any
from unittest.mock import patch
from zlib import crc32

import torch
import torch.distributed as dist

from benchmarks.generated import write_reviews
from benchmarks.metering import Assumptions, Cost, CountingMeter, Meter, OnThisThread, SkippingLargeOperators
from benchmarks.run_parts import (
    CALLERS,
    MAKING_A_STEP,
    PHASES,
    SAVED_APART,
    SCANNING,
    SEARCH,
    STEP,
    WRITES,
    Part,
)
from benchmarks.run_shape import SMALL_SAMPLE, Shape, shape_of, small_samples
from benchmarks.timing import Silent, fresh_loop, quietly
from dist_rec.commands.command import model_command_config
from dist_rec.commands.train import worker
from dist_rec.config import TrainConfig
from dist_rec.core import threads
from dist_rec.core.console import aligned
from dist_rec.data.prepared import Prepared
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next import candidates
from dist_rec.parallel import background
from dist_rec.parallel.world import World
from dist_rec.search.selection import Exclusions
from dist_rec.search.torch_index import _BLOCK_QUERIES, TorchIndex
from dist_rec.storage.storage import MANIFEST, Location
from dist_rec.training import checkpoint_writer
from dist_rec.training.loop import Loop

GPUS = 1, 8, 64
WARMING_ROWS, SMALL_ROWS = 5000, 200_000
TRAINING_SHARE = 0.8  # the small form's is less, since more of its pairs repeat
STEP_ROWS, STEP_WORDS = 2_000_000, 2  # a step's rows must not exhaust the items
PARTS = [(phase, function) for phase, laws in PHASES.items() for function in laws]
TILE = "validation", SEARCH
Costs = dict[Part, Cost]
METHOD = """\
All train for the same epochs, each validation finds a new best, and the refit takes a quarter.
A refit's step costs what a training's does. The index is measured at every length of shortlist.
An operator takes the longer of its memory traffic, with each tensor touched once, and its products.
The host is a core of this machine. Storage costs only that core's time. `prepare` has already run.
The host and the GPU overlap only in steps, in a search's tiles, in streamed loading, in checkpoint writes,
in counting, and in writing the vectors and the weights. Those threads do not slow each other.
Exchanges overlap nothing and do not count as busy. Two ranks stand for any number, and none lags."""


def prepared(folder: Path, rows: int, words: int = 60) -> Path:
    here = folder / (str(rows) if words == 60 else f"{rows}-of-{words}-words")
    if not (here / "prepared" / MANIFEST).exists():
        raw = write_reviews(here / "raw", rows, words)
        quietly("prepare", f"data={raw}", f"out={here / 'prepared'}", "vectors=none")
    return here / "prepared"


def config_of(*keys: str) -> TrainConfig:
    return model_command_config(TrainConfig, ["tafa_next", "patience=null", *keys])


def run_whole(data: str, keys: list[str], scratch: str, world: World) -> None:
    run = Location.of(scratch)
    if world.leads:
        (run / MANIFEST).write_json({})
    world.barrier()
    worker.fit_and_save(config_of(*keys), Prepared.open(Location.of(data)), run, world, Silent())


def rank_main(rank: int, ranks: int, scratch: str, work: Callable[..., Any], *arguments: Any) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    if ranks > 1:
        dist.init_process_group("nccl", f"file://{scratch}/rendezvous", rank=rank, world_size=ranks)
    costs = work(World.current(device), scratch, *arguments)
    if rank == 0:
        Path(scratch, "costs.json").write_text(json.dumps([astuple(costs[part]) for part in PARTS]))
    if ranks > 1:
        dist.destroy_process_group()


def on_ranks(folder: Path, ranks: int, work: Callable[..., Any], *arguments: Any) -> list[list[float]]:
    """The first rank's cost of each part."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        torch.multiprocessing.spawn(rank_main, (ranks, scratch, work, *arguments), nprocs=ranks)
        return json.loads(Path(scratch, "costs.json").read_text())


def counted(folder: Path, ranks: int, work: Callable[..., Any], assumed: Assumptions, *words: Any) -> Costs:
    # These assumptions enter only after the counting.
    later = (
        "epochs",
        "launch_us",
        "node_gpus",
        "in_node_gb_s",
        "between_nodes_gb_s",
        "collective_us",
        "start_s",
        "ray_start_s",
    )
    key = repr((ranks, replace(assumed, **dict.fromkeys(later, 0)), words))
    file = folder / f"{work.__name__}-{crc32(key.encode()):08x}.json"
    if not file.exists():
        file.write_text(json.dumps(on_ranks(folder, ranks, work, assumed, *words)))
    return {part: Cost(*cost) for part, cost in zip(PARTS, json.loads(file.read_text()), strict=True)}


@contextmanager
def counting(assumed: Assumptions) -> Iterator[Meter]:
    """All work but that of pools of threads moves to the main thread, where the meter sees it."""
    import pretend_gpu

    with (
        pretend_gpu.counting() as counts,
        CountingMeter(assumed, counts) as meter,
        meter.watching(function for _, function in PARTS),
        torch.autograd.set_multithreading_enabled(False),
        ExitStack() as patches,
    ):
        for module in threads, background, checkpoint_writer, candidates:
            patches.enter_context(patch.object(module, "ThreadPoolExecutor", OnThisThread))
        yield meter


def count_run(world: World, scratch: str, assumed: Assumptions, forms: list[str], keys: list[str]) -> Any:
    """The first form pays for imports and other first uses."""
    torch.set_num_threads(1)
    for number, data in enumerate(forms):
        with small_samples(world.size), counting(assumed) as meter:
            run_whole(data, keys, f"{scratch}/{number}", world)
    return meter.costs


def count_step(world: World, scratch: str, assumed: Assumptions, data: str, users: int) -> Any:
    """Of one step with so many users on each rank. No step reads the neighbours."""
    torch.set_num_threads(1)
    keys = [f"data={data}", f"batch_size={users * world.size}", "model.neighbour_dim=0"]
    loop = fresh_loop("tafa_next", keys, world)
    loop.model.train()
    steps = loop.task.batches(0)
    next(steps)  # it loads the rows
    with SkippingLargeOperators(), counting(assumed) as meter, meter.inside((Loop, "train_epoch")):
        loop.step(*next(steps))
    return meter.costs


@cache
def count_tile(assumed: Assumptions, tile: int, width: int) -> Cost:
    """Of an exact search, for one tile of its scores."""
    queries = torch.ones(_BLOCK_QUERIES["cuda"], width, device="cuda")
    index = TorchIndex(torch.ones(tile // len(queries), width, device="cuda"))
    numbers = torch.arange(len(queries), device="cuda")
    with SkippingLargeOperators(), counting(assumed) as meter, meter.inside(next(iter(PHASES[TILE[0]]))):
        index.top_k(queries, config_of().model.pool, Exclusions(numbers, numbers))
    return meter.costs[TILE]


@cache
def operator_seconds(data: str) -> float:
    """What the host spends on an operator: a step too small to compute anything, timed on the CPU."""
    import pretend_gpu

    torch.set_num_threads(1)
    keys = [f"data={data}", "batch_size=2", "model.neighbour_dim=0"]
    keys += [f"model.{key}=2" for key in ("negatives", "dim", "text_dim", "sequence_dim")]
    on_cpu, on_gpu = (fresh_loop("tafa_next", [*keys, f"device={device}"]) for device in ("cpu", "cuda"))
    steps = on_gpu.task.batches(0)
    on_gpu.step(*next(steps))
    with pretend_gpu.counting() as counts:
        on_gpu.step(*next(steps))
    times = [thread_time()]
    for step in islice(on_cpu.task.batches(0), 100):
        on_cpu.step(*step)
        times.append(thread_time())
    return median(after - before for before, after in pairwise(times)) / counts.ops.total()


def time_run(world: World, scratch: str, data: str, epochs: int) -> Any:
    """Only whole phases are timed, since that syncs. Loading and counting are in those that wait for them."""
    meter = Meter()
    unwatched = "loading", "counting"
    starts = [next(iter(laws)) for phase, laws in PHASES.items() if phase not in unwatched]
    with meter.watching(starts):
        run_whole(data, [f"epochs={epochs}"], f"{scratch}/run", world)
    return meter.costs


class Projection:
    """One size of data on one number of GPUs."""

    def __init__(self, folder: Path, rows: int, gpus: int, assumed: Assumptions) -> None:
        self.assumed = assumed
        forms = [str(prepared(folder, size)) for size in (WARMING_ROWS, SMALL_ROWS)]
        data = TrainingData.of(Prepared.open(Location.of(forms[-1])))
        config = config_of(f"epochs={assumed.epochs}")
        self.shape = shape_of(data, config, rows / SMALL_ROWS, round(TRAINING_SHARE * rows), gpus)
        ranks = min(gpus, 2)
        # The small run's own steps are not used, so they are cheap ones.
        keys = ["epochs=1", "batch_size=8192", "model.negatives=64", f"valid_sample={SMALL_SAMPLE * ranks}"]
        keys.append(f"model.neighbour_dim={self.shape.neighbours}")
        self.operator = operator_seconds(forms[0]) + assumed.launch_us / 1e6
        with small_samples(ranks):
            self.small = shape_of(data, config_of(*keys), 1, data.sizes.rows, ranks)
        self.counted = counted(folder, ranks, count_run, assumed, forms, keys)
        step_data = str(prepared(folder, STEP_ROWS, STEP_WORDS))
        self.step = counted(folder, ranks, count_step, assumed, step_data, self.shape.batch // gpus)
        self.shape = replace(self.shape, checkpoints=self._checkpoints())

    def _checkpoints(self) -> float:
        """The first and last epochs get one, and others after a few times what the last one took."""
        phases = self.phases()
        costs = self.costs()
        one = sum(costs["checkpoints", write].host for write in WRITES) / 2
        training = phases["steps"][0] + self.shape.streams * phases["loading"][0]
        training *= self.shape.epochs / self.shape.all_epochs
        return min(self.shape.epochs, 1 + training // (checkpoint_writer._TRAINING_TO_WRITING * one) + 1)

    def costs(self) -> Costs:
        """A part's `host` includes its operators and its copies."""
        costs = {}
        for part in PARTS:
            phase, function = part
            law = PHASES[phase][function]
            if function == SEARCH:
                tile = count_tile(self.assumed, self.shape.tile, self.shape.width)
                cost = Cost().plus(tile, law(self.shape))
            elif function in (STEP, MAKING_A_STEP):
                cost = Cost().plus(self.step[part], law(self.shape))
            else:
                cost = Cost().plus(self.counted[part], law(self.shape) / law(self.small))
            own = 0 if function in CALLERS else cost.host
            own /= self.assumed.reader_cores if function == SCANNING else 1
            cost.host = own + cost.operators * self.operator + cost.copies
            costs[part] = cost
        costs["checkpoints", (Loop, "_save")].host += self.shape.bytes_to_host / self.assumed.copy_gb_s / 1e9
        return costs

    def exchange(self, cost: Cost) -> float:
        assumed = self.assumed
        rate = assumed.in_node_gb_s if self.shape.gpus <= assumed.node_gpus else assumed.between_nodes_gb_s
        return cost.collectives * assumed.collective_us / 1e6 + cost.exchanged / rate / 1e9

    def phases(self, fast: bool = False) -> dict[str, tuple[float, float]]:
        """Each one's seconds, and those of them in which the GPU is busy."""
        totals: dict[str, Cost] = defaultdict(Cost)
        costs = self.costs()
        for (phase, function), cost in costs.items():
            if function == SEARCH:  # it does not sync, so the host runs ahead
                cost.host = max(0, cost.host - (cost.fast_gpu if fast else cost.gpu))
            totals[phase] = totals[phase].plus(cost)
        busy = {phase: cost.fast_gpu if fast else cost.gpu for phase, cost in totals.items()}
        device = {phase: busy[phase] + self.exchange(cost) for phase, cost in totals.items()}
        seconds = {phase: cost.host + device[phase] for phase, cost in totals.items()}
        seconds["steps"] = max(totals["steps"].host, device["steps"])
        if self.shape.streams:
            seconds["loading"] = max(device["loading"], totals["loading"].host - seconds["steps"])
        # A training needs its counts after the first epoch, and its refit after the last.
        shape = self.shape
        epoch = (seconds["steps"] + shape.streams * seconds["loading"]) / shape.all_epochs
        left = seconds["counting"] / 2 - (not shape.streams) * seconds["loading"] / 2
        seconds["counting"] = max(0, left - epoch) + max(0, left - shape.refit_epochs * epoch)
        apart = [costs["saving", write].host for write in SAVED_APART]
        seconds["saving"] = max(seconds["saving"] - sum(apart), max(apart) - seconds["the index"])
        # A training's last checkpoint is written beside all that follows it, and so is the refit's.
        written = sum(costs["checkpoints", write].host for write in WRITES) / 2
        saved = (seconds["saving"] + seconds["the index"]) / 2
        tested = seconds["the re-ranker"] + seconds["the final scores"] + saved
        seconds["checkpoints"] -= min(written, tested) + min(written, saved)
        start = self.assumed.start_s + (self.assumed.ray_start_s if self.shape.gpus > 1 else 0)
        return {"starting": (start, 0)} | {phase: (seconds[phase], busy[phase]) for phase in totals}

    def total(self, fast: bool = False) -> tuple[float, float]:
        seconds, busy = zip(*self.phases(fast).values(), strict=True)
        return sum(seconds), sum(busy)


def described(shape: Shape) -> dict[str, str]:
    return {
        "users in a step": f"{shape.batch:,}",
        "steps in an epoch": f"{shape.steps:,}",
        "validations, checkpoints": f"{shape.validations}, {shape.checkpoints:.0f}",
        "rows on the GPUs": "streamed" if shape.streams else "resident",
    }


def project(folder: Path, rows: int, assumed: Assumptions, counts: Sequence[int], lists_parts: bool) -> None:
    runs = [Projection(folder, rows, gpus, assumed) for gpus in counts]
    columns = []
    for run in runs:
        column = described(run.shape)
        column |= {phase: f"{seconds:,.1f} ({busy:,.1f})" for phase, (seconds, busy) in run.phases().items()}
        seconds, busy = run.total()
        column |= {"the run": f"{seconds:,.0f} ({busy:,.0f})", "GPU busy": f"{busy / seconds:.0%}"}
        column["times one GPU"] = f"{runs[0].total()[0] / seconds:.1f}"
        column["  in steps alone"] = f"{runs[0].phases()['steps'][0] / run.phases()['steps'][0]:.1f}"
        seconds, busy = run.total(fast=True)
        column["with float32 as fast as bf16"] = (
            f"{busy / seconds:.0%}, {runs[0].total(True)[0] / seconds:.1f}"
        )
        columns.append(column)
    if any(run.shape.streams for run in runs):
        kept = [copy(run) for run in runs]
        for run, column in zip(kept, columns, strict=True):
            run.shape = replace(run.shape, streams=False)
            seconds, busy = run.total()
            column["with all rows resident"] = f"{busy / seconds:.0%}, {kept[0].total()[0] / seconds:.1f}"
    print(f"\nan operator costs the host {1e6 * runs[0].operator:.0f} us with its launch", end="")
    print(f"\nprojected for {rows:,} generated rows and {runs[0].shape.items:,} items: seconds (GPU busy)")
    print(
        aligned([["H100s", *map(str, counts)], *([name, *(c[name] for c in columns)] for name in columns[0])])
    )
    for run in runs if lists_parts else ():
        largest = sorted(run.costs().items(), key=lambda pair: -pair[1].host - pair[1].gpu)[:24]
        table = [
            [
                f"{phase}: {owner.__name__.rpartition('.')[2]}.{name}",
                *(f"{seconds:,.1f}" for seconds in (cost.host, cost.gpu, run.exchange(cost))),
            ]
            for (phase, (owner, name)), cost in largest
        ]
        print(f"\n{aligned([[f'on {run.shape.gpus}', 'host', 'GPU', 'exchange'], *table])}", flush=True)


@contextmanager
def sampling_use(samples: list[float]) -> Iterator[None]:
    """Of the first GPU, in percent, as its driver reports it. Time in NCCL's kernels counts as busy."""
    if not torch.cuda.is_available():
        yield
        return
    words = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    words.append(f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}")
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(words, stdout=log) as sampler:
            try:
                yield
            finally:
                sampler.terminate()
        log.seek(0)
        samples += [float(word) for word in log.read().split() if word.isdigit()]


def measure(folder: Path, rows: int, epochs: int) -> None:
    data, columns = str(prepared(folder, rows)), {}
    for gpus in [count for count in GPUS if count <= max(1, torch.cuda.device_count())]:
        with sampling_use(samples := []):
            costs = on_ranks(folder, gpus, time_run, data, epochs)
        seconds: dict[str, float] = defaultdict(float)
        for (phase, _), (wall, *_) in zip(PARTS, costs, strict=True):
            if wall:
                seconds[phase] += wall
        seconds["the run"] = sum(seconds.values())
        columns[str(gpus)] = {phase: f"{value:,.1f}" for phase, value in seconds.items()}
        columns[str(gpus)]["GPU busy"] = f"{mean(samples):.0f}%" if samples else "-"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"\nmeasured on {device}, for {rows:,} generated rows and {epochs} epochs: seconds")
    table = [[name, *(column[name] for column in columns.values())] for name in columns["1"]]
    print(aligned([["workers", *columns], *table]))


def main(folder: str, *words: str) -> None:
    usual = asdict(Assumptions())
    given = dict(word.split("=") for word in words if "=" in word)
    if unknown := given.keys() - usual.keys():
        raise SystemExit(f"{unknown.pop()} is no assumption; there are {', '.join(usual)}")
    assumed = Assumptions(**{name: json.loads(value) for name, value in given.items()})
    sizes = [int(word) for word in words if word.isdigit()] or [10**7, 10**8]
    if not find_spec("pretend_gpu"):
        for rows in sizes:
            measure(Path(folder), rows, assumed.epochs)
        return
    if min(sizes) < STEP_ROWS:
        raise SystemExit(f"a projection needs at least {STEP_ROWS:,} rows")
    print("A PROJECTION, not a measurement. It assumes:")
    print(
        aligned([[name, f"{value:g}"] for name, value in asdict(assumed).items()]),
        METHOD,
        sep="\n",
        flush=True,
    )
    for rows in sizes:
        project(Path(folder), rows, assumed, GPUS[: 1 if "one" in words else None], "parts" in words)


if __name__ == "__main__":
    main(*sys.argv[1:])
