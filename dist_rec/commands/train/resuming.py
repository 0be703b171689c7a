"""A run that an earlier release began goes on with the defaults that it began with."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any, TypeVar

from dist_rec.commands.train.format_1_runs import unnamed_runs
from dist_rec.commands.tune.grid import Ledger
from dist_rec.config import TrainConfig, TuneConfig
from dist_rec.config.composition import flatten, with_values
from dist_rec.core.console import say
from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.articles import CORPUS
from dist_rec.evaluation.scope import Scope
from dist_rec.storage.manifest import holds, read_manifest
from dist_rec.storage.storage import Location, resolve_output
from dist_rec.training.checkpoints import Checkpoints

C = TypeVar("C", bound=TrainConfig)

# What releases gave these keys, by themselves or through a preset, where the default is another now.
_EARLIER_DEFAULTS = {"model.temperature": 0.2, "hide": "seen", "scope": "auto"}
_TEMPERATURE_GRID = "search.model.temperature"


def with_defaults_as_begun(verb: str, config: C, given: Collection[str], data: Prepared) -> C:
    if config.replace:
        return config
    began = _identity_as_begun(verb, config, data)
    settings = flatten(asdict(config))
    kept = {
        key: value
        for key, value in _EARLIER_DEFAULTS.items()
        if key not in given and began.get(key) == value and settings.get(key, value) != value
    }
    if not kept:
        return config
    say("going on with " + " ".join(f"{key}={value}" for key, value in kept.items()) + ", as the run began")
    config = with_values(config, kept)
    if isinstance(config, TuneConfig) and _TEMPERATURE_GRID in began.keys() - set(given):
        config.search["model.temperature"] = began[_TEMPERATURE_GRID]
    return config


def _identity_as_begun(verb: str, config: TrainConfig, data: Prepared) -> dict[str, Any]:
    if config.out:
        run = resolve_output(config.out)
        identities = [read_manifest(run, "run")["identity"]] if holds(run, "run") else []
    else:
        identities = [identity for _, identity in unnamed_runs(verb, flatten(asdict(config)))]
    return next((began for began in identities if began["data"] == data.manifest["fingerprint"]), {})


def with_scope_as_begun(run: Location, config: C, data: Prepared) -> C:
    """Scores by a search cannot compete with those that earlier epochs or trials got on their candidates."""
    if config.scope != "auto" or data.kind != "articles" or not Scope.of("auto", data.manifest).searches:
        return config
    validations = [*Checkpoints(run / "checkpoints").position().history, *Ledger(run).entries()]
    if all(record["goal"].startswith(CORPUS) for record in validations if "goal" in record):
        return config
    say("going on with scope=candidates, as the run began; another out= follows a search")
    return replace(config, scope="candidates")
