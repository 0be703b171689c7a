"""What a comparison's `models=` names: a model or a preset, each with the keys that are its alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dist_rec.config import (
    CompareConfig,
    DataOptions,
    DeviceOptions,
    ProtocolOptions,
    ScopeOptions,
    TuneConfig,
    shown,
    subset,
)
from dist_rec.config.composition import compose_model_config, given_keys, model_of_preset, presets
from dist_rec.core.errors import DistRecError, nearest
from dist_rec.data.prepared import Prepared
from dist_rec.models import MODELS, model_class
from dist_rec.models.base import Model

_SCORING = DataOptions, ProtocolOptions, ScopeOptions  # scores compare only if these are the same
_OF_ALL = {"data", "out", "seed", "workers", "mlflow", "replace"} | {
    key for part in (*_SCORING, DeviceOptions) for key in vars(part())
}


@dataclass(frozen=True)
class Entry:
    label: str  # of its row and its folder
    name: str  # of the model
    words: tuple[str, ...] = ()  # as `tune` takes them

    @classmethod
    def of(cls, label: str, words: Sequence[str] = ()) -> "Entry":
        """`words` are a comparison's `LABEL.key=value`, of all its models."""
        own = tuple(word.partition(".")[2] for word in words if word.partition(".")[0] == label)
        for key in given_keys(own):
            if key.partition(".")[0] in _OF_ALL:
                raise DistRecError(f"{label}.{key}: all models of a comparison share that key; give {key}=")
        if label in presets():
            return cls(label, model_of_preset(label), (f"preset={label}", *own))
        if label not in MODELS:
            known = [*MODELS, *presets()]
            raise DistRecError(f"unknown model {label!r}; the nearest is {nearest(label, known)!r}")
        return cls(label, label, own)

    @property
    def kind(self) -> type[Model]:
        return model_class(self.name)

    def alone(self) -> TuneConfig:
        """Return the search that `tune` would make of it."""
        return compose_model_config(TuneConfig, self.name, self.kind.Config(), self.words)

    def search(self, config: CompareConfig, data: Prepared, out: str) -> TuneConfig:
        """Return its search on the comparison's data and protocol. Its own keys may change the budget."""
        search = self.alone()
        budget: dict[str, Any] = {"trials": config.trials, "minutes": config.minutes}
        budget["epochs"] = min(search.epochs, config.epochs or search.epochs)
        shared = {key: value for key, value in budget.items() if key not in given_keys(self.words)}
        shared |= vars(DataOptions()) | subset(config, DeviceOptions) | subset(config, ProtocolOptions)
        if data.kind == "articles":
            shared |= subset(config, ScopeOptions)
        return replace(
            search, data=data.folder.uri, out=out, workers=config.workers, mlflow=config.mlflow, **shared
        )

    def overruled(self, config: CompareConfig, data: Prepared) -> list[str]:
        """Return the settings of its preset that the comparison's own replace."""
        alone = self.alone()
        used = vars(config) | data.options
        return [
            f"{key}={shown(getattr(alone, key))}"
            for part in _SCORING
            for key, usual in vars(part()).items()
            if getattr(alone, key) not in (usual, used[key])
        ]


def split_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words of the whole comparison, and those that begin with a model's or a preset's name."""
    labels = {*MODELS, *presets()}
    own = [word for word in words if "." in word.partition("=")[0] and word.partition(".")[0] in labels]
    return [word for word in words if word not in own], own


def require_named(words: Sequence[str], labels: Sequence[str]) -> None:
    for key in given_keys(words):
        if (label := key.partition(".")[0]) not in labels:
            raise DistRecError(f"{key}: {label} is not among the models, which are {', '.join(labels)}")
