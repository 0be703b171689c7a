"""The model of an update: trained on from its last weights, or else fitted again."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.commands.train.worker import fit, new_task
from dist_rec.config import TrainConfig, UpdateConfig
from dist_rec.config.composition import compose_model_config
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.prepare.joining import ADDED
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.storage.shards import Shards, Share, regrouped, write_part
from dist_rec.storage.storage import Location
from dist_rec.storage.temporary import temporary_folder
from dist_rec.training.task import Task

_EPOCHS, _LR_SHARE = 2, 0.2
_REPLAYED = 1  # other users for each one with new rows, so that the model keeps what it knew of them
_PART_USERS = 2**15


def training_config(bundle: Bundle, config: UpdateConfig) -> TrainConfig:
    """The settings of the model's training, as far as they are recorded, and else the model's defaults."""
    kind = bundle.model_class
    training = compose_model_config(TrainConfig, bundle.name, kind.Config(), [])
    training.model = kind.Config(**bundle.manifest["config"])
    training = replace(training, **bundle.training)
    if kind.supports_warm_start:
        epochs, lr = _EPOCHS if config.epochs is None else config.epochs, config.lr or _LR_SHARE * training.lr
        steps = {"scale_batch": False, "lr_schedule": "linear", "warmup_steps": 0, "averaging": 0.0}
        return replace(training, epochs=epochs, lr=lr, patience=None, **steps)  # type: ignore[arg-type]
    if config.epochs == 0 and kind.learns_by_gradient:
        raise DistRecError(
            f"epochs=0: {training.name} cannot keep its weights when the data grows, so it must train"
        )
    return replace(
        training, epochs=config.epochs or training.epochs, lr=config.lr or training.lr, patience=None
    )


def trained_on(
    bundle: Bundle, data: Prepared, config: UpdateConfig, world: World, observer: Observer
) -> Task:
    training = training_config(bundle, config)
    targets = bundle.targets.reading(data.manifest)
    if bundle.model_class.supports_warm_start:
        earlier = bundle.model()
        settled = replace(training, model=earlier.settled_config())
        task = new_task(settled, data, world, earlier=earlier, targets=targets)
        del earlier
    else:
        observer.on_message(f"{training.name} cannot train on from its last weights, so it is fitted again")
        task = new_task(training, data, world, targets=targets)
    task.is_update = True
    with temporary_folder() as scratch:
        folder = Location.of(scratch)
        if task.model.supports_warm_start and training.epochs:
            task.training = _trained_users(task, folder / "users")
            observer.on_message(f"training on {task.training.total:,} users: those with new rows, and others")
        if training.epochs and task.training.total:
            fit(task, folder / "checkpoints", observer, training.epochs)
    task.model.eval()
    task.finish()
    return task


def _trained_users(task: Task, folder: Location) -> Share:
    """Those with new rows, and a random sample of the others."""
    data, columns, parts = task.data, task.training.columns, []
    changed = one_chunk(data.table(ADDED, ["user_id"])[0]).unique()
    chance = _REPLAYED * len(changed) / max(1, data.sizes.all_users - len(changed))
    rng = np.random.default_rng([task.config.seed, data.sizes.rows])

    def chosen(users: pa.Table) -> pa.Table:
        is_changed = pc.is_in(users["user_id"], changed.cast(users["user_id"].type)).to_numpy()
        return users.filter(is_changed | (rng.random(len(users)) < chance))

    for number, users in enumerate(regrouped(map(chosen, data.shards("users").read(columns)), _PART_USERS)):
        parts.append(write_part(folder, f"part-{number:05d}.parquet", users))
    return Share(Shards(folder, parts), columns)
