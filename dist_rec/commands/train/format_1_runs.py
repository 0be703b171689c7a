"""Going on with a run or a comparison that began on prepared data of format 1."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import PurePosixPath
from typing import Any

import yaml

from dist_rec.commands.prepare.run import prepare_on
from dist_rec.config import PrepareConfig
from dist_rec.config.composition import flatten
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.data.prepare import format_1
from dist_rec.data.prepare.sources import Source, as_format_1, is_prepared
from dist_rec.data.prepared import Prepared
from dist_rec.storage.manifest import digest, holds, read_manifest
from dist_rec.storage.storage import Location, resolve_output, storage_root

# The keys that the folder of an unnamed run was named by, beside those of its identity.
_NAMING_KEYS = {
    *format_1.OPTIONS,
    *("path", "out", "workers", "precision", "checkpoint_minutes", "restarts", "refit", "epochs", "patience"),
    *("device", "gpus_per_worker", "cpus_per_worker"),
}


def data_for(
    verb: str, config: PrepareConfig, source: Source | Prepared, later: Sequence[Location]
) -> Prepared:
    """`prepare_on`, unless the command has a folder that began on this source in format 1."""
    old = as_format_1(source)
    if old and (begun := dict(_begun(verb, config, old))):
        say(f"{next(iter(begun.values()))} began on data of format 1; checking whether this is that data")
        try:
            data = prepare_on(config, old, later=later)
        except Interrupted:
            raise
        except DistRecError:
            pass  # it could not be read then, so it is other data
        else:
            if data.manifest["fingerprint"] in begun:
                say("it goes on with the data read as it was then; another out= reads it afresh")
                return data
    return prepare_on(config, source, later=later)


def unnamed_runs(verb: str, settings: dict[str, Any]) -> Iterator[tuple[Location, dict[str, Any]]]:
    """The folders and identities of runs that these flat settings began without `out=`, on any data."""
    prefix = f"{verb}-{settings['name']}-"
    for folder in (storage_root() / "runs").children():
        if folder.name.startswith(prefix) and (identity := _identity(folder, "run")):
            named = {
                k: v for k, v in settings.items() if k in identity or k.partition(".")[0] in _NAMING_KEYS
            }
            named |= {"command": verb, "data": identity["data"], "trials": None, "minutes": None}
            named |= {key: identity[key] for key in ("model.temperature", "hide") if key in identity}
            # Those keys and `refit` had other defaults. The identity, which lacks `refit`, is compared later.
            if folder.name in (prefix + digest(named | {"refit": refit})[:8] for refit in (False, True)):
                yield folder, identity


def _begun(verb: str, config: PrepareConfig, old: Source) -> Iterator[tuple[str, Location]]:
    """The fingerprints that the command's folders of format 1 have, each with its folder."""
    kind = "comparison" if verb == "compare" else "run"
    if config.out:
        folders = [resolve_output(config.out)]
    elif verb == "compare":
        folders = [run for run in (storage_root() / "runs").children() if run.name.startswith("compare-")]
    else:
        runs = unnamed_runs(verb, flatten(asdict(replace(config, **asdict(old.options)))))
        # One command may have run on many sources, and preparing each new one twice would be slow.
        folders = [run for run, _ in runs if _names_data(run, config) or is_prepared(old, old.cached)]
    for folder in folders:
        if identity := _identity(folder, kind):
            yield identity["data"], folder


def _identity(folder: Location, kind: str) -> dict[str, Any] | None:
    """That of a folder which began on data of format 1."""
    try:
        identity = read_manifest(folder, kind)["identity"] if holds(folder, kind) else None
    except DistRecError:  # a damaged folder of another command must not stop this one
        return None
    return identity if identity and format_1.is_format_1(identity["data"]) else None


def _names_data(run: Location, config: PrepareConfig) -> bool:
    """Whether the run's `data=` ended as this command's does."""
    for file in run / "search.yaml", run / "config.yaml":
        if file.exists():
            earlier = str(yaml.safe_load(file.read_bytes())["data"])
            return PurePosixPath(earlier).name == PurePosixPath(config.data or "demo").name
    return False
