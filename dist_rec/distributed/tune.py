"""Running numbered trials on Ray Tune, under ASHA and a deadline.

Tune decides which trials stop, but each trial stops itself: one that Tune kills would lose its result,
and would leak the CPUs of its Ray Train workers.
"""

import io
import logging
import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from dist_rec.distributed.cluster import Placement
from dist_rec.storage import Location

Report = Callable[[int, float], bool]  # (epoch, best score so far) -> whether to go on
_REDUCTION = 3


class _InOrder(Searcher):
    def __init__(self, numbers: Sequence[int], deadline: float, always_one: bool) -> None:
        super().__init__(metric="score", mode="max")
        self.waiting, self.deadline, self.owed = list(reversed(numbers)), deadline, always_one

    def suggest(self, trial_id: str) -> Any:
        if not self.waiting or (time.time() > self.deadline and not self.owed):
            return Searcher.FINISHED
        self.owed = False
        return {"number": self.waiting.pop()}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The order does not depend on results."""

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
    trial: Callable[[int, Report], None],
    numbers: Sequence[int],
    finished: Callable[[int], None],
    *,
    workers: int,
    placement: Placement,
    asha: tuple[int, int] | None,
    deadline: float,
    always_one: bool,
    scratch: Location,
) -> list[BaseException]:
    """Call `trial` for each number on the cluster and `finished` here after each; return the crashes.

    `asha` is the most epochs and the epochs before the first cut. With `always_one`, the first trial
    starts even if the deadline has passed.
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
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory(bundles)),
        tune_config=tune.TuneConfig(
            search_alg=_InOrder(numbers, deadline, always_one),
            scheduler=_AdvisoryAsha(notes, *asha) if asha else None,
            num_samples=len(numbers),
            max_concurrent_trials=placement.slots // workers,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex, storage_path=scratch.uri, verbose=0, callbacks=[_OnFinish(finished)]
        ),
    )
    try:
        with redirect_stdout(io.StringIO()):  # even when silent, Tune prints a banner about `scratch`
            return list(tuner.fit().errors)
    finally:
        scratch.delete()
