"""What the loop needs of the data, whichever kind it is."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from dist_rec.config import TrainConfig
from dist_rec.core.devices import on_device
from dist_rec.core.errors import memory_advice
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.tally import Metrics, Tally
from dist_rec.models.base import Model
from dist_rec.nn.reranker import Reranker
from dist_rec.parallel.array_writing import Computed
from dist_rec.parallel.tables import RowGradient, RowTable
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import Share
from dist_rec.storage.storage import Location
from dist_rec.storage.temporary import temporary_folder
from dist_rec.training.checkpoints import UNSHARDED
from dist_rec.training.increment import Increment
from dist_rec.training.profile_files import write_lifts
from dist_rec.training.schedules import fewest_epochs

_FULL_BATCH = 100  # of a model that reads the text of each example


class Task(ABC):
    """One rank's view of the data, bound to the model that it feeds and scores."""

    goal: str  # the validation metric that early stopping and tuning follow
    training: Share
    sharding = UNSHARDED
    is_update = False  # if so, its few held-out rows only judge the result, and fit nothing
    increment: Increment | None = None  # of an update that need not count and write everything again
    basket_network: Reranker | None = None  # the first save fits it

    def __init__(self, model: Model, data: TrainingData, config: TrainConfig, world: World) -> None:
        self.model = model
        self.data = data
        self.targets = data.targets
        self.config = config
        self.world = world

    @classmethod
    def continuing(
        cls,
        model: Model,
        data: TrainingData,
        config: TrainConfig,
        world: World,
        earlier: Model,
        increment: Increment | None,
    ) -> Self:
        """Return the task of an update, whose new `model` starts from the `earlier` one."""
        raise NotImplementedError

    @cached_property
    def scratch(self) -> Location:
        """A folder that every rank sees, for what is too large to hold. It does not outlive the task.

        Ranks on several machines must be given one. All ranks must ask for it at the same time.
        """
        if not self.world.leads:
            return self.world.from_first(Location.of("."))
        held = ExitStack()
        weakref.finalize(self, held.close)
        return self.world.from_first(Location.of(held.enter_context(temporary_folder())))

    @cached_property
    def lifts(self) -> StoredArrays | None:
        """The arrays of `ProfileLifts`, if the data has profiles. All ranks must ask at the same time."""
        if "profiles" not in self.data.manifest:
            return None
        return write_lifts(self.data, self.increment, self.world, self.scratch / "lifts")

    @property
    def validates(self) -> bool:
        return self.data.scorable("valid") and not (self.data.is_refit or self.is_update)

    @property
    def steps(self) -> int:
        return self.training.steps(self.config.batch_size)

    @property
    def full_batch(self) -> int:
        """The examples that keep one worker busy in a step."""
        return _FULL_BATCH

    @property
    def least_gain(self) -> float:
        """The share by which an epoch's score must rise, for training to be worth going on."""
        return 0

    @property
    def least_patience(self) -> int:
        """The epochs that a growing patience begins with."""
        return fewest_epochs(self.steps)

    def validates_after(self, epoch: int) -> bool:
        """The first and the last epoch are validated anyway."""
        return True

    def continued_refit(self, best_epoch: int) -> TrainConfig | None:
        """Return the settings of a refit that goes on from the tested weights, or None if it starts anew."""
        return None

    def batches(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, float]]:
        """For each step from `start` on: this rank's batch, on its device, and all ranks' examples."""
        return on_device(self.host_batches(epoch, start), self.world.device)

    def host_batches(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, float]]:
        seeds = [self.config.seed, self.world.rank, epoch]
        steps = enumerate(self.training.shuffled(self.config.batch_size, np.random.default_rng(seeds)))
        for step, (rows, count) in islice(steps, start, None):
            own, common = [*seeds, step + 1], [self.config.seed, 0, epoch, step + 1, 1]
            yield self.step_batch(rows, *map(np.random.default_rng, (own, common))), count

    def step_batch(self, rows: pa.Table, rng: np.random.Generator, common: np.random.Generator) -> Any:
        """`common` draws the same on every rank."""
        return self.batch(rows, rng)

    def row_gradients(self, batch: Any) -> dict[RowTable, RowGradient]:
        """After the backward pass: those of the sparse tables, for this rank's rows."""
        return {}

    def batch(self, rows: pa.Table, rng: np.random.Generator) -> Any:
        """Host tensors for the model's `forward`. Only a model that learns by gradient asks for them."""
        raise NotImplementedError

    @abstractmethod
    def tally(self, split: str, quick: bool) -> Tally:
        """Score this rank's share of a held-out split. `quick` may take a sample, and only the `goal`."""

    @torch.no_grad()
    @memory_advice("scoring held-out rows", "lower the model's sizes, or raise k_core")
    def evaluate(self, split: str, quick: bool = False) -> Metrics:
        """Every rank calls this and gets the metrics over all of them."""
        self.model.eval()
        _ = self.lifts  # only the ranks that meet a visitor would ask for them
        tally = self.tally(split, quick)
        totals = self.world.sum(np.array(list(tally.sums.values())))
        tally.sums = dict(zip(tally.sums, totals, strict=True))
        return tally.metrics()

    def validation(self) -> dict[str, Any]:
        """An epoch's validation, as the history records it."""
        metrics = self.evaluate("valid", quick=True)
        if self.goal not in metrics:  # the sample holds no positive
            metrics = self.evaluate("valid")
        return {"valid": metrics, "goal": self.goal, "score": metrics[self.goal]["mean"]}

    def beside_epochs(self) -> AbstractContextManager[object]:
        """Inside this context, work that no epoch depends on may go on in the background."""
        return nullcontext()

    def finish(self) -> None:  # noqa: B027
        """Work out what the best epoch's model still needs before it is tested and saved."""

    def described(self) -> dict[str, Any]:
        """What metrics.json says of how the held-out rows were scored."""
        return {}

    @abstractmethod
    def saved_tables(self) -> dict[str, Iterator[pa.Table]]:
        """This rank's share of each of the saved model's sharded tables."""

    def save_arrays(self, draft: Location) -> None:  # noqa: B027
        """Write folders of stored arrays into the new version, such as `draft / "signals"`.

        Every rank calls this. The manifest lists each such folder, and `Bundle.stored` opens it.
        """

    def saved_vectors(self) -> Computed | None:
        """Return this rank's range of the items' vectors, if the model has any."""
        return None

    def saved_tolerances(self) -> dict[str, float | np.ndarray]:
        """Return how far an update may move a row of the `vectors` or of a weight, and not write it again."""
        return {}
