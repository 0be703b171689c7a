"""The loop's state on disk, as safetensors and JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from dist_rec.errors import DistRecError
from dist_rec.manifest import holds, read_manifest, write_manifest
from dist_rec.storage import Location

Weights = dict[str, torch.Tensor]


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


def write_tensors(file: Location, tensors: Weights) -> None:
    file.write_bytes(
        safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in tensors.items()})
    )


def read_tensors(file: Location) -> Weights:
    try:
        return safetensors.torch.load(file.read_bytes())
    except SafetensorError as error:
        raise DistRecError(f"cannot read {file}: {error}") from error


class Checkpoints:
    """Keeps the latest checkpoint in `folder`. An older one goes only once a newer one is complete."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def _all(self) -> list[Location]:
        return [child for child in self.folder.children() if child.name.startswith("epoch-")]

    def latest(self) -> Location | None:
        return next((child for child in reversed(self._all()) if holds(child, "checkpoint")), None)

    def position(self) -> Position:
        latest = self.latest()
        return Position(**read_manifest(latest, "checkpoint")["position"]) if latest else Position()

    def read(self, name: str) -> Weights:
        """One set of tensors of the latest checkpoint; empty if there is no checkpoint."""
        latest = self.latest()
        return read_tensors(latest / f"{name}.safetensors") if latest else {}

    def save(self, position: Position, sets: dict[str, Weights]) -> None:
        target = self.folder / f"epoch-{position.epoch:06d}-step-{position.step:09d}"
        for name, tensors in sets.items():
            write_tensors(target / f"{name}.safetensors", tensors)
        write_manifest(target, "checkpoint", {"position": asdict(position)})
        for other in self._all():
            if other != target:
                other.delete()


def optimizer_tensors(optimizer: torch.optim.Optimizer) -> Weights:
    moments = optimizer.state_dict()["state"]
    return {f"{number}.{name}": value for number, state in moments.items() for name, value in state.items()}


def load_optimizer(optimizer: torch.optim.Optimizer, tensors: Weights) -> None:
    moments: dict[int, Weights] = {}
    for key, value in tensors.items():
        number, _, name = key.partition(".")
        moments.setdefault(int(number), {})[name] = value
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
