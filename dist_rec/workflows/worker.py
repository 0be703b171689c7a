"""What each rank does in a run. The same functions run in process and under Ray Train."""

from typing import Any

import torch

from dist_rec.config import TrainConfig
from dist_rec.data.prepared import Prepared
from dist_rec.io.storage import MANIFEST, Location, require_visible
from dist_rec.models import model_class
from dist_rec.models.base import ArticleModel, Blended, ItemModel, Trained
from dist_rec.models.polar_hybrid.model import PolarHybrid
from dist_rec.models.polar_hybrid.task import PolarHybridTask
from dist_rec.models.tafa_rank.model import TafaRank
from dist_rec.models.tafa_rank.task import TafaRankTask
from dist_rec.observer import Observer
from dist_rec.training.article_task import ArticleTask
from dist_rec.training.checkpoints import Checkpoints, Position
from dist_rec.training.fitting import fit_once
from dist_rec.training.item_task import ItemTask
from dist_rec.training.loop import Loop
from dist_rec.training.saving import save_bundle
from dist_rec.training.task import Task
from dist_rec.training.world import World

# A model gets the task of the first class that it belongs to.
_TASKS: dict[type, type[Task]] = {
    TafaRank: TafaRankTask,
    PolarHybrid: PolarHybridTask,
    ItemModel: ItemTask,
    ArticleModel: ArticleTask,
}


def new_task(config: TrainConfig, data: Prepared, world: World, all_rows: bool = False) -> Task:
    """A freshly initialised model, the same on every rank, with this rank's view of the data."""
    require_visible(data.folder)
    torch.manual_seed(config.seed)
    model = model_class(config.name)(config.model, data.sizes)
    if isinstance(model, Trained):
        model.initialise(data, all_rows)
    task = next(task for kind, task in _TASKS.items() if isinstance(model, kind))
    return task(model.to(world.device), data, config, world, all_rows)


def fit(task: Task, folder: Location, observer: Observer, epochs: int) -> Position:
    """Leave the task's model fitted, going on from the checkpoint in `folder` if there is one."""
    checkpoints, validate = Checkpoints(folder), task.validates
    if not isinstance(task.model, Trained):
        return fit_once(task, checkpoints, observer, validate)
    loop = Loop(task, checkpoints, observer)
    loop.run(epochs, validate)
    return loop.position


def fit_and_save(
    config: TrainConfig, data: Prepared, run: Location, world: World, observer: Observer
) -> dict[str, Any]:
    """Train, test, perhaps refit, and save the model. Returns what metrics.json holds."""
    require_visible(run / MANIFEST)
    task = new_task(config, data, world)
    position = fit(task, run / "checkpoints", observer, config.epochs)
    task.finish()
    blend = task.model.blend if isinstance(task.model, Blended) else None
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
        **({"blend": task.model.described_blend()} if isinstance(task.model, Blended) else {}),
        "history": position.history,
    }
    if config.refit:
        if world.leads:
            observer.on_message(f"refitting on all rows for {position.best_epoch} epochs")
        del task  # or two models would be in memory at once
        task = new_task(config, data, world, all_rows=True)
        fit(task, run / "checkpoints" / "refit", observer, position.best_epoch)
        task.finish()
        if isinstance(task.model, Blended) and blend is not None:
            task.model.blend.copy_(blend)  # no row is left to fit it on
    save_bundle(task, run / "model")
    return results
