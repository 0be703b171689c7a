"""Models: tensors in, tensors out. `configs/model/NAME.yaml` holds each name's defaults."""

from dist_rec.errors import DistRecError, nearest
from dist_rec.models.base import Model
from dist_rec.models.polar.model import Polar
from dist_rec.models.tafa.model import Tafa

MODELS: dict[str, type[Model]] = {
    "tafa": Tafa,
    "tafa_base": Tafa,
    "tafa_base_nce": Tafa,
    "tafa_base_review": Tafa,
    "tafa_base_nce_review": Tafa,
    "polar": Polar,
    "polar_loc": Polar,
    "polar_glo": Polar,
}


def model_class(name: str) -> type[Model]:
    if name not in MODELS:
        raise DistRecError(f"unknown model {name!r}; the nearest is {nearest(name, MODELS)!r}")
    return MODELS[name]
