"""The model of an update: trained on from its last weights, or else fitted again."""

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from dist_rec.commands.train.worker import blank_model, building, fit, new_task, rows_shown
from dist_rec.config import TrainConfig, UpdateConfig
from dist_rec.config.composition import compose_model_config
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.data.interactions.prepare.joining import NEW_ROWS
from dist_rec.data.interactions.prepare.removal import REMOVED_ROWS
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.models.tasks import task_class
from dist_rec.parallel.world import World
from dist_rec.storage.shards import Shards, Share, write_part
from dist_rec.storage.storage import Location
from dist_rec.training.increment import Increment
from dist_rec.training.task import Task

_EPOCHS, _LR_SHARE = 2, 0.2
_REPLAYED = 1  # other users for each one with new rows, so that the model keeps what it knew of them
_PART_USERS = 2**15
_MOST_ADDED = 0.2  # of all rows, the share that may have been added to the counts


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


def rows_since_count(bundle: Bundle, earlier: Prepared, data: Prepared) -> int | None:
    """Return the rows that will have been added to the model's counts, or None if it must count all again.

    Added counts drift from a full count, and the axes stay as they are. Counting again once the rows have
    grown by a quarter bounds that, at a cost that is still in proportion to the new rows.
    """
    report = data.manifest["report"]
    counted = bundle.manifest.get("rows_since_count")
    if counted is None or report.get(REMOVED_ROWS) or _reading_of(earlier) != _reading_of(data):
        return None
    added = counted + report[NEW_ROWS]
    return added if added <= _MOST_ADDED * data.sizes.rows else None


def _reading_of(data: Prepared) -> tuple[Any, ...]:
    """Return what the meaning of a count depends on."""
    sizes = data.sizes
    ratings = data.options["positive_above"], data.manifest["highest_rating"]
    return sizes.dated, sizes.catalogue_columns, sizes.has_profiles, data.manifest["events"], ratings


def trained_on(
    bundle: Bundle,
    data: Prepared,
    added_to: Prepared | None,
    config: UpdateConfig,
    scratch: Location,
    world: World,
    observer: Observer,
) -> Task:
    """Every rank calls this. `added_to` is the data of `bundle`, unless all rows are to be counted again."""
    say = observer.on_message if world.leads else lambda message: None
    training = training_config(bundle, config)
    targets = bundle.targets.reading(data.manifest)
    if bundle.model_class.supports_warm_start:
        if added_to is None:
            say("counting all rows again")
        task = _continued_task(bundle, data, added_to, training, targets, world)
    else:
        say(f"{training.name} cannot train on from its last weights, so it is fitted again")
        task = new_task(training, data, world, targets=targets)
    task.is_update = True
    task.scratch = scratch / "task"
    if task.model.supports_warm_start and training.epochs:
        task.training = _trained_users(task, scratch / "users")
        say(f"training on {task.training.total:,} users: those with new rows, and others")
    if training.epochs and task.training.total:
        fit(task, scratch / "checkpoints", observer, training.epochs)
    task.model.eval()
    task.finish()
    return task


@building
def _continued_task(
    bundle: Bundle,
    data: Prepared,
    added_to: Prepared | None,
    training: TrainConfig,
    targets: Targets,
    world: World,
) -> Task:
    earlier = bundle.model()
    training = replace(training, model=earlier.settled_config())
    shown = rows_shown(training, data, False, targets)
    increment = None
    if added_to is not None:
        # A training's model was refitted on all its rows, and an update's left a few out.
        before = rows_shown(training, added_to, "update" not in bundle.manifest, targets)
        increment = Increment(bundle, before, shown, data.changed_users())
    model = blank_model(training, shown)
    return task_class(type(model)).continuing(model, shown, training, world, earlier, increment)


def _trained_users(task: Task, folder: Location) -> Share:
    """Return those with new rows, and others. Users are in hash order, so a range of them is a sample."""
    data = task.data
    world = task.world
    columns = task.training.columns
    everyone = data.sizes.all_users
    changed = data.changed_users() if data.manifest["report"][NEW_ROWS] else np.zeros(0, int)
    first = np.random.default_rng([task.config.seed, data.sizes.rows]).integers(everyone)
    wanted = _REPLAYED * len(changed)
    others = (first + np.arange(min(everyone, len(changed) + wanted))) % everyone
    chosen = np.union1d(changed, others[~np.isin(others, changed)][:wanted])
    own = np.array_split(chosen, world.size)[world.rank]
    parts = [
        write_part(
            folder,
            f"part-{world.rank:05d}-{start:010d}.parquet",
            data.users_numbered(own[start : start + _PART_USERS], columns),
        )
        for start in range(0, len(own), _PART_USERS)
    ]
    shards = Shards(folder, list(chain.from_iterable(world.gather(parts))))
    return Share(shards, columns, world.rank, world.size)
