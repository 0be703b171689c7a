"""The loop that trains every model, in one process or on each rank of many."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from time import monotonic
from typing import Any, cast

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from dist_rec.core.devices import uses_bf16, without_tf32
from dist_rec.core.errors import Diverged, memory_advice
from dist_rec.core.observer import Observer
from dist_rec.models.base import Trained
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import sparse_tables
from dist_rec.parallel.world import World
from dist_rec.training.adam import DenseAdam, RowAdam
from dist_rec.training.averaging import WeightAverage
from dist_rec.training.batch_size import batch_advice, batch_scale, scaled
from dist_rec.training.checkpoint_writer import CheckpointWriter
from dist_rec.training.checkpoints import FILE_ROWS, Checkpoints, Sharding
from dist_rec.training.schedules import clip_gradients, learning_rate, patience
from dist_rec.training.task import Task

_STEPS_BETWEEN_CHECKS = {"cpu": 10, "cuda": 100}  # reading the loss stalls a GPU


class Loop:
    @memory_advice("setting up the optimiser", "lower the model's sizes (the model.* keys)")
    def __init__(self, task: Task, checkpoints: Checkpoints, observer: Observer) -> None:
        self.task = task
        self.checkpoints = checkpoints
        self.observer = observer
        self.model = cast(Trained, task.model)
        self.world = task.world
        self.position = checkpoints.position()
        if not (self.position.epoch or self.position.step):  # a resumed run keeps its batch, on any workers
            self.position.batch_scale = batch_scale(task)
        self.config = task.config = scaled(task.config, self.position.batch_scale)
        checkpoints.load_weights(self.model, self.config.name, task.sharding)
        moments = checkpoints.read_moments(self.model, task.sharding)
        self.optimizer = DenseAdam(self.model, moments, self.model.parameter_groups())
        self.row_optimizer = RowAdam(self.model, moments, self._steps_done)
        del moments
        self.average = WeightAverage(
            self.model, self.config.averaging, checkpoints.read_average(self.model, task.sharding)
        )
        self.bf16 = uses_bf16(self.config.precision, self.world.device, self.model.gains_from_cpu_bf16)
        self.replica: torch.nn.Module = self.model
        if self.world.size > 1 and not task.sharding.names:
            self.replica = _replicated(self.model)
        self.world.barrier()  # every rank has read the checkpoint before the first may prune it
        self.writer = CheckpointWriter(checkpoints, _rows_in_files(task), self.world)
        # An update's few steps cost less than writing the tables, and its last weights are those it serves.
        self._writes = not (task.is_update and self.model.supports_warm_start and not self.config.averaging)
        self._clock = monotonic()

    @property
    def _steps_done(self) -> int:
        return self.position.epoch * self.task.steps + self.position.step

    def run(self, epochs: int, validate: bool, writing: ExitStack | None = None) -> None:
        """Train up to `epochs`, and leave the best epoch's weights in the model.

        On a GPU, the last checkpoint may take until the caller closes `writing`.
        """
        at = self.position
        if at.epoch or at.step:
            self._say(f"resuming after epoch {at.epoch}" + (f", step {at.step}" if at.step else ""))
        for message in batch_advice(self.task, at.batch_scale):
            self._say(message)
        try:
            self._train(epochs, validate)
        except BaseException:
            self.writer.abandon()
            raise
        best = self.writer.best
        if writing is not None and self.world.device.type == "cuda" and not self.world.any(best is None):
            writing.enter_context(self.writer.ending())
        else:
            self.writer.wait()
        if best is not None:
            self.model.load_state_dict(best)
        elif self._writes:
            self.checkpoints.load_best(self.model, self.config.name, at, self.task.sharding)
        self.model.eval()

    def _train(self, epochs: int, validate: bool) -> None:
        at = self.position
        every = self.config.validate_every

        def is_last(epoch: int) -> bool:
            gained = at.last_gain(self.task.least_gain) if validate else epoch
            return epoch >= epochs or epoch - gained >= patience(
                self.config, gained, self.task.least_patience
            )

        while not is_last(at.epoch):
            self.train_epoch()
            self._agree_on_statistics()
            epoch = at.epoch + 1
            is_due = epoch % every == 0 if every else self.task.validates_after(epoch)
            with self.average.applied():
                record = self._close_epoch(validate, epoch == 1 or is_due or is_last(epoch))
            is_saved = self.world.any(self._is_late) or not self.world.any(not self.writer.is_worthwhile)
            if is_saved or is_last(epoch):
                self._save()
            if self.world.any(self.world.leads and not self.observer.on_epoch(record)):
                if not (is_saved or is_last(epoch)):
                    self._save()
                break

    @memory_advice("training", "lower batch_size, or else the model's sizes")
    def train_epoch(self) -> None:
        at, steps = self.position, self.task.steps
        self.model.train()
        unread = torch.zeros((), device=self.world.device)
        between_checks = _STEPS_BETWEEN_CHECKS[self.world.device.type]
        with _without_denormals():
            for batch, count in self.task.batches(at.epoch, at.step):
                unread += self.step(batch, count)
                if at.step % between_checks == 0 or at.step == steps:
                    self._check(unread.item())
                    unread.zero_()

    def step(self, batch: Any, count: float) -> torch.Tensor:
        self._seed_step()
        loss = self.backward(batch, count)
        gradients = self.task.row_gradients(batch)
        if self.config.clip_norm:
            clip_gradients(
                self.model, gradients.values(), self.task.sharding.partition, self.config.clip_norm
            )
        lr = learning_rate(self.config, self._steps_done, self.task.steps)
        self.position.step += 1
        self.optimizer.step(lr)
        for name, table in self.row_optimizer.tables.items():
            change = self.row_optimizer.step(name, gradients[table], lr, self._steps_done)
            self.average.follow(name, gradients[table].rows, change)
        self.average.update(self._steps_done)
        return loss

    def backward(self, batch: Any, count: float) -> torch.Tensor:
        """Leave the gradient of the mean loss over the step's `count` examples; return this rank's part."""
        self.model.zero_grad()
        with nullcontext() if self.bf16 else without_tf32:
            with torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.bf16):
                loss = self.replica(batch) / count
            (loss * self.world.size).backward()  # DDP averages over ranks, and these parts must add
        if self.task.sharding.names:
            _average_gradients(self.model, self.world)
        return loss.detach()

    def _seed_step(self) -> None:
        """Dropout depends on the counters alone, so a resumed run draws what an unbroken one would."""
        counters = [self.config.seed, self.world.rank, self.position.epoch, self.position.step]
        seed = int(np.random.SeedSequence(counters).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @property
    def _is_late(self) -> bool:
        return monotonic() - self.writer.saved_at >= 60 * self.config.checkpoint_minutes

    def _check(self, loss: float) -> None:
        """All ranks agree that the loss is finite, and whether a checkpoint is due."""
        at = self.position
        total, due = self.world.sum([loss, self._is_late])
        if not math.isfinite(total):
            raise self._diverged("the loss is NaN or infinite")
        at.loss_sum += float(total)
        self.writer.poll()
        if self.world.leads:
            self.observer.on_progress(f"epoch {at.epoch + 1}", at.step, self.task.steps)
        if due and at.step < self.task.steps:
            self._require_finite_weights()
            self._agree_on_statistics()
            self._save()

    def _agree_on_statistics(self) -> None:
        """Average the batch norms' running statistics over the ranks, so all score and save one model.

        In a step each rank normalises its own examples: sharing would cost a collective for each
        layer, and torch's SyncBatchNorm has no CPU path.
        """
        for tensors in (self.model.state_dict(), self.average.values) if self.world.size > 1 else ():
            for name, value in tensors.items():
                if name.endswith((".running_mean", ".running_var")):
                    value.copy_(torch.from_numpy(self.world.sum(value.tolist()) / self.world.size))

    def _require_finite_weights(self) -> None:
        """A step can ruin the weights after its own loss was finite. Those must reach no checkpoint."""
        sums = torch.stack([weight.detach().sum().float() for weight in self.model.parameters()])
        if self.world.any(not sums.isfinite().all()):
            raise self._diverged("the weights are NaN or infinite")

    def _diverged(self, what: str) -> Diverged:
        return Diverged(f"{what} in epoch {self.position.epoch + 1}; try less than lr={self.config.lr:g}")

    def _close_epoch(self, validate: bool, is_due: bool) -> dict[str, Any]:
        """Without validation rows the latest epoch is the best, and with them the best that was validated."""
        at = self.position
        self._require_finite_weights()
        record: dict[str, Any] = {
            "epoch": at.epoch + 1,
            "loss": at.loss_sum / at.step,
            "refit": self.task.data.is_refit,
        }
        if validate and is_due:
            record |= self.task.validation()
        at.epoch, at.step, at.loss_sum = at.epoch + 1, 0, 0.0
        is_first = not (validate and at.best_epoch)
        if is_first or (is_due and record["score"] > at.best["score"]):
            at.best_epoch = at.epoch
            if self._writes:
                self.writer.keep_best(at.epoch, self.model.state_dict() | self.average.tables)
        self._tick()
        at.history.append(record | {"seconds": at.seconds, "best_epoch": at.best_epoch})
        return at.history[-1]

    def _tick(self) -> None:
        now = monotonic()
        self.position.seconds += now - self._clock
        self._clock = now

    def _save(self) -> None:
        if not self._writes:
            return
        self._tick()
        sets = {
            "weights": self.model.state_dict(),
            "average": self.average.tensors(),
            "optimizer": self.optimizer.moments | self.row_optimizer.moments,
        }
        self.writer.save(self.position, sets)

    def _say(self, message: str) -> None:
        if self.world.leads:
            self.observer.on_message(message)


def _rows_in_files(task: Task) -> Sharding:
    """Return the tensors that a checkpoint divides by rows: sharded ones, or one worker's large tables."""
    tables = sparse_tables(task.model)
    rows = max((len(table.weight) for table in tables.values()), default=0)
    if task.world.size > 1 or rows <= FILE_ROWS:
        return task.sharding
    return Sharding(Partition(rows), frozenset(tables))


def _replicated(model: Trained) -> DistributedDataParallel:
    # torch 2.13 deprecates `broadcast_buffers`, but its successor still copies every buffer at the start.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return DistributedDataParallel(
            model,
            find_unused_parameters=not model.uses_every_weight,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
        )


def _average_gradients(model: Trained, world: World) -> None:
    """Of the few dense weights beside sharded tables, in one collective.

    DDP would copy the first rank's tables over the others. It also reorders its buckets after the first step,
    so that a run which resumed on three or more ranks would round differently.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if weights:
        own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        means = world.add_up(torch.cat([gradient.flatten() for gradient in own])).div_(world.size)
        for weight, mean in zip(weights, means.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = mean.view_as(weight)


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Weights and moments that decay towards zero make CPU arithmetic many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
