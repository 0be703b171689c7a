"""`tune`: search a grid on validation rows, and leave the best trial as the RUN's model."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from time import monotonic
from typing import Any

from dist_rec.commands.hardware import launcher, run_once
from dist_rec.commands.idle_keys import idle_in_training, warn_of_idle_keys
from dist_rec.commands.observers import console_observer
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
from dist_rec.commands.train.tracking import Experiment
from dist_rec.commands.train.worker import fit_and_save
from dist_rec.commands.tune.grid import Grid, Ledger, leaderboard, ranked, write_csv
from dist_rec.commands.tune.search import Search
from dist_rec.commands.tune.trial import run_trial, train_config
from dist_rec.commands.tune.trial_hardware import hardware_for, place_trials, ray_if_needed, starts_here
from dist_rec.config import TuneConfig
from dist_rec.config.composition import flatten
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, Interrupted, actionable
from dist_rec.data.prepare.sources import locate
from dist_rec.data.prepared import Prepared, Sizes
from dist_rec.distributed.cluster import Placement, cluster_nodes, connected
from dist_rec.models import model_class
from dist_rec.storage.storage import Location

_RAY_START_SECONDS = 12  # until its workers have begun their first trials


def tune(config: TuneConfig, given: Collection[str] = ()) -> tuple[Location, dict[str, Any], list[list[Any]]]:
    """Search, or go on searching; return the RUN, the content of its metrics.json and the leaderboard."""
    out, kind = check_out(config), model_class(config.name)
    Grid(config, Sizes())  # a bad grid is refused before Ray starts
    experiment = Experiment(config.mlflow)
    # A searched switch may turn on a part that reads word vectors.
    switches = any(isinstance(flatten(asdict(config))[key], bool) for key in config.search)
    source = locate(config, kind.kind, switches or kind.reads_word_vectors(config.model))
    with ray_if_needed(config, [config.name], config.workers), ExitStack() as held:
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
        entries = _search(config, data, Search(config, run, grid, tracker))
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


def _search(config: TuneConfig, data: Prepared, search: Search) -> list[dict[str, Any]]:
    """Run the trials that are left, and return all that have finished."""
    if search.trials_left:
        say(f"tuning {config.name} in {search.ledger.run}")
        if starts_here(config.name, data.sizes, config.workers):
            _search_here(config, data, search)
    if search.trials_left:
        with connected():
            _search_on_ray(config, data, search)
    return search.finished


def _search_here(config: TuneConfig, data: Prepared, search: Search) -> None:
    """Run trials in this process, until they prove slow enough for Ray to be worth starting."""
    say(f"{search.trials_left} trials to run, in this process while they are quick")
    config = hardware_for(config, config.name, data.sizes, config.workers)
    start = monotonic()
    count = 0
    search.clock.update(running=True)
    while (number := search.next_trial()) is not None:
        try:
            run_trial(config, data, search.ledger, None, number, lambda epoch, score: True)
        except Exception:
            if not search.finished:
                raise
            search.resume_unfinished()  # on Ray, a crash does not stop the other trials
            break
        search.ended(number)
        count += 1
        seconds = monotonic() - start
        # The first trials also load the libraries, so a few seconds say little about the rest.
        if seconds > _RAY_START_SECONDS and seconds / count * search.trials_left > 2 * _RAY_START_SECONDS:
            break
    search.clock.update(running=False)


def _search_on_ray(config: TuneConfig, data: Prepared, search: Search) -> None:
    """A trial that lost its worker goes on from its checkpoint in the next round."""
    restarts, may_share = config.restarts, True
    while search.trials_left:
        placement = place_trials(config, data.sizes, cluster_nodes(), search.grid.most_at_once, may_share)
        crashes = _run_round(config, data, search, placement)
        if not crashes:
            break
        search.resume_unfinished()
        if 0 < placement.gpus < 1 and config.gpus_per_worker is None and any(map(_out_of_memory, crashes)):
            say("trials that shared a GPU ran out of memory; they go on with a whole one each")
            may_share = False
            continue
        problem = actionable(getattr(crashes[0], "cause", crashes[0]))
        if problem or not restarts:
            if not search.finished or isinstance(problem, Interrupted):
                raise problem or crashes[0]
            say(f"{len(crashes)} trials crashed, and a rerun tries them again: {problem or crashes[0]}")
            break
        restarts -= 1


def _out_of_memory(crash: BaseException) -> bool:
    """cuBLAS and cuDNN have words of their own for it."""
    return any(words in str(crash) for words in ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED"))


def _run_round(
    config: TuneConfig, data: Prepared, search: Search, placement: Placement
) -> list[BaseException]:
    """Run the trials that are left, and return the crashes."""
    from dist_rec.distributed.tune import run_trials  # it loads Ray Tune

    at_once = min(search.grid.most_at_once, placement.slots // config.workers)
    sharing = f", each on {placement.gpus:g} of a GPU" if 0 < placement.gpus < 1 else ""
    say(f"{search.trials_left} trials to run, {at_once} at a time{sharing}")
    return run_trials(
        # A trial may wait behind the others for any time. `run_trials` limits the wait of the whole search.
        partial(run_trial, config, data, search.ledger, replace(placement, wait_minutes=None)),
        search.next_trial,
        search.ended,
        workers=config.workers,
        at_once=at_once,
        placement=placement,
        asha=(config.epochs, config.grace_epochs) if config.scheduler == "asha" else None,
        clock=search.clock,
        scratch=search.ledger.run / ".ray",
    )


def _promote_best_trial(
    config: TuneConfig, data: Prepared, run: Location, best: dict[str, Any]
) -> dict[str, Any]:
    """Test and save the winner from its checkpoint, without training it further."""
    say(f"saving trial {best['trial']}, the best")
    winner = train_config(config, best["values"])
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
