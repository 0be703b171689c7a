"""What each rank does in a run. The same functions run in process and under Ray Train."""

from typing import Any

import torch

from dist_rec.bundle import save_bundle
from dist_rec.config import TrainConfig
from dist_rec.data.prepared import Prepared
from dist_rec.models import model_class
from dist_rec.storage import Location
from dist_rec.training.article_task import ArticleTask
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.item_task import ItemTask
from dist_rec.training.loop import Loop, Observer
from dist_rec.training.task import Task
from dist_rec.training.world import World

_TASKS: dict[str, type[Task]] = {"reviews": ItemTask, "articles": ArticleTask}


def new_task(config: TrainConfig, data: Prepared, world: World, all_rows: bool = False) -> Task:
    """A freshly initialised model, the same on every rank, with this rank's view of the data."""
    torch.manual_seed(config.seed)
    model = model_class(config.name)(config.model, data.sizes)
    model.initialise(data, all_rows)
    return _TASKS[data.kind](model.to(world.device), data, config, world, all_rows)


def fit(config: TrainConfig, data: Prepared, folder: Location, world: World, observer: Observer) -> Loop:
    """Train on the training rows, going on from the checkpoint in `folder` if there is one."""
    loop = Loop(new_task(config, data, world), Checkpoints(folder / "checkpoints"), observer)
    loop.run(config.epochs, validate=data.scorable("valid"))
    return loop


def fit_and_save(
    config: TrainConfig, data: Prepared, run: Location, world: World, observer: Observer
) -> dict[str, Any]:
    """Train, test, perhaps refit, and save the model. Returns what metrics.json holds."""
    loop = fit(config, data, run, world, observer)
    position, task = loop.position, loop.task
    del loop  # frees the optimiser's state
    results = {
        "model": config.name,
        "world_size": world.size,
        "device": torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
        "epochs_run": position.epoch,
        "best_epoch": position.best_epoch,
        "train_seconds": position.seconds,
        "refitted": config.refit,
        "hide": config.hide,
        **{split: task.evaluate(split) if data.scorable(split) else {} for split in ("valid", "test")},
        "history": position.history,
    }
    if config.refit:
        if world.leads:
            observer.on_message(f"refitting on all rows for {position.best_epoch} epochs")
        task = new_task(config, data, world, all_rows=True)
        Loop(task, Checkpoints(run / "checkpoints" / "refit"), observer).run(
            position.best_epoch, validate=False
        )
    save_bundle(task, run / "model")
    return results
