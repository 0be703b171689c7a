"""`tune`: search a grid on validation rows, and leave the best trial as the RUN's model."""

import math
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from dist_rec.commands.hardware import launcher, run_once
from dist_rec.commands.idle_keys import idle_in_training, warn_of_idle_keys
from dist_rec.commands.observers import Logged, console_observer, tensorboard
from dist_rec.commands.train.resuming import data_for, with_defaults_as_begun, with_scope_as_begun
from dist_rec.commands.train.retraining import training_in
from dist_rec.commands.train.run import finish_training, finished_results
from dist_rec.commands.train.runs import (
    announce_targets,
    check_out,
    check_scope,
    open_run,
    with_data_options,
    write_config,
)
from dist_rec.commands.train.tracking import Experiment, Tracker
from dist_rec.commands.train.worker import fit, fit_and_save, new_task, scratch_in
from dist_rec.commands.tune.grid import Grid, GridPoint, Ledger, leaderboard, ranked, write_csv
from dist_rec.commands.tune.trial_hardware import hardware_for, place_trials
from dist_rec.config import TrainConfig, TuneConfig, shown, subset
from dist_rec.config.composition import flatten, with_values
from dist_rec.core.console import say
from dist_rec.core.devices import local_device
from dist_rec.core.errors import CannotFit, DistRecError, Diverged, Interrupted, actionable
from dist_rec.core.observer import Observer
from dist_rec.data.prepare.sources import locate
from dist_rec.data.prepared import Prepared, Sizes
from dist_rec.distributed.cluster import Placement, cluster_nodes, connected, place
from dist_rec.distributed.stopwatch import Stopwatch
from dist_rec.distributed.train import run_on_workers
from dist_rec.distributed.tune import ReportScore, run_trials
from dist_rec.models import model_class
from dist_rec.parallel.world import World
from dist_rec.storage.storage import MANIFEST, Location, require_visible
from dist_rec.training.checkpoints import Checkpoints


def tune(config: TuneConfig, given: Collection[str] = ()) -> tuple[Location, dict[str, Any], list[list[Any]]]:
    """Search, or go on searching; return the RUN, the content of its metrics.json and the leaderboard."""
    out, kind = check_out(config), model_class(config.name)
    Grid(config, Sizes())  # a bad grid is refused before Ray starts
    experiment = Experiment(config.mlflow)
    # A searched switch may turn on a part that reads word vectors.
    switches = any(isinstance(flatten(asdict(config))[key], bool) for key in config.search)
    source = locate(config, kind.kind, switches or kind.reads_word_vectors(config.model))
    with connected(), ExitStack() as held:
        place(hardware_for(config, config.name, Sizes(), config.workers), config.workers, cluster_nodes())
        data = data_for("tune", config, source, [out], given)
        if not data.scorable("valid"):
            raise DistRecError("no validation row is a positive, so there is nothing to tune on")
        kind.check(config.model, data.sizes)
        check_scope(config, data)
        warn_of_idle_keys(given, idle_in_training(config, source, data))
        config = with_data_options(config, data)
        config = with_defaults_as_begun("tune", config, given, data)
        announce_targets(config, data)
        grid = Grid(config, data.sizes)
        run = held.enter_context(open_run("tune", config, data))
        config = with_scope_as_begun(run, config, data)
        data = held.enter_context(training_in(run, config, data))
        write_config(run, config, "search.yaml")
        tracker = held.enter_context(experiment.tracking(run, config))
        entries = _search_until_done(config, data, run, grid, tracker)
        board = leaderboard(entries)
        write_csv(run / "leaderboard.csv", board)
        best = ranked(entries)[0]
        if "score" not in best:
            raise DistRecError(f"every trial failed; the first {best['status']}")
        schedule = {"trial": best["trial"], "refit": config.refit}
        results = finished_results(run, schedule) or finish_training(
            run, config, data, _promote_best_trial(config, data, run, best), schedule
        )
        tracker.results(results, entries)
    return run, results, board


def _search_until_done(
    config: TuneConfig, data: Prepared, run: Location, grid: Grid, tracker: Tracker
) -> list[dict[str, Any]]:
    """A trial that lost its worker goes on from its checkpoint in the next round."""
    restarts, may_share = config.restarts, True
    # The minutes are those of the whole search, so a command that is run again does not spend them twice.
    spent = max((entry.get("elapsed", 0) for entry in Ledger(run).entries()), default=0)
    clock = Stopwatch(spent, limit=60 * (config.minutes or math.inf))
    while True:
        placement = place_trials(config, data.sizes, cluster_nodes(), grid.most_at_once, may_share)
        entries, crashes = _search(config, data, run, grid, placement, clock, tracker)
        if not crashes:
            break
        if 0 < placement.gpus < 1 and config.gpus_per_worker is None and any(map(_out_of_memory, crashes)):
            say("trials that shared a GPU ran out of memory; they go on with a whole one each")
            may_share = False
            continue
        problem = actionable(getattr(crashes[0], "cause", crashes[0]))
        if problem or not restarts:
            if not entries or isinstance(problem, Interrupted):
                raise problem or crashes[0]
            say(f"{len(crashes)} trials crashed, and a rerun tries them again: {problem or crashes[0]}")
            break
        restarts -= 1
    return entries


def _out_of_memory(crash: BaseException) -> bool:
    """cuBLAS and cuDNN have words of their own for it."""
    return any(words in str(crash) for words in ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED"))


def _search(
    config: TuneConfig,
    data: Prepared,
    run: Location,
    grid: Grid,
    placement: Placement,
    clock: Stopwatch,
    tracker: Tracker,
) -> tuple[list[dict[str, Any]], list[BaseException]]:
    """The finished trials, and the crashes."""
    ledger, budget = Ledger(run), grid.budget
    begun = ledger.entries()
    entries = [entry for entry in begun if "status" in entry]
    unfinished = [entry["trial"] for entry in begun if "status" not in entry]
    if not unfinished and (len(begun) >= budget or (entries and clock.expired)):
        return entries, []
    say(f"tuning {config.name} in {run}")
    at_once = min(grid.most_at_once, placement.slots // config.workers)
    sharing = f", each on {placement.gpus:g} of a GPU" if 0 < placement.gpus < 1 else ""
    say(f"{max(budget, len(begun)) - len(entries)} trials to run, {at_once} at a time{sharing}")

    def next_trial() -> int | None:
        if unfinished:
            return unfinished.pop(0)
        if len(begun) >= budget or (begun and clock.expired):
            return None
        begun.append({"trial": len(begun), "values": grid.next_point([e["values"] for e in begun], entries)})
        ledger.write(begun[-1])
        return len(begun) - 1

    def finished(number: int) -> None:
        if "status" not in (entry := ledger.read(number)):
            say(f"trial {number} crashed")
            return
        entry["elapsed"] = clock.seconds
        ledger.write(entry)
        entries.append(entry)
        tracker.trial(entry)
        outcome = f"valid {entry['goal']} {entry['score']:.4f}, " if "score" in entry else ""
        values = " ".join(f"{key}={shown(value)}" for key, value in entry["values"].items())
        say(f"[{len(entries)}/{budget}] trial {number}: {outcome}{entry['status']}  {values}")
        for loser in ranked(entries)[1:]:  # only the leader's weights can still be needed
            (ledger.folder(loser["trial"]) / "checkpoints").delete()

    crashes = run_trials(
        # A trial may wait behind the others for any time. `run_trials` limits the wait of the whole search.
        partial(_trial, config, data, ledger, replace(placement, wait_minutes=None)),
        next_trial,
        finished,
        workers=config.workers,
        at_once=at_once,
        placement=placement,
        asha=(config.epochs, config.grace_epochs) if config.scheduler == "asha" else None,
        clock=clock,
        scratch=run / ".ray",
    )
    return entries, crashes


def _train_config(config: TuneConfig, point: GridPoint) -> TrainConfig:
    return with_values(TrainConfig(**subset(config, TrainConfig)), point)


class _Reporter:
    """Tells the scheduler of a trial's best score so far, as that is what the trial would deliver."""

    def __init__(self, report: ReportScore) -> None:
        self.report = report
        self.best = -math.inf
        self.stopped = False

    def on_message(self, message: str) -> None: ...

    def on_progress(self, label: str, done: int, total: int) -> None: ...

    def on_epoch(self, record: dict[str, Any]) -> bool:
        self.best = max(self.best, record.get("score", self.best))
        self.stopped = not self.report(record["epoch"], self.best)
        return not self.stopped


def _trial(
    config: TuneConfig,
    data: Prepared,
    ledger: Ledger,
    placement: Placement,
    number: int,
    report: ReportScore,
) -> None:
    """Runs on the cluster. A trial never sees the test rows' metrics."""
    require_visible(ledger.run / MANIFEST)
    folder, entry, reporter = ledger.folder(number), ledger.read(number), _Reporter(report)

    def work(world: World, observer: Observer) -> None:
        task = new_task(_train_config(config, entry["values"]), data, world)
        with scratch_in(folder / "checkpoints", world) as task.scratch:
            fit(task, folder / "checkpoints", observer, config.epochs)

    try:
        with tensorboard(ledger.run / "tensorboard" / f"trial-{number:04d}") as events:
            if config.workers == 1:
                torch.set_num_threads(placement.cpus)
                work(World(local_device(placement.device)), Logged(reporter, events))
            else:
                observer = Logged(reporter, events)
                run_on_workers(work, config.workers, placement, config.restarts, folder / ".ray", observer)
    except (Diverged, CannotFit) as error:
        ledger.write(entry | {"status": f"failed: {error}"})
        return
    at = Checkpoints(folder / "checkpoints").position()
    cut = reporter.stopped and at.epoch < config.epochs and "loss" in at.best
    progress = {"best_epoch": at.best_epoch, "epochs": at.epoch, "seconds": round(at.seconds, 1)}
    outcome = {
        "goal": at.best["goal"],
        "score": at.best["score"],
        "valid": at.best["valid"],
        "status": "cut short" if cut else "complete",
        "history": at.history,
    }
    ledger.write(entry | outcome | progress)


def _promote_best_trial(
    config: TuneConfig, data: Prepared, run: Location, best: dict[str, Any]
) -> dict[str, Any]:
    """Test and save the winner from its checkpoint, without training it further."""
    say(f"saving trial {best['trial']}, the best")
    winner = _train_config(config, best["values"])
    (run / "metrics.json").delete()
    (run / "checkpoints").delete()
    (Ledger(run).folder(best["trial"]) / "checkpoints").copy_folder_to(run / "checkpoints")
    work = partial(fit_and_save, replace(winner, epochs=best["epochs"]), data, run)
    config = hardware_for(config, config.name, data.sizes, config.workers)
    with launcher(config) as launch, console_observer() as console:
        # Starting Ray Train for one worker would take longer than this work usually does.
        results = (
            launch(work, run / ".ray", console) if config.workers > 1 else run_once(work, config, [], console)
        )
    write_config(run, winner)
    return results
