"""A run goes on with the data and the defaults that it began with, even if those are others by now."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar, cast

import yaml

from dist_rec.commands.prepare.run import prepare_on
from dist_rec.commands.tune.grid import Ledger
from dist_rec.config import DataOptions, PrepareConfig, TrainConfig, TuneConfig, subset
from dist_rec.config.composition import flatten, with_values
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepare.outdated import outdated_entry
from dist_rec.data.prepare.sources import Source
from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.articles import CORPUS
from dist_rec.evaluation.scope import Scope
from dist_rec.storage.manifest import holds, read_manifest
from dist_rec.storage.migrate.manifests import is_current_fingerprint
from dist_rec.storage.migrate.settings import upgrade_data_options
from dist_rec.storage.run_folder import holds_work
from dist_rec.storage.schemas import RunManifest
from dist_rec.storage.storage import Location, resolve_output, storage_root
from dist_rec.training.checkpoints import Checkpoints

C = TypeVar("C", bound=TrainConfig)

BUDGET_KEYS = ("trials", "minutes")
UNNAMING_KEYS = ("wait_minutes", "mlflow", "replace")  # with other values, the same unnamed run is found
_DATA_KEYS = {"data", *(entry.name for entry in fields(DataOptions))}


def data_for(
    verb: str,
    config: PrepareConfig,
    source: Source | Prepared,
    later: Sequence[Location],
    given: Collection[str] = (),
) -> Prepared:
    """Prepare the source, unless the command's folder began on it when it prepared to other data."""
    if isinstance(source, Source) and not getattr(config, "replace", False):
        for folder, fingerprint in _begun(verb, config, given):
            if entry := outdated_entry(source, fingerprint):
                say(f"{folder} goes on with the data as it was prepared then; another out= reads it afresh")
                return prepare_on(config, entry, later=later)
            is_lost = not is_current_fingerprint(fingerprint) and holds_work(folder)
            if is_lost and (config.out or _names_source(folder, config)):
                raise DistRecError(
                    f"{folder} began on other data than raw files prepare to now, and the cache does not "
                    "have it for these files and settings; to go on, give data= the prepared folder that it "
                    "began on, and to start anew, give another out="
                )
    return prepare_on(config, source, later=later)


def _begun(verb: str, config: PrepareConfig, given: Collection[str]) -> Iterator[tuple[Location, str]]:
    """Yield the folders that the command may go on with, each with the fingerprint of its data."""
    kind = "comparison" if verb == "compare" else "run"
    if config.out:
        folders = [resolve_output(config.out)]
    elif verb == "compare":
        folders = [one for one in _unnamed("compare-") if not (one / "results.json").exists()]
    else:
        runs = unnamed_runs(verb, config, given)
        folders = [run for run, _ in runs if not (run / "metrics.json").exists()]
    for folder in folders:
        with suppress(DistRecError):  # a damaged folder of another command must not stop this one
            yield folder, read_manifest(folder, kind)["identity"]["data"]


def _unnamed(prefix: str) -> list[Location]:
    return [folder for folder in (storage_root() / "runs").children() if folder.name.startswith(prefix)]


def unnamed_runs(
    verb: str, config: PrepareConfig, given: Collection[str] = ()
) -> Iterator[tuple[Location, RunManifest]]:
    """Yield the runs that these settings began without `out=`, on any data.

    A run's name is a digest of every key, so it changes with the set of keys. Its settings still tell.
    """
    settings = flatten(asdict(config))
    for run in _unnamed(f"{verb}-{settings['name']}-"):
        with suppress(DistRecError, yaml.YAMLError):
            manifest = read_manifest(run, "run")
            stored = flatten(_stored_settings(run))
            defaulted = manifest["changed_defaults"].keys() - set(given)
            free = {*_DATA_KEYS, *BUDGET_KEYS, *UNNAMING_KEYS, *defaulted}
            compared = (key for key in stored.keys() & settings.keys() if not _is_among(key, free))
            if stored and all(stored[key] == settings[key] for key in compared):
                yield run, manifest


def _is_among(key: str, keys: Collection[str]) -> bool:
    return key.removeprefix("search.") in keys or key.partition(".")[0] in keys


def _stored_settings(run: Location) -> dict[str, Any]:
    for file in run / "search.yaml", run / "config.yaml":
        if file.exists():
            return yaml.safe_load(file.read_bytes()) or {}
    return {}


def has_data_options(run: Location, config: PrepareConfig, apart_from: Collection[str] = ()) -> bool:
    """Whether the run began with these data options. Different ones may prepare to the same data."""
    stored = upgrade_data_options(_stored_settings(run))
    options = subset(config, DataOptions)
    return all(stored.get(key, value) == value for key, value in options.items() if key not in apart_from)


def _names_source(run: Location, config: PrepareConfig) -> bool:
    """Whether the run's own command gave the same `data=` and data options."""
    is_same_name = _stored_settings(run).get("data", "") == config.data
    # Preparing chooses these if the command does not, and makes the vectors' path absolute.
    chosen = "positive_above", "date_format", "vectors"
    return is_same_name and has_data_options(run, config, apart_from=chosen)


def with_defaults_as_begun(verb: str, config: C, given: Collection[str], data: Prepared) -> C:
    manifest = None if config.replace else _manifest_as_begun(verb, config, given, data)
    if manifest is None:
        return config
    began = manifest["identity"]
    settings = flatten(asdict(config))
    if isinstance(config, TuneConfig) and began["name"] == config.name:
        # A search does not take up the keys that its model has gained since.
        is_new = settings.keys() - began.keys() - {key.removeprefix("search.") for key in given}
        search = {key: values for key, values in config.search.items() if key not in is_new}
        config = cast(C, replace(config, search=search))
    kept = {
        key: value
        for key, value in manifest["changed_defaults"].items()
        if key not in given and began.get(key) == value and settings.get(key, value) != value
    }
    if not kept:
        return config
    say("going on with " + " ".join(f"{key}={value}" for key, value in kept.items()) + ", as the run began")
    config = with_values(config, kept)
    if isinstance(config, TuneConfig):  # a key's grid has changed with its default
        grids = began.keys() - set(given)
        config.search |= {key: began[f"search.{key}"] for key in kept if f"search.{key}" in grids}
    return config


def _manifest_as_begun(
    verb: str, config: TrainConfig, given: Collection[str], data: Prepared
) -> RunManifest | None:
    if config.out:
        run = resolve_output(config.out)
        manifests = [read_manifest(run, "run")] if holds(run, "run") else []
    else:
        manifests = [manifest for _, manifest in unnamed_runs(verb, config, given)]
    return next((one for one in manifests if one["identity"]["data"] == data.fingerprint), None)


def with_scope_as_begun(run: Location, config: C, data: Prepared) -> C:
    """Scores by a search cannot compete with those that earlier epochs or trials got on their candidates."""
    if config.scope != "auto" or data.kind != "articles" or not Scope.of("auto", data.manifest).searches:
        return config
    validations = [*Checkpoints(run / "checkpoints").position().history, *Ledger(run).entries()]
    if all(record["goal"].startswith(CORPUS) for record in validations if "goal" in record):
        return config
    say("going on with scope=candidates, as the run began; another out= follows a search")
    return replace(config, scope="candidates")
