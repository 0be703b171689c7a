"""The loop's counterpart for models that are fitted in one call. That call counts as one epoch."""

from time import monotonic
from typing import cast

from dist_rec.core.errors import memory_advice
from dist_rec.core.observer import Observer
from dist_rec.models.base import Fitted
from dist_rec.training.checkpoints import Checkpoints, Position
from dist_rec.training.task import Task


@memory_advice("fitting the model in one piece", "lower its sizes (the model.* keys), or raise k_core")
def fit_once(task: Task, checkpoints: Checkpoints, observer: Observer, validate: bool) -> Position:
    """The first rank fits. The others take its result, and share the scoring."""
    model = cast(Fitted, task.model)
    world = task.world
    position = checkpoints.position()
    if position.epoch:
        checkpoints.load_best(model, task.config.name, position)
        model.to(world.device)
        return position
    start = monotonic()
    with world.waiting_for_first():
        if world.leads:
            model.fit(task.data, task.config.seed)
    model.load_state_dict(world.from_first(dict(model.state_dict())))
    model.to(world.device)
    record = {"epoch": 1, "refit": task.data.is_refit, "seconds": monotonic() - start, "best_epoch": 1}
    record |= task.validation() if validate else {}
    position = Position(epoch=1, seconds=record["seconds"], best_epoch=1, history=[record])
    if world.leads:
        checkpoints.save_best(1, model.state_dict())
        checkpoints.save(position, {})
        observer.on_epoch(record)
    return position
