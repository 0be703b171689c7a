"""The loop's state on disk, as safetensors and JSON."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import torch

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import sparse_tables
from dist_rec.storage.manifest import holds, read_manifest, write_manifest
from dist_rec.storage.migrate.tensors import upgrade_average, upgrade_moments, upgrade_weights
from dist_rec.storage.storage import Location
from dist_rec.storage.tensors import Weights, read_tensors, write_tensors

_OURS = ("epoch-", "best-", ".")


@dataclass
class Position:
    """How far a run has come. Randomness is derived from these counters, so none is stored."""

    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished of the next epoch
    loss_sum: float = 0.0  # over those steps
    seconds: float = 0.0
    best_epoch: int = 0
    batch_scale: int = 1  # what `scale_batch` multiplied the batch by
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def best(self) -> dict[str, Any]:
        return self.history[self.best_epoch - 1]


@dataclass(frozen=True)
class Sharding:
    """The tensors whose rows are divided among the ranks. `NAME.anything` is divided as `NAME` is."""

    partition: Partition
    names: frozenset[str]

    def holds(self, key: str) -> bool:
        return key in self.names or key.rpartition(".")[0] in self.names


UNSHARDED = Sharding(Partition(0), frozenset())
_BOUNDS = "row_bounds"  # in a set's main file, if its sharded tensors lie in a file for each rank


def _write_set(folder: Location, name: str, tensors: Weights, sharding: Sharding) -> None:
    partition = sharding.partition
    if sharding.names:
        rows = {key: value for key, value in tensors.items() if sharding.holds(key)}
        write_tensors(_rows_file(folder, name, partition.own.start, partition.own.stop), rows)
        tensors = {key: value for key, value in tensors.items() if key not in rows}
        tensors[_BOUNDS] = torch.tensor(partition.bounds)
    if partition.rank == 0:
        write_tensors(folder / f"{name}.safetensors", tensors)


def _read_set(folder: Location, name: str, sharding: Sharding) -> Weights:
    """This rank's rows, however many ranks wrote them."""
    tensors = read_tensors(folder / f"{name}.safetensors")
    own = sharding.partition.own if sharding.names else slice(0, sys.maxsize)
    if _BOUNDS not in tensors:
        return {
            key: value[own] if sharding.holds(key) and value.dim() else value
            for key, value in tensors.items()
        }
    parts = defaultdict(list)
    for start, stop in pairwise(tensors.pop(_BOUNDS).tolist()):
        if start < own.stop and own.start < stop:
            for key, value in read_tensors(_rows_file(folder, name, start, stop)).items():
                parts[key].append(value[max(0, own.start - start) : own.stop - start])
    return tensors | {key: torch.cat(values) for key, values in parts.items()}


def _rows_file(folder: Location, name: str, start: int, stop: int) -> Location:
    return folder / f"{name}.rows-{start}-{stop}.safetensors"


class Checkpoints:
    """Keeps the latest checkpoint in `folder`. An older one goes only once a newer one is complete.

    The best epoch's weights lie beside it, written once, so that no worker has to keep them in memory.
    """

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def _all(self) -> list[Location]:
        return [child for child in self.folder.children() if child.name.startswith("epoch-")]

    def latest(self) -> Location | None:
        with self._naming_a_remedy():
            return next((child for child in reversed(self._all()) if holds(child, "checkpoint")), None)

    def position(self) -> Position:
        latest = self.latest()
        try:
            return Position(**read_manifest(latest, "checkpoint")["position"]) if latest else Position()
        except (KeyError, TypeError) as error:
            raise self._damaged(f"the manifest of {latest} holds no position") from error

    def read(self, name: str, sharding: Sharding = UNSHARDED) -> Weights:
        """One set of tensors of the latest checkpoint; empty if there is no checkpoint."""
        latest = self.latest()
        with self._naming_a_remedy():
            return _read_set(latest, name, sharding) if latest else {}

    def load_weights(self, model: torch.nn.Module, name: str, sharding: Sharding = UNSHARDED) -> None:
        """Give the model called `name` the weights of the latest checkpoint, if there is one."""
        if weights := self.read("weights", sharding):
            model.load_state_dict(upgrade_weights(name, weights, model.state_dict()))

    def load_best(
        self, model: torch.nn.Module, name: str, position: Position, sharding: Sharding = UNSHARDED
    ) -> None:
        model.load_state_dict(upgrade_weights(name, self.read_best(position, sharding), model.state_dict()))

    def read_moments(self, model: torch.nn.Module, sharding: Sharding) -> Weights:
        return upgrade_moments(self.read("optimizer", sharding), sparse_tables(model))

    def read_average(self, model: torch.nn.Module, sharding: Sharding) -> Weights:
        """The model must have the checkpoint's weights already."""
        return upgrade_average(self.read("average", sharding), sparse_tables(model))

    @contextmanager
    def _naming_a_remedy(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:  # the store failed, and the checkpoint may well be whole
            raise
        except DistRecError as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, fault: str) -> DistRecError:
        """Nothing is deleted unasked: the user may have a copy, and hours of training in it."""
        trials = self.folder.parent / "trials"  # `tune` copies its winner's checkpoint from there
        folders = f"{self.folder} and {trials}/*/checkpoints" if trials.exists() else self.folder
        return DistRecError(
            f"{fault}; restore the checkpoint from a copy, or delete {folders} to train from the start"
        )

    def read_best(self, position: Position, sharding: Sharding = UNSHARDED) -> Weights:
        with self._naming_a_remedy():
            return _read_set(self.folder, _best_name(position.best_epoch), sharding)

    def save_best(self, epoch: int, weights: Weights, sharding: Sharding = UNSHARDED) -> None:
        _write_set(self.folder, _best_name(epoch), weights, sharding)

    def save(self, position: Position, sets: dict[str, Weights]) -> None:
        """`write` and `complete`, for a checkpoint that one rank writes."""
        self.write(position, sets)
        self.complete(position)

    def write(self, position: Position, sets: dict[str, Weights], sharding: Sharding = UNSHARDED) -> None:
        with self._undone_on_failure(position):
            for name, tensors in sets.items():
                _write_set(self._target(position), name, tensors, sharding)

    def complete(self, position: Position) -> None:
        """Once every rank has written its part, one makes it the latest checkpoint."""
        target, best = self._target(position), f"{_best_name(position.best_epoch)}."
        with self._undone_on_failure(position):
            write_manifest(target, "checkpoint", {"position": asdict(position)})
        for other in self.folder.children():
            if other != target and other.name.startswith(_OURS) and not other.name.startswith(best):
                other.delete()

    @contextmanager
    def _undone_on_failure(self, position: Position) -> Iterator[None]:
        """On a full disk, half a checkpoint holds the room that a second try needs."""
        try:
            yield
        except Interrupted:
            self._target(position).delete()
            if position.best_epoch != self.position().best_epoch:
                for file in self.folder.children():
                    if file.name.startswith(f"{_best_name(position.best_epoch)}."):
                        file.delete()
            raise

    def _target(self, position: Position) -> Location:
        return self.folder / f"epoch-{position.epoch:06d}-step-{position.step:09d}"


def _best_name(epoch: int) -> str:
    return f"best-{epoch:06d}"
