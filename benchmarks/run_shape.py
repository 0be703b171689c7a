"""The sizes of a `tafa_next` run, as the product would choose them for any data and any number of GPUs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple
from unittest.mock import patch

import torch

from dist_rec.config import TrainConfig
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next import statistics
from dist_rec.models.tafa_next import task as next_task
from dist_rec.models.tafa_next.feed import bytes_of_a_row
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.task import first_stage
from dist_rec.parallel.world import World
from dist_rec.search import calibration, torch_index
from dist_rec.storage.shards import Shards, Share
from dist_rec.training import item_index, item_task, reranker_fit, resident, vector_task
from dist_rec.training.batch_size import batch_scale, scaled
from dist_rec.training.task import Task

SMALL_SAMPLE = 512  # users of each rank
_FEW_MEASURED = 140  # just enough for a GPU to rank them
_LONGEST_SHORTLIST = 1000
_AVERAGE = 0.5  # a checkpoint's size beyond the weights, as a share of them


class Samples(NamedTuple):
    """Users, of all ranks."""

    validation: int
    blend: int
    quick_fit: int
    fit: int
    final: int
    scored_whole: int  # a split with more is sampled
    measured: int  # for the index's recall


def _always(items: int, width: int) -> bool:
    return True


@contextmanager
def small_samples(ranks: int) -> Iterator[None]:
    """Make a small run do what a large one does, but for few users and few steps of the re-ranker's fit.

    Its index is measured at every length of shortlist, as if none reached the recall.
    """
    users = SMALL_SAMPLE * ranks
    constants = {
        first_stage: {"_BLEND_USERS": users},
        next_task: dict.fromkeys(["_QUICK_RERANKER_USERS", "_RERANKER_USERS"], users)
        | {name: getattr(next_task, name)._replace(epochs=0) for name in ("_QUICK_EFFORT", "_EFFORT")},
        item_task: {"_SAMPLED_CASES": users, "_MOST_SCORED_CASES": users},
        vector_task: {"is_worth_an_index": _always},
        item_index: {"_MEASURED_USERS": _FEW_MEASURED * ranks, "BEST_TARGET": 2},
        calibration: {"_GROWTH": 4, "longest_shortlist": lambda items: min(items, _LONGEST_SHORTLIST)},
        reranker_fit: {"_FEWEST_STEPS": 20},
    }
    with ExitStack() as patches:
        for module, values in constants.items():
            patches.enter_context(patch.multiple(module, **values))
        yield


@dataclass(frozen=True)
class Shape:
    gpus: int
    rows: int  # of training
    users: int
    items: int
    neighbours: int  # the width of that score
    width: int  # of a vector
    batch: int
    steps: int  # of an epoch
    epochs: int
    refit_epochs: int
    validations: int
    samples: Samples
    shortlists: list[int]  # the lengths that the index is measured at, after a 0 for the exact search
    quick_effort: reranker_fit.Effort
    effort: reranker_fit.Effort
    fewest_fit_steps: int
    streams: bool  # the rows do not fit on the GPUs, so each epoch loads them again
    text_block: float  # the rows whose text a rank reads in one turn
    weights: float  # bytes on one rank
    free: float  # bytes of a GPU beside the tables and the rows
    checkpoints: float = 1  # of a training, and of its refit
    tile: int = torch_index._BLOCK_SCORES["cuda"]  # the scores that a search takes at once
    checked_lists: int = 4 * reranker_fit._LISTS_IN_A_STEP * reranker_fit._FOLDS  # that one pass checks

    @property
    def all_epochs(self) -> int:
        return self.epochs + self.refit_epochs

    def own_users(self, sample: int) -> float:
        """A block of fewer than the small run's is taken to cost as much."""
        is_measured = sample == self.samples.measured
        return max(sample / self.gpus, _FEW_MEASURED if is_measured else SMALL_SAMPLE)

    def fit_steps(self, lists: int, effort: reranker_fit.Effort) -> int:
        """As if every list had a hit."""
        fitted = lists - lists // reranker_fit._FOLDS
        steps = effort.epochs * fitted // reranker_fit._LISTS_IN_A_STEP
        return min(effort.most_steps, max(self.fewest_fit_steps, steps))

    def copied_bytes(self, checkpoints: float) -> float:
        """Each validation keeps its weights, and so does each epoch of the refit."""
        return self.weights * (self.validations + self.refit_epochs + 2 * checkpoints * (1 + _AVERAGE))

    @property
    def bytes_to_host(self) -> float:
        """Those of `copied_bytes` for which the GPU has no room."""
        if self.weights > self.free / 2:
            return self.copied_bytes(self.checkpoints)
        if (1 + _AVERAGE) * self.weights > (self.free - self.weights) / 2:
            return self.copied_bytes(self.checkpoints) - self.copied_bytes(0)
        return 0


def shape_of(small: TrainingData, config: TrainConfig, growth: float, rows: int, gpus: int) -> Shape:
    """For `growth` times the users and items, and so many training rows. It asks a task without tables."""
    grown = {name: round(growth * getattr(small.sizes, name)) for name in ("users", "all_users", "items")}
    sizes = replace(small.sizes, rows=rows, **grown)
    positives = {split: growth * count for split, count in small.manifest["positives"].items()}
    data = replace(small, manifest=small.manifest | {"sizes": asdict(sizes), "positives": positives})
    model = TafaNext(config.model, sizes)
    device = torch.device("cuda", 0)
    task = object.__new__(next_task.TafaNextTask)
    Task.__init__(task, model, data, config, World(device, 0, gpus))
    task.drawn = model.config.drawn(sizes)
    task.training = Share(Shards(data.folder, [("users", sizes.users)]), [], 0, gpus)
    task.config = scaled(config, batch_scale(task))

    widths = model.widths
    own_items = sizes.items / gpus
    item_bytes = 4 * (widths["learned"] + widths["sequence"]) + 2 * widths["text"]
    weights = sum(value.nbytes for value in model.state_dict().values()) + own_items * item_bytes
    row_bytes = sizes.rows * bytes_of_a_row(model) / gpus
    held = (1 + _AVERAGE) * weights + 2 * own_items * widths["neighbours"]
    shortlists = [0]
    length = 2 * config.model.pool
    while length <= calibration.longest_shortlist(sizes.items):
        shortlists.append(length)
        length = round(length * calibration._GROWTH)
    return Shape(
        gpus=gpus,
        rows=sizes.rows,
        users=sizes.users,
        items=sizes.items,
        neighbours=widths["neighbours"],
        width=sum(widths.values()),
        batch=task.config.batch_size,
        steps=task.steps,
        epochs=config.epochs,
        refit_epochs=(task.continued_refit(config.epochs) or config).epochs,
        validations=len({1, config.epochs, *filter(task.validates_after, range(1, config.epochs))}),
        samples=Samples(
            validation=config.valid_sample or sizes.users,
            blend=first_stage._BLEND_USERS,
            quick_fit=next_task._QUICK_RERANKER_USERS,
            fit=next_task._RERANKER_USERS,
            final=item_task._SAMPLED_CASES,
            scored_whole=item_task._MOST_SCORED_CASES,
            measured=item_index._MEASURED_USERS,
        ),
        shortlists=shortlists,
        quick_effort=next_task._QUICK_EFFORT,
        effort=next_task._EFFORT,
        fewest_fit_steps=reranker_fit._FEWEST_STEPS,
        streams=row_bytes > resident.room_for_data(device),
        text_block=min(sizes.rows, statistics._TEXT_BLOCK_CELLS / sizes.typical_words),
        weights=weights,
        free=torch.cuda.mem_get_info(device)[1] - held - min(row_bytes, resident.room_for_data(device)),
    )
