"""The parts of a `tafa_rank` run, and how one rank's work in each grows with the data and the GPUs."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch

from dist_rec.commands.train import worker
from dist_rec.config import TrainConfig
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next import statistics
from dist_rec.models.tafa_next import task as rank_task
from dist_rec.models.tafa_next.feed import Feed
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.task import TafaNextTask
from dist_rec.models.tafa_next.text import TextSpace
from dist_rec.parallel.world import World
from dist_rec.search import sharded_index
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.search.torch_index import TorchIndex
from dist_rec.storage.shards import Shards, Share
from dist_rec.training import blending, resident, saving
from dist_rec.training.batch_size import batch_scale, scaled
from dist_rec.training.checkpoint_writer import CheckpointWriter
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from dist_rec.training.task import Task


@dataclass(frozen=True)
class Shape:
    """A run, as the product would lay it out."""

    gpus: int
    rows: int  # of training
    users: int
    items: int
    neighbours: int  # the width of that score
    batch: int
    steps: int  # of an epoch
    epochs: int
    validations: int
    streams: bool  # the rows do not fit on the GPUs, so each epoch loads them again
    text_block: float  # the rows whose text a rank reads in one turn
    item_blocks: int  # that one rank searches in turn
    weights: float  # bytes on one rank
    checkpoints: float = 1


def shape_of(small: TrainingData, config: TrainConfig, growth: float, rows: int, gpus: int) -> Shape:
    """For `growth` times the users and items, and so many training rows. It asks a task without tables."""
    grown = {name: round(growth * getattr(small.sizes, name)) for name in ("users", "all_users", "items")}
    sizes = replace(small.sizes, rows=rows, **grown)
    positives = {split: growth * count for split, count in small.manifest["positives"].items()}
    data = replace(small, manifest=small.manifest | {"sizes": asdict(sizes), "positives": positives})
    model = TafaNext(config.model, sizes)
    task = object.__new__(TafaNextTask)
    Task.__init__(task, model, data, config, World(torch.device("cuda", 0), 0, gpus))
    task.drawn = model.config.drawn(sizes)
    task.training = Share(Shards(data.folder, [("users", sizes.users)]), [], 0, gpus)
    task.config = scaled(config, batch_scale(task))
    neighbours, own_items = model.widths["neighbours"], sizes.items / gpus
    item_bytes = 4 * model.config.dim + 2 * (model.config.text_dim + neighbours)
    return Shape(
        gpus=gpus,
        rows=sizes.rows,
        users=sizes.users,
        items=sizes.items,
        neighbours=neighbours,
        batch=task.config.batch_size,
        steps=task.steps,
        epochs=config.epochs,
        validations=len({1, config.epochs, *filter(task.validates_after, range(1, config.epochs))}),
        streams=sizes.rows * Feed(model, data, 0).row_bytes
        > gpus * resident.room_for_data(task.world.device),
        text_block=min(sizes.rows, statistics._TEXT_BLOCK_CELLS / sizes.typical_words),
        item_blocks=math.ceil(own_items * sum(model.widths.values()) / sharded_index._BLOCK_CELLS),
        weights=sum(value.nbytes for value in model.state_dict().values()) + own_items * item_bytes,
    )


Function = tuple[object, str]  # a class or a module, and the name of its function
Law = Callable[[Shape], float]  # the work of a whole run, in any unit


def once(run: Shape) -> float:
    return 1


def own_rows(run: Shape) -> float:
    return run.rows / run.gpus


def own_items(run: Shape) -> float:
    return run.items / run.gpus


def undivided(run: Shape) -> float:
    """It grows with the data, and more GPUs do not help, or are not assumed to."""
    return run.users


STEP = Loop, "step"
MAKING_A_STEP = Feed, "_step"
WRITES = (Checkpoints, "write"), (Checkpoints, "save_best")  # on a thread, while training goes on
SEARCH = TorchIndex, "top_k"
# These do nothing but call operators. Pretending slows each call, so the host's time comes from their number.
CALLERS = (
    (Loop, "train_epoch"),
    STEP,
    MAKING_A_STEP,
    SEARCH,
    (TafaNext, "item_block"),
    (TafaNextTask, "index"),
    (ShardedIndex, "part_scores"),
    (blending, "fit_blend"),
)

# A phase begins with a call of its first function. A part is what a function does outside the other parts.
PHASES: dict[str, dict[Function, Law]] = {
    "setting up": {
        (worker, "fit_and_save"): undivided,
        (worker, "new_task"): undivided,
        (TafaNext, "__init__"): once,
        (TafaNextTask, "validation_sample"): once,
        (Loop, "__init__"): own_items,
    },
    "statistics": {
        (rank_task, "measure"): own_items,
        (statistics, "_interactions"): own_rows,
        (statistics, "fit_neighbours"): undivided,
        (statistics, "_text_sums"): lambda run: max(own_rows(run), run.text_block),
        (TextSpace, "fit_words"): lambda run: run.text_block,
    },
    "loading": {(Feed, "load"): lambda run: own_rows(run) * (run.epochs if run.streams else 1)},
    "steps": {
        (Loop, "train_epoch"): lambda run: run.epochs * own_rows(run),
        # These two are counted at their true size, on other data.
        STEP: lambda run: run.epochs * run.steps,
        MAKING_A_STEP: lambda run: run.epochs * run.steps,
    },
    "validation, blend": {
        (TafaNextTask, "validation"): lambda run: run.validations,
        (TafaNextTask, "evaluate"): lambda run: run.validations,
        (blending, "fit_blend"): lambda run: run.validations,
        (TafaNextTask, "scored_users"): once,
        (TafaNextTask, "index"): lambda run: run.validations * own_items(run),
        (TafaNext, "item_block"): lambda run: run.validations * own_items(run),
        SEARCH: lambda run: run.validations * own_items(run),
        (ShardedIndex, "part_scores"): lambda run: run.validations * run.item_blocks,
    },
    "checkpoints": {
        (Loop, "_save"): lambda run: run.checkpoints * run.weights,
        (CheckpointWriter, "keep_best"): lambda run: run.validations * run.weights,
        (Loop, "_require_finite_weights"): lambda run: run.epochs * run.weights,
        (Loop, "run"): lambda run: run.weights,  # it reads the best epoch back
        **dict.fromkeys(WRITES, lambda run: run.weights),  # only the last is waited for
    },
    "scoring every user": {
        (TafaNextTask, "evaluate"): own_rows,
        (TafaNextTask, "index"): own_items,
        (ShardedIndex, "top_k"): undivided,
        SEARCH: lambda run: run.users * own_items(run),
    },
    "saving": {(worker, "save_bundle"): own_rows, (saving, "_write_unsharded"): undivided},
}
Part = tuple[str, Function]


def part_for(function: Function, within: Part | None) -> Part | None:
    """The part that a call belongs to, when it is made `within` another."""
    if within and function in PHASES[within[0]]:
        return within[0], function
    for phase, laws in PHASES.items():
        if function == next(iter(laws)) or (phase == "checkpoints" and function in laws):
            return phase, function
    return within
