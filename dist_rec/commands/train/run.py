"""`train`: from a SOURCE to a RUN."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from dist_rec.commands.hardware import Launch, launcher
from dist_rec.commands.idle_keys import idle_in_training, warn_of_idle_keys
from dist_rec.commands.observers import Logged, console_observer, tensorboard
from dist_rec.commands.train.resuming import data_for, with_defaults_as_begun, with_scope_as_begun
from dist_rec.commands.train.retraining import serve_retrained, training_in
from dist_rec.commands.train.runs import (
    announce_targets,
    check_out,
    check_scope,
    open_run,
    with_data_options,
    write_config,
)
from dist_rec.commands.train.tracking import Experiment, Tracker
from dist_rec.commands.train.worker import fit_and_save
from dist_rec.config import TrainConfig
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepare.sources import locate
from dist_rec.data.prepared import Prepared
from dist_rec.models import model_class
from dist_rec.storage.manifest import holds
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import current_version
from dist_rec.training.checkpoints import Checkpoints


def train(config: TrainConfig, given: Collection[str] = ()) -> tuple[Location, dict[str, Any]]:
    """Train, or go on training; return the RUN and the content of its metrics.json.

    `given` are the keys that the user set.
    """
    out, kind = check_out(config), model_class(config.name)
    experiment = Experiment(config.mlflow)
    source = locate(config, kind.kind, kind.reads_word_vectors(config.model))
    with launcher(config) as launch, ExitStack() as held:
        data = data_for("train", config, source, [out], given)
        kind.check(config.model, data.sizes)
        check_scope(config, data)
        warn_of_idle_keys(given, idle_in_training(config, source, data))
        config = with_data_options(config, data)
        config = with_defaults_as_begun("train", config, given, data)
        announce_targets(config, data)
        run = held.enter_context(open_run("train", config, data, also_free=("epochs", "patience")))
        config = with_scope_as_begun(run, config, data)
        data = held.enter_context(training_in(run, config, data))
        schedule = {"epochs": config.epochs, "patience": config.patience, "refit": config.refit}
        results = finished_results(run, schedule)
        if not results and (done := Checkpoints(run / "checkpoints").position().epoch) > config.epochs:
            raise DistRecError(
                f"out={run} has trained {done} epochs, past epochs={config.epochs}; give another out="
            )
        tracker = held.enter_context(experiment.tracking(run, config))
        if results:
            say("this run is already finished")
        else:
            results = finish_training(
                run, config, data, _launch(launch, config, data, run, tracker), schedule
            )
        tracker.results(results)
        return run, results


def _launch(
    launch: Launch, config: TrainConfig, data: Prepared, run: Location, tracker: Tracker
) -> dict[str, Any]:
    _mention_limits(config, data)
    write_config(run, config)
    say(f"training {config.name} in {run}")
    with console_observer() as console, tensorboard(run / "tensorboard") as events:
        observer = Logged(console, events, tracker.epoch)
        return launch(partial(fit_and_save, config, data, run), run / ".ray", observer)


def finished_results(run: Location, schedule: dict[str, Any]) -> dict[str, Any] | None:
    """The RUN's results, if it ended under this schedule."""
    if not ((run / "metrics.json").exists() and holds(run / "model", "model")):
        return None
    results = (run / "metrics.json").read_json()
    served = current_version(run / "model").manifest
    same_model = "update" in served or served["refitted"] == schedule["refit"]
    return results if same_model and results.get("schedule") == schedule else None


def finish_training(
    run: Location, config: TrainConfig, data: Prepared, results: dict[str, Any], schedule: dict[str, Any]
) -> dict[str, Any]:
    """Serve the saved model. metrics.json comes last, and marks the RUN as finished."""
    serve_retrained(run, config, data)
    results = {"schedule": schedule, **results}
    (run / "metrics.json").write_json(results)
    return results


def _mention_limits(config: TrainConfig, data: Prepared) -> None:
    if not data.scorable("valid"):
        say(f"no validation row is a positive, so all {config.epochs} epochs run, without early stopping")
    if not data.sizes.words and model_class(config.name).wants_text(config.model):
        say("the data has no review text, so the model learns without it")
