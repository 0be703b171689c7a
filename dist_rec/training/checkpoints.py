"""The loop's state on disk, as safetensors and JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from dist_rec.errors import DistRecError, Interrupted
from dist_rec.io.manifest import holds, read_manifest, write_manifest
from dist_rec.io.storage import Location
from dist_rec.io.tensors import Weights, read_tensors, write_tensors

_OURS = ("epoch-", "best-", ".")


@dataclass
class Position:
    """How far a run has come. Randomness is derived from these counters, so none is stored."""

    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished of the next epoch
    loss_sum: float = 0.0  # over those steps
    seconds: float = 0.0
    best_epoch: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def best(self) -> dict[str, Any]:
        return self.history[self.best_epoch - 1]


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

    def read(self, name: str) -> Weights:
        """One set of tensors of the latest checkpoint; empty if there is no checkpoint."""
        latest = self.latest()
        with self._naming_a_remedy():
            return read_tensors(latest / f"{name}.safetensors") if latest else {}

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

    def _best(self, epoch: int) -> Location:
        return self.folder / f"best-{epoch:06d}.safetensors"

    def read_best(self, position: Position) -> Weights:
        with self._naming_a_remedy():
            return read_tensors(self._best(position.best_epoch))

    def save_best(self, epoch: int, weights: Weights) -> None:
        write_tensors(self._best(epoch), weights)

    def save(self, position: Position, sets: dict[str, Weights]) -> None:
        target = self.folder / f"epoch-{position.epoch:06d}-step-{position.step:09d}"
        target.delete()  # what a killed worker left of it
        try:
            for name, tensors in sets.items():
                write_tensors(target / f"{name}.safetensors", tensors)
            write_manifest(target, "checkpoint", {"position": asdict(position)})
        except Interrupted:
            target.delete()  # on a full disk, it holds the room that a second try needs
            raise
        for other in self.folder.children():
            if other not in (target, self._best(position.best_epoch)) and other.name.startswith(_OURS):
                other.delete()
