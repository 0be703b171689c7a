"""Running numbered trials on Ray Tune, under ASHA and a deadline.

Tune decides which trials stop, but each trial stops itself: one that Tune kills would lose its result,
and would leak the CPUs of its Ray Train workers.
"""

import io
import logging
import os
import time
import uuid
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from dist_rec.distributed.cluster import Placement
from dist_rec.io.storage import Location

ReportScore = Callable[[int, float], bool]  # (epoch, best score so far) -> whether to go on
_REDUCTION = 3


class _Asking(Searcher):
    def __init__(self, next_trial: Callable[[], int | None]) -> None:
        super().__init__(metric="score", mode="max")
        self.next_trial = next_trial

    def suggest(self, trial_id: str) -> Any:
        return Searcher.FINISHED if (number := self.next_trial()) is None else {"number": number}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The caller hears of results through its own ledger."""

    def save(self, checkpoint_path: str) -> None:
        """Nothing to keep: the caller's ledger says which trials are done."""


class _AdvisoryAsha(ASHAScheduler):
    """Leaves a note for a trial that should stop. `tune.report` returns only after this has run."""

    def __init__(self, notes: Location, epochs: int, grace: int) -> None:
        super().__init__("epoch", "score", "max", epochs + 1, min(grace, epochs), _REDUCTION)
        self.notes = notes

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if super().on_trial_result(tune_controller, trial, result) == self.STOP:
            (self.notes / str(trial.config["number"])).write_bytes(b"")
        return self.CONTINUE


class _OnFinish(tune.Callback):
    def __init__(self, finished: Callable[[int], None]) -> None:
        self.finished = finished

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.finished(trial.config["number"])

    on_trial_error = on_trial_complete


def run_trials(
    trial: Callable[[int, ReportScore], None],
    next_trial: Callable[[], int | None],
    finished: Callable[[int], None],
    *,
    workers: int,
    placement: Placement,
    asha: tuple[int, int] | None,
    deadline: float,
    scratch: Location,
) -> list[BaseException]:
    """Call `trial` on the cluster for each number that `next_trial` gives; return the crashes.

    `asha` is the most epochs and the epochs before the first cut. `finished` is called here, after each.
    """
    for name in "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "TUNE_DISABLE_STRICT_METRIC_CHECKING":
        os.environ[name] = "1"
    os.environ["TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S"] = "86400"  # `place` has checked that
    os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"  # Ctrl-C must end the command, not pick a winner
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    scratch.delete()
    notes = scratch / "stop"

    def trainable(chosen: dict[str, int]) -> None:
        def report(epoch: int, score: float) -> bool:
            tune.report({"epoch": epoch, "score": score})
            return time.time() < deadline and not (notes / str(chosen["number"])).exists()

        trial(chosen["number"], report)

    # A trial of several workers only drives them. Were it to hold a CPU, they might never fit beside it.
    bundles = [placement.resources] if workers == 1 else [{"memory": 1}]
    filesystem, path = scratch.resolve()  # given only a URL, Ray would miss a stand-in for GCS
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory(bundles)),
        tune_config=tune.TuneConfig(
            search_alg=_Asking(next_trial),
            scheduler=_AdvisoryAsha(notes, *asha) if asha else None,
            num_samples=-1,
            max_concurrent_trials=placement.slots // workers,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex,
            storage_path=path,
            storage_filesystem=filesystem,
            verbose=0,
            callbacks=[_OnFinish(finished)],
        ),
    )
    try:
        with redirect_stdout(io.StringIO()):  # even when silent, Tune prints a banner about `scratch`
            return list(tuner.fit().errors)
    finally:
        scratch.delete()
