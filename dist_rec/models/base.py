"""What the loop, the bundle and the commands need of a model.

A model joins one way of learning (`Trained` or `Fitted`) to one way of scoring (from `item_scoring`
or `article_scoring`). What else it can do is a method with a default, so that no caller needs to know
which model it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.config import ModelConfig
from dist_rec.core.errors import CannotFit, Diverged
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData


class Statistics(nn.Module):
    """Tensors of any shape that follow from the data alone.

    A saved model holds them. Checkpoints do not, since a resumed run works them out again.
    """

    anchor: Tensor  # empty; it tells the device of a model that has no other tensor yet

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchor", torch.empty(0), persistent=False)
        self._arrays: dict[str, np.ndarray] = {}

    def keep(self, **tensors: Tensor) -> None:
        for name, value in tensors.items():
            self.register_buffer(name, value.to(self.anchor.device).contiguous(), persistent=False)
            self._arrays.pop(name, None)

    def on_host(self, name: str) -> np.ndarray:
        """A tensor as an array. It leaves a GPU only once for each `keep`."""
        if name not in self._arrays:
            self._arrays[name] = self[name].cpu().numpy()
        return self._arrays[name]

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)


class Model(nn.Module, ABC):
    """Built from its config and the data's sizes alone, so that loading one needs no data."""

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    kind: ClassVar[str]  # the kind of prepared data that it learns from
    needs_text: ClassVar[bool] = False
    predicts_next: bool = False  # if so, it reads an undated history in the order given
    supports_warm_start: ClassVar[bool] = False  # in an update; if not, it is fitted again
    seeded: ClassVar[bool] = True  # whether `seed` changes the result
    fits_on_gpu: ClassVar[bool] = True  # if not, `tune` and `compare` reserve none for it
    has_vectors: ClassVar[bool] = True  # that an index can search
    serving_keys: ClassVar[tuple[str, ...]] = ()  # the keys of `export` and `evaluate` that only it takes
    learns_by_gradient: ClassVar[bool]

    def __init__(self, config: Any, sizes: Sizes) -> None:
        super().__init__()
        self.check(config, sizes)
        self.config = config
        self.sizes = sizes
        self.statistics = Statistics()

    @property
    def device(self) -> torch.device:
        return self.statistics.anchor.device

    @property
    def reads_sentences(self) -> bool:
        """Whether it needs the vectors of the data's sentence encoder."""
        return False

    @classmethod
    def may_read_sentences(cls) -> bool:
        """Under any config."""
        return cls.reads_sentences is not Model.reads_sentences

    @classmethod
    def scores_whole_catalogue(cls, config: Any) -> bool:
        """Whether it scores the items without rows too."""
        return False

    def initialise(self, data: TrainingData) -> None:
        """Take word vectors and statistics from the data, before training."""

    def described(self) -> dict[str, Any]:
        """What metrics.json says of the trained model, beside its scores."""
        return {}

    def fitted_on_validation(self) -> dict[str, Tensor]:
        """The weights that need validation rows. A refit has none, and so takes these over."""
        return {}

    def settled_config(self) -> Any:
        """Return the config for a warm start, with what followed from the data's sizes fixed."""
        return self.config

    def tensors(self) -> dict[str, Tensor]:
        """What a saved model holds."""
        kept = self.statistics.named_buffers("statistics")
        return self.state_dict() | {
            name: value for name, value in kept if value is not self.statistics.anchor
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Adopt what `tensors` gave. Nothing is copied, so mapped tensors stay mapped."""
        prefix = "statistics."
        self.statistics.keep(
            **{n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        )
        weights = {name: value for name, value in tensors.items() if not name.startswith(prefix)}
        self.load_state_dict(weights, assign=True)

    @property
    def signals(self) -> dict[str, Mapping[str, np.ndarray]]:
        """What a saved model holds beside its `tensors`, by the names of its folders under `signals/`."""
        return {}

    def set_signals(self, parts: dict[str, Mapping[str, np.ndarray]]) -> None:
        """Adopt what `signals` gave."""

    @classmethod
    def check(cls, config: Any, sizes: Sizes) -> None:
        """Refuse data or settings that cannot work. Commands call this before they start anything."""
        if cls.needs_text and not sizes.words:
            raise CannotFit("this model needs review text, and the data has none")

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        """Fitting them takes longer than training some models."""
        return True

    @classmethod
    def wants_text(cls, config: Any) -> bool:
        """Whether it would read review text, if the data had any."""
        return cls.needs_text

    @classmethod
    def idle_keys(cls, config: Any, sizes: Sizes) -> set[str]:
        """Hyperparameters that have no effect with this config and data, so are not worth searching."""
        return set()


class Trained(Model):
    """Learns by gradient, in the one loop."""

    learns_by_gradient = True
    gains_from_cpu_bf16: bool = False  # if so, `precision=auto` takes it on a CPU that has it

    @property
    def uses_every_weight(self) -> bool:
        """In every step. Otherwise DDP must look for unused ones, which costs a collective and a sync."""
        return False

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """The loss summed over the batch, which may be empty. The loop divides by the global count."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Adam's groups. An L2 penalty goes here as `weight_decay`, which the fused step adds for free.

        A group with `lr_scale` learns at that multiple of `lr`.
        """
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]


class Blended(Trained):
    """Adds up several scores. Their weights are fitted on validation rows, not by gradient."""

    parts: list[str]  # the names of the scores, which are the columns of `blend`
    blend: nn.Parameter

    @abstractmethod
    def usual_blend(self) -> Tensor:
        """The weights that fitting starts from, and that stay where there are no validation rows."""

    @abstractmethod
    def described_blend(self) -> dict[str, Any]: ...

    def described(self) -> dict[str, Any]:
        return {"blend": self.described_blend()}

    def fitted_on_validation(self) -> dict[str, Tensor]:
        return {"blend": self.blend}


class Fitted(Model):
    """Learns in one call, in closed form or in a library. Its state is buffers of any shape."""

    fits_on_gpu = False

    learns_by_gradient = False

    @abstractmethod
    def fit(self, data: TrainingData, seed: int) -> None:
        """Register the buffers, on the CPU."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        for name, value in state_dict.items():
            self.register_buffer(name, value)


class ScoredOnHost(Fitted):
    """Scores with NumPy or SciPy, so its buffers stay on the host whatever its `device` is."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.statistics.to(*args, **kwargs)
        return self


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise Diverged("the model's scores are NaN or infinite; try a lower lr")
    return values
