"""One trial of a search. Each of Ray's workers waits for these imports, so they are few."""

import math
from typing import TYPE_CHECKING, Any

import torch

from dist_rec.commands.hardware import this_process
from dist_rec.commands.observers import Logged, tensorboard
from dist_rec.commands.train.worker import fit, new_task, scratch_in
from dist_rec.commands.tune.grid import GridPoint, Ledger
from dist_rec.config import TrainConfig, TuneConfig, subset
from dist_rec.config.composition import with_values
from dist_rec.core.devices import local_device
from dist_rec.core.errors import CannotFit, Diverged
from dist_rec.core.observer import Observer
from dist_rec.data.prepared import Prepared
from dist_rec.distributed.cluster import Placement
from dist_rec.parallel.world import World
from dist_rec.storage.storage import MANIFEST, require_visible
from dist_rec.training.checkpoints import Checkpoints

if TYPE_CHECKING:
    from dist_rec.distributed.tune import ReportScore


def train_config(config: TuneConfig, point: GridPoint) -> TrainConfig:
    return with_values(TrainConfig(**subset(config, TrainConfig)), point)


class _Reporter:
    """Tells the scheduler of a trial's best score so far, as that is what the trial would deliver."""

    def __init__(self, report: "ReportScore") -> None:
        self.report = report
        self.best = -math.inf
        self.stopped = False

    def on_message(self, message: str) -> None: ...

    def on_progress(self, label: str, done: int, total: int) -> None: ...

    def on_epoch(self, record: dict[str, Any]) -> bool:
        self.best = max(self.best, record.get("score", self.best))
        self.stopped = not self.report(record["epoch"], self.best)
        return not self.stopped


def run_trial(
    config: TuneConfig,
    data: Prepared,
    ledger: Ledger,
    placement: Placement | None,
    number: int,
    report: "ReportScore",
) -> None:
    """Without a `placement`, this is the command's own process. A trial never sees the test rows' metrics."""
    require_visible(ledger.run / MANIFEST)
    folder, entry, reporter = ledger.folder(number), ledger.read(number), _Reporter(report)

    def work(world: World, observer: Observer) -> None:
        task = new_task(train_config(config, entry["values"]), data, world)
        with scratch_in(folder / "checkpoints", world) as task.scratch:
            fit(task, folder / "checkpoints", observer, config.epochs)

    try:
        with tensorboard(ledger.run / "tensorboard" / f"trial-{number:04d}") as events:
            observer = Logged(reporter, events)
            if placement is None:
                work(this_process(config), observer)
            elif config.workers == 1:
                torch.set_num_threads(placement.cpus)
                work(World(local_device(placement.device)), observer)
            else:
                from dist_rec.distributed.train import run_on_workers

                run_on_workers(work, config.workers, placement, config.restarts, folder / ".ray", observer)
    except (Diverged, CannotFit) as error:
        ledger.write(entry | {"status": f"failed: {error}"})
        return
    at = Checkpoints(folder / "checkpoints").position()
    cut = reporter.stopped and at.epoch < config.epochs and "loss" in at.best
    progress = {"best_epoch": at.best_epoch, "epochs": at.epoch, "seconds": round(at.seconds, 1)}
    outcome = {
        "goal": at.best["goal"],
        "score": at.best["score"],
        "valid": at.best["valid"],
        "status": "cut short" if cut else "complete",
        "history": at.history,
    }
    ledger.write(entry | outcome | progress)
