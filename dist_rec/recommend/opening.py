"""Opening the model that `run=` names, for a command whose keys must suit it."""

from dataclasses import asdict, replace
from typing import TypeVar

from dist_rec.config import RunOptions
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.models import MODELS
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location, resolve_output

_ARTICLE_FILES = ("feedback", "judgments", "candidates", "queries")
FILE_KEYS = (*_ARTICLE_FILES, "users", "histories", "allow", "deny", "exclude", "lists")
_KEYS_OF_A_KIND = {
    "articles": (*_ARTICLE_FILES, "pool", "scope", "personalisation", "older_by"),
    "reviews": ("hide", "users", "target", "histories"),
}

C = TypeVar("C", bound=RunOptions)


def find_run(run: str | None) -> Location:
    if run is None:
        raise DistRecError("give run=RUN, the folder that train or tune wrote")
    return here if (here := Location.of(run)).exists() else resolve_output(run)


def open_saved(config: C) -> tuple[Bundle, C]:
    """The model, and the config with its paths made absolute, since the work may run elsewhere."""
    bundle = Bundle.open(find_run(config.run))
    split = getattr(config, "split", None)
    if split and not getattr(config, "judgments", None):
        bundle = held_out_model(bundle, split)
    values = asdict(config)
    defaults = asdict(type(config)())
    refuse_foreign_keys(bundle, [key for key in values if values[key] != defaults[key]])
    if config.names_approximate_index:
        bundle.require_vectors()
    if bundle.options["numeric_ids"]:
        config = replace(config, numeric_ids=True)
    paths = {key: Location.of(values[key]).uri for key in FILE_KEYS if values.get(key)}
    return bundle, replace(config, **paths)  # type: ignore[arg-type]


def held_out_model(served: Bundle, split: str) -> Bundle:
    """The model to score `split` with. A refitted or updated one has seen it, and the tested one has not."""
    bundle = served.tested() or served
    bundle.require_held_out(split)
    if bundle is not served:
        say(f"the served model has seen the {split} rows, so this reads {bundle.folder}, which has not")
    return bundle


def refuse_foreign_keys(bundle: Bundle, given: list[str]) -> None:
    name = bundle.manifest["name"]
    for key in given:
        for kind, keys in _KEYS_OF_A_KIND.items():
            if key in keys and kind != bundle.kind:
                raise DistRecError(f"{key}= is for models of {kind}, and {name} is not one")
        takers = [other for other, model in MODELS.items() if key in model.serving_keys]
        if takers and name not in takers:
            raise DistRecError(f"{key}= is for a {' or '.join(takers)} model, and {name} is not one")
