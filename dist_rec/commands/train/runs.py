"""A RUN folder: who it belongs to, and whether a command may go on with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar

from omegaconf import OmegaConf

from dist_rec.commands.train.resuming import BUDGET_KEYS, UNNAMING_KEYS, has_data_options, unnamed_runs
from dist_rec.config import DataOptions, DeviceOptions, ScopeOptions, TrainConfig
from dist_rec.config.composition import escaped, flatten
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.data.articles.dates import dates_by
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.storage.locks import lock_output
from dist_rec.storage.manifest import claim, digest, holds, read_manifest, write_manifest
from dist_rec.storage.run_folder import holds_work
from dist_rec.storage.schemas import RunManifest
from dist_rec.storage.storage import Location, resolve_output, storage_root

C = TypeVar("C", bound=TrainConfig)

MLFLOW_RECORD = "mlflow.json"  # the id of the RUN in MLflow, so that a resumed command goes on with it

_OF_ONE_TRAINING = (
    "metrics.json",
    "tensorboard",
    "trials",
    "checkpoints",
    "search.yaml",
    "leaderboard.csv",
    MLFLOW_RECORD,
)

# Keys that may differ when a run is resumed. The data is known by its fingerprint, not by its path.
_FREE_KEYS = {
    "data",
    "out",
    "workers",
    "precision",
    "checkpoint_minutes",
    "scale_batch",  # a checkpoint records what it did
    "restarts",
    "refit",
    *BUDGET_KEYS,
} | {entry.name for part in (DataOptions, DeviceOptions) for entry in fields(part)}


def check_out(config: TrainConfig) -> Location:
    """Refuse someone else's folder before any time is spent. Returns where the RUN will go."""
    if config.out:
        claim(resolve_output(config.out), "run")
    return resolve_output(config.out) if config.out else storage_root() / "runs"


def check_scope(config: ScopeOptions, data: Prepared) -> None:
    if config.older_by and data.kind == "articles":
        dates_by(data.catalogue(), config.older_by)


def announce_targets(config: TrainConfig, data: Prepared) -> None:
    """Refuse keys that cannot be met before any worker starts, and say if only some events count."""
    if (targets := Targets.of(data, config)).events:
        say(f"hits are the rows of {' or '.join(targets.events)} (target= sets that); all events are inputs")


def with_data_options(config: C, data: Prepared) -> C:
    """`config` with the settings that the data was really prepared with."""
    return replace(config, **data.options)


@contextmanager
def open_run(
    verb: str, config: TrainConfig, data: Prepared, also_free: tuple[str, ...] = ()
) -> Iterator[Location]:
    """Create the RUN, or accept an earlier one that the same command began. Others wait for the block."""
    settings = flatten(asdict(config))
    for key in UNNAMING_KEYS:
        del settings[key]
    fixed = {
        key: value
        for key, value in settings.items()
        if key.partition(".")[0] not in {*_FREE_KEYS, *also_free}
    }
    identity = {"command": verb, **fixed, "data": data.fingerprint}
    name = f"{verb}-{config.name}-{digest(settings | identity | dict.fromkeys(BUDGET_KEYS))[:8]}"
    run = resolve_output(config.out) if config.out else storage_root() / "runs" / name
    # A key that was added after the run began had its default there.
    defaults = flatten(asdict(type(config)(model=type(config.model)())))
    implied = {key: defaults[key] for key in fixed if key in defaults}
    if config.scope == "candidates":  # which is what `auto` stands for in such a run
        implied["scope"] = config.scope
    if not config.out and not run.exists():
        earlier = (
            folder
            for folder, began in unnamed_runs(verb, config)
            if implied | began["identity"] == identity and has_data_options(folder, config)
        )
        run = next(earlier, run)
    with lock_output(run):
        if config.replace:
            _require_same_kind(run, data)
        _adopt(run, identity, implied, config.replace)
        run.delete_drafts()
        yield run


def _adopt(run: Location, identity: dict[str, Any], implied: dict[str, Any], replaces: bool) -> None:
    claim(run, "run")
    if holds(run, "run"):
        if (earlier := implied | read_manifest(run, "run")["identity"]) == identity:
            return
        if holds_work(run) and not replaces:
            raise DistRecError(
                f"out={run} holds a run with {_difference(earlier, identity)}; give another out=, "
                "or replace=true to publish the new model there as the next version"
            )
        for leftover in _OF_ONE_TRAINING:
            (run / leftover).delete()
    write_manifest(run, "run", RunManifest(identity=identity, changed_defaults={}))


def _require_same_kind(run: Location, data: Prepared) -> None:
    if holds(run / "model", "model") and (kind := Bundle.open(run).kind) != data.kind:
        raise DistRecError(f"out={run} serves a model of {kind}, and this one is not that; give another out=")


def write_config(run: Location, config: Any, name: str = "config.yaml") -> None:
    (run / name).write_bytes(OmegaConf.to_yaml(escaped(asdict(config))).encode())


def _difference(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    # A run keeps its earlier defaults only on its own data, so other data is named before other settings.
    key = next(key for key in ("command", "name", "data", *now, *earlier) if earlier.get(key) != now.get(key))
    if key == "data":
        return "other data, or data prepared otherwise (to go on, give data= its prepared folder)"
    return f"{'MODEL' if key == 'name' else key}={earlier.get(key)}, not {now.get(key)}"
