"""What each rank does in a run. The same functions run in process and under Ray Train."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from dist_rec.config import TrainConfig
from dist_rec.core.errors import memory_advice
from dist_rec.core.observer import Observer
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Prepared
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.carts import score_completion
from dist_rec.models import model_class
from dist_rec.models.base import Model
from dist_rec.models.bundle import Bundle
from dist_rec.models.tasks import task_class
from dist_rec.parallel.world import World
from dist_rec.storage.run_folder import TESTED, new_model_folder, training_record
from dist_rec.storage.schemas import Lineage
from dist_rec.storage.storage import MANIFEST, Location, require_visible
from dist_rec.training.checkpoints import Checkpoints, Position
from dist_rec.training.fitting import fit_once
from dist_rec.training.loop import Loop
from dist_rec.training.saving import save_bundle
from dist_rec.training.task import Task

building = memory_advice("building the model", "lower its sizes (the model.* keys), or raise k_core")


def rows_shown(config: TrainConfig, data: Prepared, refit: bool, targets: Targets) -> TrainingData:
    """Return the data as the model is fitted on it."""
    shown = TrainingData.of(data, refit, targets)
    return (
        shown.with_whole_catalogue()
        if model_class(config.name).scores_whole_catalogue(config.model)
        else shown
    )


def blank_model(config: TrainConfig, shown: TrainingData) -> Model:
    """Return a model that is the same on every rank."""
    torch.manual_seed(config.seed)
    return model_class(config.name)(config.model, shown.sizes)


@building
def new_task(
    config: TrainConfig, data: Prepared, world: World, refit: bool = False, targets: Targets | None = None
) -> Task:
    """Return a new model with this rank's view of the data.

    An update gives the `targets` of its model, which the keys and the data otherwise settle.
    """
    require_visible(data.folder)
    shown = rows_shown(config, data, refit, targets or Targets.of(data, config))
    model = blank_model(config, shown)
    model.initialise(shown)
    return task_class(type(model))(model.to(world.device), shown, config, world)


@building
def continued_task(config: TrainConfig, data: Prepared, world: World, tested: Bundle) -> Task:
    """Return the task of a refit that starts from the tested weights."""
    shown = rows_shown(config, data, True, Targets.of(data, config))
    model = blank_model(config, shown)
    return task_class(type(model)).continuing(model, shown, config, world, tested.model(), None)


@contextmanager
def scratch_in(parent: Location, world: World) -> Iterator[Location]:
    """Yield an empty folder that every rank sees. It holds what users did, so it goes when the work ends."""
    folder = parent / "scratch"
    if world.leads:
        folder.delete()
    world.barrier()
    try:
        yield folder
        world.barrier()
    finally:
        if world.leads:
            folder.delete()


def _alone_in(parent: Location, name: str, world: World) -> Location:
    """Return a folder of `parent`, and delete the others, which a run with other `epochs` has left."""
    if world.leads:
        for other in parent.children():
            if other.name != name:
                other.delete()
    return parent / name


def fit(
    task: Task, folder: Location, observer: Observer, epochs: int, writing: ExitStack | None = None
) -> Position:
    """Leave the task's model fitted, going on from the checkpoint in `folder` if there is one.

    The last checkpoint may still be written until `writing` is closed.
    """
    checkpoints = Checkpoints(folder)
    validate = task.validates
    if not task.model.learns_by_gradient:
        return fit_once(task, checkpoints, observer, validate)
    loop = Loop(task, checkpoints, observer)
    with task.beside_epochs():
        loop.run(epochs, validate, writing)
    return loop.position


def fit_and_save(
    config: TrainConfig, data: Prepared, run: Location, world: World, observer: Observer
) -> dict[str, Any]:
    """Train, test, perhaps refit, and save the model. Returns what metrics.json holds."""
    require_visible(run / MANIFEST)
    with scratch_in(run / "checkpoints", world) as scratch, ExitStack() as writing:
        return _fit_and_save(config, data, run, scratch, writing, world, observer)


def _fit_and_save(
    config: TrainConfig,
    data: Prepared,
    run: Location,
    scratch: Location,
    writing: ExitStack,
    world: World,
    observer: Observer,
) -> dict[str, Any]:
    task = new_task(config, data, world)
    task.scratch = scratch / "tested"
    position = fit(task, run / "checkpoints", observer, config.epochs, writing)
    task.finish()
    results = {
        "model": config.name,
        "world_size": world.size,
        "device": torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu",
        "epochs_run": position.epoch,
        "best_epoch": position.best_epoch,
        "train_seconds": position.seconds,
        "refitted": config.refit,
        "hide": config.hide,
        "targets": task.targets.record(),
        **{split: task.evaluate(split) if data.scorable(split) else {} for split in ("valid", "test")},
        **task.described(),
        **task.model.described(),
        "history": position.history,
    }
    metrics = {split: results[split] for split in ("valid", "test")}
    if world.leads:
        (run / TESTED).delete()
    if config.refit:
        if any(metrics.values()):
            save_bundle(task, run / TESTED, metrics)
            if world.leads:
                results |= score_completion(Bundle.open(run / TESTED), task.data)
        writing.close()
        goes_on = task.continued_refit(position.best_epoch) if any(metrics.values()) else None
        refit = goes_on or replace(config, epochs=position.best_epoch)
        validated = task.model.fitted_on_validation()
        basket_network = task.basket_network
        del task  # or two models would be in memory at once
        if world.leads:
            start = ", from the tested weights" if goes_on else ""
            observer.on_message(f"refitting on all rows for {refit.epochs} epochs{start}")
        folder = run / "checkpoints" / "refit"
        if goes_on:
            task = continued_task(goes_on, data, world, Bundle.open(run / TESTED))
            folder = _alone_in(folder, f"from-epoch-{position.best_epoch}", world)
        else:
            task = new_task(config, data, world, refit=True)
        task.scratch = scratch / "refit"
        task.basket_network = basket_network
        fit(task, folder, observer, refit.epochs, writing)
        task.finish()
        for name, weight in task.model.fitted_on_validation().items():
            weight.copy_(validated[name])
    lineage = Lineage(training=training_record(vars(config), position.best_epoch))
    if task.sharding.names:
        lineage["sharded_over"] = world.size
    if config.refit:
        lineage["rows_since_count"] = 0
    folder = world.from_first(new_model_folder(run) if world.leads else run)
    save_bundle(task, folder, metrics, lambda draft: dict(lineage))
    if world.leads and not config.refit:
        results |= score_completion(Bundle.open(folder), task.data)
    return results
