"""Recording a RUN in MLflow. Only the driver does, so no worker needs the library or the server."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from dist_rec.commands.observers import epoch_scalars, metric_means
from dist_rec.commands.train.runs import MLFLOW_RECORD
from dist_rec.config import TrainConfig, shown
from dist_rec.config.composition import flatten
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, first_line, needs_extra
from dist_rec.storage.storage import Location, in_a_job

_PARENT = "mlflow.parentRunId"
# MLflow's own settings. Left alone, it reports usage, and a server that is down holds each call for minutes.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}


class Tracker:
    """Records nothing. It stands in where the key `mlflow` is not given."""

    def epoch(self, record: Mapping[str, Any]) -> None: ...

    def trial(self, entry: Mapping[str, Any]) -> None: ...

    def results(self, results: Mapping[str, Any], trials: Sequence[Mapping[str, Any]] = ()) -> None: ...


class Experiment:
    """It is opened before any work, so that a wrong address costs no time."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        if name is None:
            return
        if in_a_job() and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise DistRecError(
                f"mlflow={name}: the records would be lost with the job's folder; set MLFLOW_TRACKING_URI"
            )
        for variable, value in _ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        with needs_extra("mlflow"):
            import mlflow
        with _refusing(name):
            self.client = mlflow.MlflowClient()
            found = self.client.get_experiment_by_name(name)
            self.id = found.experiment_id if found else self.client.create_experiment(name)

    @contextmanager
    def tracking(self, run: Location, config: TrainConfig) -> Iterator[Tracker]:
        if self.name is None:
            yield Tracker()
            return
        with _refusing(self.name):
            tracker = MlflowTracker(self, run, config)
        try:
            yield tracker
        except BaseException as error:
            tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise
        tracker.end("FINISHED")


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of MLflow's stores has errors of its own
        # The cause is left out of a traceback, since it may quote the address with its password.
        raise DistRecError(f"mlflow={name}: {first_line(error)}; check MLFLOW_TRACKING_URI") from None


class MlflowTracker(Tracker):
    """Nothing is recorded twice, so `results` can catch up on whatever was missed."""

    def __init__(self, experiment: Experiment, run: Location, config: TrainConfig) -> None:
        self.client = experiment.client
        self.experiment = experiment.id
        self.is_failing = False
        name = f"{run.parent.name}/{run.name}"
        earlier = self._earlier_run(run / MLFLOW_RECORD)
        self.id = (earlier or self.client.create_run(self.experiment, run_name=name)).info.run_id
        (run / MLFLOW_RECORD).write_json({"run_id": self.id})
        self.client.update_run(self.id, "RUNNING")
        self._log_settings(flatten(asdict(config)) | {"out": run.uri}, earlier.data.params if earlier else {})
        self.logged = {
            (metric.key, metric.step, metric.value)
            for key in (earlier.data.metrics if earlier else ())
            for metric in self.client.get_metric_history(self.id, key)
        }

    def _earlier_run(self, record: Location) -> Any:
        """None also if it was deleted, or is in another store or experiment."""
        from mlflow.exceptions import MlflowException

        if record.exists():
            with suppress(MlflowException):
                found = self.client.get_run(record.read_json()["run_id"])
                if (found.info.experiment_id, found.info.lifecycle_stage) == (self.experiment, "active"):
                    return found
        return None

    def _log_settings(self, settings: Mapping[str, Any], earlier: Mapping[str, str]) -> None:
        """MLflow cannot change a parameter, so one that a resumed command changed becomes a tag."""
        from mlflow.entities import RunTag

        values = _as_parameters(settings)
        changed = [
            RunTag(f"resumed.{p.key}", p.value) for p in values if earlier.get(p.key, p.value) != p.value
        ]
        self.client.log_batch(self.id, params=[p for p in values if p.key not in earlier], tags=changed)

    def epoch(self, record: Mapping[str, Any]) -> None:
        if not self.is_failing:
            self._attempt(lambda: self._log(_curves([record])))

    def trial(self, entry: Mapping[str, Any]) -> None:
        if not self.is_failing:
            self._attempt(lambda: self._log_trials([entry]))

    def results(self, results: Mapping[str, Any], trials: Sequence[Mapping[str, Any]] = ()) -> None:
        final = metric_means("final/valid", results["valid"]) | metric_means("final/test", results["test"])
        final |= {f"final/{key}": results[key] for key in ("best_epoch", "epochs_run", "train_seconds")}
        step = results["epochs_run"]

        def log() -> None:
            self._log([*_curves(results["history"]), *((key, step, value) for key, value in final.items())])
            self._log_trials(trials)
            if trials:
                self.client.set_tag(self.id, "best_trial", results["schedule"]["trial"])

        self._attempt(log)

    def end(self, status: str) -> None:
        self._attempt(lambda: self.client.set_terminated(self.id, status))

    def _log(self, points: Sequence[tuple[str, int, float]]) -> None:
        new = [point for point in points if point not in self.logged]
        self.client.log_batch(self.id, _as_metrics(new))
        self.logged.update(new)

    def _log_trials(self, entries: Sequence[Mapping[str, Any]]) -> None:
        """Each is a child of the search's run."""
        for entry in entries:
            name = f"trial-{entry['trial']:04d}"
            query = f"tags.`{_PARENT}` = '{self.id}' and attributes.run_name = '{name}'"
            found = self.client.search_runs([self.experiment], query)
            if found and found[0].info.status != "RUNNING":
                continue
            tags = {_PARENT: self.id, "status": entry["status"]}
            child = found[0] if found else self.client.create_run(self.experiment, tags=tags, run_name=name)
            best = metric_means("final/valid", entry.get("valid", {}))
            points = [*_curves(entry.get("history", ())), *((k, entry["epochs"], v) for k, v in best.items())]
            self.client.log_batch(child.info.run_id, _as_metrics(points), _as_parameters(entry["values"]))
            self.client.set_terminated(child.info.run_id, "FINISHED" if "score" in entry else "FAILED")

    def _attempt(self, call: Callable[[], object]) -> None:
        """Hours of training must not be lost to the tracking server."""
        try:
            call()
        except Exception as error:
            if not self.is_failing:
                say(f"warning: MLflow failed ({first_line(error)}); the same command will catch up later")
            self.is_failing = True


def _curves(history: Sequence[Mapping[str, Any]]) -> list[tuple[str, int, float]]:
    return [
        (key, record["epoch"], value) for record in history for key, value in epoch_scalars(record).items()
    ]


def _as_metrics(points: Sequence[tuple[str, int, float]]) -> list[Any]:
    from mlflow.entities import Metric

    now = int(time.time() * 1000)
    return [Metric(key, value, now, step) for key, step, value in points if math.isfinite(value)]


def _as_parameters(settings: Mapping[str, Any]) -> list[Any]:
    """A name may hold a user's header or event, and MLflow takes only some characters."""
    from mlflow.entities import Param

    named = {re.sub(r"[^\w.]|\.(?=\.)", "_", key): shown(value) for key, value in settings.items()}
    return [Param(key, value) for key, value in named.items()]
