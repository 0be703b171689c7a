"""Where a RUN keeps what belongs to its model."""

from collections.abc import Mapping
from typing import Any

from dist_rec.storage.manifest import digest, holds
from dist_rec.storage.storage import MANIFEST, Location, storage_root

TESTED = "tested"  # the model that the RUN's metrics were measured on
RETRAINED = "retrained"  # a model that waits to be given the updates of the one that it replaces
TRAINING_DATA = "training-"  # begins the name of the data that a training read
_TRAINING_KEYS = (
    "lr",
    "batch_size",
    "scale_batch",
    "lr_schedule",
    "warmup_steps",
    "clip_norm",
    "averaging",
    "seed",
    "precision",
)


def run_of(model: Location) -> Location | None:
    """The RUN that a model folder lies in, unless it was moved out."""
    return model.parent if model.name == "model" and holds(model.parent, "run") else None


def holds_work(run: Location) -> bool:
    """Whether there is a checkpoint or a model. A run that failed before its first has nothing to lose."""
    return any(name.endswith(f"/{MANIFEST}") and not name.startswith("data/") for name in run.listing())


def data_store(model: Location) -> Location:
    """Return the folder of a model's data. That holds the users' text, so it is never inside the model's."""
    if model.name in ("model", TESTED, RETRAINED) and holds(model.parent, "run"):
        return model.parent / "data"
    return storage_root() / "updates" / digest(model.uri)


def stored_tables() -> Location:
    """Return the folder in which the Python API stores the tables that it is given."""
    return storage_root() / "tables"


def training_data_name(content: Any) -> str:
    return TRAINING_DATA + digest(content)


def training_record(settings: Mapping[str, Any], best_epoch: int) -> dict[str, Any]:
    """Return what a version records of its training, for its updates to train by."""
    return {key: settings[key] for key in _TRAINING_KEYS if key in settings} | {"epochs": best_epoch}


def new_model_folder(run: Location) -> Location:
    """Return where a training saves its model. It never writes over one that may be served."""
    return run / (RETRAINED if holds(run / "model", "model") else "model")
