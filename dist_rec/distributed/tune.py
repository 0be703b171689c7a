"""Running numbered trials on Ray Tune, under ASHA and a time budget.

Tune decides which trials stop, but each trial stops itself: one that Tune kills would lose its result,
and would leak the CPUs of its Ray Train workers.
"""

import io
import logging
import os
import uuid
from collections.abc import Callable
from contextlib import redirect_stdout
from time import monotonic
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from dist_rec.core.console import say
from dist_rec.core.errors import Interrupted
from dist_rec.distributed.cluster import Placement
from dist_rec.distributed.stopwatch import Stopwatch
from dist_rec.distributed.waiting import POLL_SECONDS, Wait, job_holds_cpus, wait_for
from dist_rec.storage.host_files import leaving_no_copies
from dist_rec.storage.storage import Location

ReportScore = Callable[[int, float], bool]  # (epoch, best score so far) -> whether to go on
_REDUCTION = 3
_PROGRESS_SECONDS = 60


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
        number = trial.config["number"]
        # The first trial has the defaults. Were it cut short, a trial that is worse in the end could win.
        if super().on_trial_result(tune_controller, trial, result) == self.STOP and number > 0:
            (self.notes / str(number)).write_bytes(b"")
        return self.CONTINUE


class _Progress(tune.Callback):
    """Hears of each epoch, before its trial goes on, and of each trial's end."""

    def __init__(self, finished: Callable[[int], None], notes: Location, clock: Stopwatch) -> None:
        self.finished = finished
        self.notes = notes
        self.clock = clock
        self.last_said = monotonic()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        number = trial.config["number"]
        self.clock.update(running=True)
        if self.clock.expired:
            (self.notes / str(number)).write_bytes(b"")
        if monotonic() - self.last_said >= _PROGRESS_SECONDS:
            say(f"trial {number} is at epoch {result['epoch']}, with a best score of {result['score']:.4f}")
            self.last_said = monotonic()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.finished(trial.config["number"])
        self.last_said = monotonic()

    on_trial_error = on_trial_complete


class _Watch(tune.Stopper):
    """While no trial has workers, stops the clock and says why. Tune asks it several times a second."""

    def __init__(self, wait: Wait, clock: Stopwatch) -> None:
        self.wait = wait
        self.clock = clock
        self.next_look = 0.0
        self.problem: Interrupted | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if self.problem is None and monotonic() >= self.next_look:
            self.next_look = monotonic() + POLL_SECONDS
            running = job_holds_cpus()
            self.clock.update(running)
            try:
                self.wait.update(waiting=not running)
            except Interrupted as problem:  # raised through Tune, it would leave the trials' requests behind
                self.problem = problem
        return self.problem is not None


def run_trials(
    trial: Callable[[int, ReportScore], None],
    next_trial: Callable[[], int | None],
    finished: Callable[[int], None],
    *,
    workers: int,
    at_once: int,
    placement: Placement,
    asha: tuple[int, int] | None,
    clock: Stopwatch,
    scratch: Location,
) -> list[BaseException]:
    """Call `trial` on the cluster for each number that `next_trial` gives; return the crashes.

    `asha` is the most epochs and the epochs before the first cut. `finished` is called here, after each.
    `clock` runs only while a trial has workers. Once it has expired, trials stop at the end of their epoch.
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
            return not (notes / str(chosen["number"])).exists()

        with leaving_no_copies():
            trial(chosen["number"], report)

    # A trial of several workers only drives them. Were it to hold a CPU, they might never fit beside it.
    bundles = [placement.resources] if workers == 1 else [{"memory": 1}]
    filesystem, path = scratch.resolve()  # given only a URL, Ray would miss a stand-in for GCS
    watch = _Watch(wait_for(workers, placement, say), clock)
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory(bundles)),
        tune_config=tune.TuneConfig(
            search_alg=_Asking(next_trial),
            scheduler=_AdvisoryAsha(notes, *asha) if asha else None,
            num_samples=-1,
            max_concurrent_trials=at_once,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex,
            storage_path=path,
            storage_filesystem=filesystem,
            verbose=0,
            callbacks=[_Progress(finished, notes, clock)],
            stop=watch,
        ),
    )
    try:
        with redirect_stdout(io.StringIO()):  # even when silent, Tune prints a banner about `scratch`
            crashes = list(tuner.fit().errors)
    finally:
        clock.update(running=False)
        scratch.delete()
    if watch.problem:
        raise watch.problem
    return crashes
