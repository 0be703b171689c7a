"""The loop's state on disk, as safetensors and JSON."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowTable, Table, read_rows, sparse_tables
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

    def last_gain(self, least: float) -> int:
        """Return the last epoch whose score exceeded that of the gain before it by more than this share."""
        epoch = 0
        score = 0.0
        for record in self.history:
            if "score" in record and (not epoch or record["score"] > (1 + least) * score):
                epoch, score = record["epoch"], record["score"]
        return epoch


@dataclass(frozen=True)
class Sharding:
    """The tensors whose rows are divided among the ranks. `NAME.anything` is divided as `NAME` is."""

    partition: Partition
    names: frozenset[str]

    def holds(self, key: str) -> bool:
        return key in self.names or key.rpartition(".")[0] in self.names


UNSHARDED = Sharding(Partition(0), frozenset())
_BOUNDS = "row_bounds"  # in a set's main file, if the rows of some tensors lie in further files
FILE_ROWS = 2**16  # writing and reading hold no more rows of a table than one file has
# A `RowTable` stands for its rows as they are read, which may be shifted by the moving average.
State = Mapping[str, Table]


def _write_set(folder: Location, name: str, state: State, sharding: Sharding) -> None:
    partition = sharding.partition
    own = partition.own
    divided = {key: value for key, value in state.items() if sharding.holds(key)}
    for rows in partition.own_blocks(FILE_ROWS) if sharding.names else ():
        file = _rows_file(folder, name, own.start + rows.start, own.start + rows.stop)
        write_tensors(file, {key: _values(value, rows) for key, value in divided.items()})
    if partition.rank == 0:
        tensors = {key: _values(value) for key, value in state.items() if key not in divided}
        if sharding.names:
            starts = [start for ends in pairwise(partition.bounds) for start in range(*ends, FILE_ROWS)]
            tensors[_BOUNDS] = torch.tensor([*starts, partition.rows])
        write_tensors(folder / f"{name}.safetensors", tensors)


def _values(table: Table, rows: slice = slice(None)) -> Tensor:
    if isinstance(table, RowTable):
        return read_rows(table, rows)
    return table[rows] if table.dim() else table


def _read_set(folder: Location, name: str, sharding: Sharding, into: Weights | None = None) -> Weights:
    """Return this rank's rows, however many ranks wrote them. Those that fit a tensor of `into` go there."""
    tensors = read_tensors(folder / f"{name}.safetensors")
    own = sharding.partition.own if sharding.names else slice(0, sys.maxsize)
    if _BOUNDS not in tensors:
        return {
            key: value[own] if sharding.holds(key) and value.dim() else value
            for key, value in tensors.items()
        }
    bounds = tensors.pop(_BOUNDS).tolist()
    count = min(own.stop, bounds[-1]) - own.start
    for start, stop in pairwise(bounds):
        if start < own.stop and own.start < stop:
            for key, value in read_tensors(_rows_file(folder, name, start, stop)).items():
                if key not in tensors:
                    shape = count, *value.shape[1:]
                    given = (into or {}).get(key)
                    tensors[key] = value.new_empty(shape) if given is None or given.shape != shape else given
                rows = value[max(0, own.start - start) : own.stop - start]
                tensors[key][max(0, start - own.start) :][: len(rows)] = rows
    return tensors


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

    def read(self, name: str, sharding: Sharding = UNSHARDED, into: Weights | None = None) -> Weights:
        """One set of tensors of the latest checkpoint; empty if there is no checkpoint."""
        latest = self.latest()
        with self._naming_a_remedy():
            return _read_set(latest, name, sharding, into) if latest else {}

    def load_weights(self, model: torch.nn.Module, name: str, sharding: Sharding = UNSHARDED) -> None:
        """Give the model called `name` the weights of the latest checkpoint, if there is one."""
        if weights := self.read("weights", sharding, model.state_dict()):
            model.load_state_dict(upgrade_weights(name, weights, model.state_dict()))

    def load_best(
        self, model: torch.nn.Module, name: str, position: Position, sharding: Sharding = UNSHARDED
    ) -> None:
        with self._naming_a_remedy():
            weights = _read_set(self.folder, _best_name(position.best_epoch), sharding, model.state_dict())
        model.load_state_dict(upgrade_weights(name, weights, model.state_dict()))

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

    def save_best(self, epoch: int, weights: State, sharding: Sharding = UNSHARDED) -> None:
        _write_set(self.folder, _best_name(epoch), weights, sharding)

    def save(self, position: Position, sets: dict[str, Weights]) -> None:
        """`write` and `complete`, for a checkpoint that one rank writes."""
        self.write(position, sets)
        self.complete(position)

    def write(self, position: Position, sets: Mapping[str, State], sharding: Sharding = UNSHARDED) -> None:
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
