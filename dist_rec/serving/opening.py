"""Opening the model that `run=` names, for a command whose keys must suit it."""

from dataclasses import asdict
from typing import TypeVar

from dist_rec.composition import with_values
from dist_rec.config import RunOptions
from dist_rec.errors import DistRecError
from dist_rec.io.storage import Location, resolve_output
from dist_rec.models.base import ArticleModel, ItemModel
from dist_rec.models.tafa_rank.model import TafaRank
from dist_rec.serving.bundle import Bundle

_ARTICLE_FILES = ("feedback", "judgments", "candidates", "queries")
FILE_KEYS = (*_ARTICLE_FILES, "new_items", "users", "allow", "deny", "exclude")
_ONLY_FOR = [
    (ArticleModel, "models of articles", (*_ARTICLE_FILES, "pool", "scope")),
    (ItemModel, "models of reviews", ("hide", "users")),
    (TafaRank, "a tafa_rank model", ("popularity", "new_items")),
]

C = TypeVar("C", bound=RunOptions)


def find_run(run: str | None) -> Location:
    if run is None:
        raise DistRecError("give run=RUN, the folder that train or tune wrote")
    return here if (here := Location.of(run)).exists() else resolve_output(run)


def open_saved(config: C) -> tuple[Bundle, C]:
    """The model, and the config with its paths made absolute, since the work may run elsewhere."""
    bundle, values, defaults = Bundle.open(find_run(config.run)), asdict(config), asdict(type(config)())
    for kind, description, keys in _ONLY_FOR:
        for key in keys:
            if not issubclass(bundle.model_class, kind) and values.get(key) != defaults.get(key):
                raise DistRecError(f"{key}= is for {description}, and {bundle.manifest['name']} is not one")
    if config.index not in ("auto", "faiss", "torch"):
        bundle.require_vectors()
    return bundle, with_values(
        config, {key: Location.of(values[key]).uri for key in FILE_KEYS if values.get(key)}
    )
