"""`evaluate` and `export`: what a saved model is used for. Neither needs the training data."""

from dataclasses import asdict
from functools import partial

from dist_rec.bundle import Bundle
from dist_rec.config import EvaluateConfig, ExportConfig, RunOptions
from dist_rec.errors import DistRecError
from dist_rec.evaluation.tally import Metrics
from dist_rec.manifest import digest
from dist_rec.storage import Location, lasting, storage_root
from dist_rec.workflows.hardware import run_once
from dist_rec.workflows.item_serving import evaluate_items, export_items
from dist_rec.workflows.observers import console_observer
from dist_rec.workflows.outputs import check_export_target


def evaluate(config: EvaluateConfig) -> Metrics:
    bundle = _open(config)
    bundle.require_held_out(config.split)
    if config.out and not config.out.endswith(".json"):
        raise DistRecError(f"out={config.out}: give a .json file")
    with console_observer() as console:
        metrics = run_once(partial(evaluate_items, bundle, config), config, console)
    if config.out:
        lasting(config.out).write_json({config.split: metrics})
    return metrics


def export(config: ExportConfig) -> tuple[Location, int]:
    """Return where the export is, and its rows."""
    bundle = _open(config)
    if config.split:
        bundle.require_held_out(config.split)
    if config.out:
        out = lasting(config.out)
    else:
        key = digest([bundle.folder.uri, asdict(config)])[:8]
        out = storage_root() / "exports" / f"{bundle.manifest['name']}-{key}.parquet"
    check_export_target(out)
    with console_observer() as console:
        return out, run_once(partial(export_items, bundle, config, out), config, console)


def _open(config: RunOptions) -> Bundle:
    if config.run is None:
        raise DistRecError("give run=RUN, the folder that train or tune wrote")
    here = Location.of(config.run)
    return Bundle.open(here if here.exists() else lasting(config.run))
