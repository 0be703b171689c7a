"""The loop that trains every model, in one process or on each rank of many."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic
from typing import Any, cast

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from dist_rec.devices import on_device, uses_bf16, without_tf32
from dist_rec.errors import Diverged, memory_advice
from dist_rec.models.base import Trained
from dist_rec.observer import Observer
from dist_rec.training.adam import DenseAdam, RowAdam
from dist_rec.training.averaging import WeightAverage
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.task import Task

_STEPS_BETWEEN_CHECKS = 10  # reading the loss stalls a GPU, so it is not read at every step


class Loop:
    @memory_advice("setting up the optimiser", "lower the model's sizes (the model.* keys)")
    def __init__(self, task: Task, checkpoints: Checkpoints, observer: Observer) -> None:
        self.task, self.checkpoints, self.observer = task, checkpoints, observer
        self.model = cast(Trained, task.model)
        self.config = task.config
        self.world = task.world
        self.position, moments = checkpoints.position(), checkpoints.read("optimizer")
        if weights := checkpoints.read("weights"):
            self.model.load_state_dict(weights)
        self.optimizer = DenseAdam(self.model, self.config.lr, moments)
        self.row_optimizer = RowAdam(self.model, self.config.lr, self.world, moments)
        self.average = WeightAverage(self.model, self.config.averaging, checkpoints.read("average"))
        self.bf16 = uses_bf16(self.config.precision, self.world.device)
        self.replica: torch.nn.Module = self.model
        if self.world.size > 1 and any(weight.requires_grad for weight in self.model.parameters()):
            self.replica = _replicated(self.model)
        self.world.barrier()  # every rank has read the checkpoint before the first may prune it
        self._clock = self._saved_at = monotonic()

    def run(self, epochs: int, validate: bool) -> None:
        """Train up to `epochs`, and leave the best epoch's weights in the model."""
        at, patience = self.position, self.config.patience or math.inf
        if at.epoch or at.step:
            self._say(f"resuming after epoch {at.epoch}" + (f", step {at.step}" if at.step else ""))
        while at.epoch < epochs and at.epoch - at.best_epoch < patience:
            self.train_epoch()
            self._agree_on_statistics()
            with self.average.applied():
                record = self._close_epoch(validate)
            self._save()
            if self.world.any(self.world.leads and not self.observer.on_epoch(record)):
                break
        self.model.load_state_dict(self.checkpoints.read_best(at))
        self.model.eval()

    @memory_advice("training", "lower batch_size, or else the model's sizes")
    def train_epoch(self) -> None:
        at, steps = self.position, self.task.steps
        self.model.train()
        unread = torch.zeros((), device=self.world.device)
        with _without_denormals():
            for batch, count in on_device(self.task.batches(at.epoch, at.step), self.world.device):
                unread += self.step(batch, count)
                if at.step % _STEPS_BETWEEN_CHECKS == 0 or at.step == steps:
                    self._check(unread.item())
                    unread.zero_()

    def step(self, batch: Any, count: int) -> torch.Tensor:
        self._seed_step()
        loss = self.backward(batch, count)
        self.position.step += 1
        done, gradients = (
            self.position.epoch * self.task.steps + self.position.step,
            self.row_optimizer.gradients(),
        )
        for name, (rows, _) in gradients.items():
            self.average.catch_up(name, rows)
        self.optimizer.step()
        self.row_optimizer.step(gradients, done)
        self.average.update(done)
        return loss

    def backward(self, batch: Any, count: int) -> torch.Tensor:
        """Leave the gradient of the mean loss over the step's `count` examples; return this rank's part."""
        self.model.zero_grad()
        with nullcontext() if self.bf16 else without_tf32:
            with torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.bf16):
                loss = self.replica(batch) / count
            (loss * self.world.size).backward()  # DDP averages over ranks, and these parts must add
        return loss.detach()

    def _seed_step(self) -> None:
        """Dropout depends on the counters alone, so a resumed run draws what an unbroken one would."""
        counters = [self.config.seed, self.world.rank, self.position.epoch, self.position.step]
        seed = int(np.random.SeedSequence(counters).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _check(self, loss: float) -> None:
        """All ranks agree that the loss is finite, and whether a checkpoint is due."""
        at = self.position
        late = monotonic() - self._saved_at >= 60 * self.config.checkpoint_minutes
        total, due = self.world.sum([loss, late])
        if not math.isfinite(total):
            raise self._diverged("the loss is NaN or infinite")
        at.loss_sum += float(total)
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
        if not torch.stack([weight.detach().sum() for weight in self.model.parameters()]).isfinite().all():
            raise self._diverged("the weights are NaN or infinite")

    def _diverged(self, what: str) -> Diverged:
        return Diverged(f"{what} in epoch {self.position.epoch + 1}; try less than lr={self.config.lr:g}")

    def _close_epoch(self, validate: bool) -> dict[str, Any]:
        at = self.position
        self._require_finite_weights()
        record: dict[str, Any] = {
            "epoch": at.epoch + 1,
            "loss": at.loss_sum / at.step,
            "refit": self.task.data.is_refit,
        }
        if validate:
            record |= self.task.validation()
        at.epoch, at.step, at.loss_sum = at.epoch + 1, 0, 0.0
        if not (validate and at.best_epoch) or record["score"] > at.best["score"]:
            at.best_epoch = at.epoch
            if self.world.leads:
                self.checkpoints.save_best(at.epoch, self.model.state_dict())
        self._tick()
        at.history.append(record | {"seconds": at.seconds, "best_epoch": at.best_epoch})
        return at.history[-1]

    def _tick(self) -> None:
        now = monotonic()
        self.position.seconds += now - self._clock
        self._clock = now

    def _save(self) -> None:
        self._tick()
        if self.world.leads:
            moments = self.optimizer.moments | self.row_optimizer.moments
            sets = {
                "weights": self.model.state_dict(),
                "average": self.average.tensors(),
                "optimizer": moments,
            }
            self.checkpoints.save(self.position, sets)
        self._saved_at = monotonic()

    def _say(self, message: str) -> None:
        if self.world.leads:
            self.observer.on_message(message)


def _replicated(model: torch.nn.Module) -> DistributedDataParallel:
    # torch 2.13 deprecates `broadcast_buffers`, but its successor still copies every buffer at the start.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # A rank whose batch has no review leaves the review encoder unused.
        return DistributedDataParallel(
            model, find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Weights and moments that decay towards zero make CPU arithmetic many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
