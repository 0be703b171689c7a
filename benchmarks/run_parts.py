"""The parts of a `tafa_next` run, and how one rank's work in each grows with the data and the GPUs.

A run is a training, its test and a refit, so most parts come twice. The small run that is counted has both
too, and a law need only tell the two sizes apart.
"""

import math
from collections.abc import Callable

from benchmarks.run_shape import Shape
from dist_rec.commands.train import worker
from dist_rec.kernels.device_candidates import DeviceCandidates
from dist_rec.models.tafa_next import item_features, row_log, statistics
from dist_rec.models.tafa_next import task as next_task
from dist_rec.models.tafa_next.candidates import SparseCandidates
from dist_rec.models.tafa_next.feed import Feed
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.task import TafaNextTask, first_stage
from dist_rec.models.tafa_next.text import TextSpace
from dist_rec.nn.reranker import FoldedReranker
from dist_rec.search import sign_codes
from dist_rec.search.sharded_index import ShardedIndex
from dist_rec.search.sharded_shortlists import ShardedShortlists
from dist_rec.search.torch_index import TorchIndex
from dist_rec.training import blending, reranker_fit, saving
from dist_rec.training.case_counts import CaseCounts
from dist_rec.training.checkpoint_writer import CheckpointWriter
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.item_index import ItemIndex
from dist_rec.training.loop import Loop
from dist_rec.training.reranker_fit import Effort
from dist_rec.training.user_files import UserWriter

Function = tuple[object, str]  # a class or a module, and the name of its function
Law = Callable[[Shape], float]  # the work of a whole run, in any unit
Part = tuple[str, Function]


def once(run: Shape) -> float:
    return 1


def own_rows(run: Shape) -> float:
    return run.rows / run.gpus


def own_items(run: Shape) -> float:
    return run.items / run.gpus


def undivided(run: Shape) -> float:
    """It grows with the data, and more GPUs do not help, or are not assumed to."""
    return run.users


STEP = Loop, "step"
MAKING_A_STEP = Feed, "_step"
SEARCH = TorchIndex, "top_k"
LOADING = Feed, "load"
WRITES = (Checkpoints, "write"), (Checkpoints, "save_best")  # on a thread, while training goes on
SAVED_APART = (saving, "_write_items"), (saving, "_write_weights")  # each on a thread
SCANNING = sign_codes.SignCodes, "shortlists"  # on all of a rank's cores
_ITEM_BLOCK = TafaNext, "item_block"
_RANKING = (DeviceCandidates, "__call__"), (FoldedReranker, "__call__"), (next_task, "of_lists")
_FITTING = reranker_fit, "_fit_member"
_CHECKING = reranker_fit._Padded, "mean_loss"
# These do nothing but call operators. Pretending slows each call, so the host's time comes from their number.
CALLERS = (
    *((Loop, "train_epoch"), STEP, MAKING_A_STEP, SEARCH, _ITEM_BLOCK, *_RANKING, _FITTING, _CHECKING),
    *((TafaNext, "queries"), (TafaNext, "text_sums"), (TafaNextTask, "index"), (blending, "fit_blend")),
    *((ShardedIndex, "top_k"), (ShardedIndex, "part_scores"), (CheckpointWriter, "_copied")),
    *((statistics, "fit_neighbours"), (TextSpace, "fit_words"), (TextSpace, "of_reviews")),
    (TextSpace, "sums"),
    (statistics.Reviews, "counts"),
)


def _scoring(entry: Function, calls: Callable[[Shape], list[int]], blocks: Law) -> dict[Function, Law]:
    """The parts of ranking samples of these sizes, with the items' vectors worked out so many times."""

    def ranked(run: Shape) -> float:
        return sum(map(run.own_users, calls(run)))

    return {
        entry: ranked,
        **dict.fromkeys([*_RANKING, (TafaNext, "queries"), (ShardedIndex, "part_scores")], ranked),
        (ShardedIndex, "top_k"): lambda run: sum(calls(run)),
        SEARCH: lambda run: sum(calls(run)) * own_items(run) / run.tile,  # it is counted at its true size
        **dict.fromkeys([(TafaNextTask, "index"), _ITEM_BLOCK], lambda run: blocks(run) * own_items(run)),
    }


def _fitting(
    fits: Law, effort: Callable[[Shape], Effort], lists: Callable[[Shape], int]
) -> dict[Function, Law]:
    """The first rank fits alone."""
    return {
        (next_task, "fit_reranker"): lambda run: fits(run) * lists(run),
        _FITTING: lambda run: fits(run) * effort(run).members * run.fit_steps(lists(run), effort(run)),
        _CHECKING: lambda run: fits(run) * effort(run).members * math.ceil(lists(run) / run.checked_lists),
    }


def _validations(run: Shape) -> list[int]:
    return [run.samples.blend, run.samples.quick_fit, run.samples.validation] * run.validations


def _text_rows(run: Shape) -> float:
    return max(own_rows(run), run.text_block)


def _loaded_rows(run: Shape) -> float:
    return own_rows(run) * (run.all_epochs if run.streams else 2)


# A phase begins with a call of its first function. A part is what a function does outside the other parts.
PHASES: dict[str, dict[Function, Law]] = {
    "setting up": {
        (worker, "fit_and_save"): once,
        **dict.fromkeys([(worker, "new_task"), (worker, "continued_task")], undivided),
        (TafaNext, "__init__"): once,
        (Loop, "__init__"): own_items,
    },
    "statistics": {
        (first_stage, "measure"): own_items,
        (statistics, "interactions_of"): own_rows,
        (statistics, "fit_neighbours"): undivided,
        **dict.fromkeys([(statistics, "_text_sums"), (TextSpace, "sums")], _text_rows),
        (statistics.Reviews, "counts"): _text_rows,
        (TextSpace, "fit_words"): lambda run: run.text_block,
    },
    "loading": dict.fromkeys([LOADING, (TextSpace, "of_reviews")], _loaded_rows),
    "counting": {
        (TafaNextTask, "_counted"): own_rows,
        (row_log, "find_places"): lambda run: run.rows * math.ceil(own_rows(run) / row_log._PLACES_AT_ONCE),
        (item_features, "count_items"): undivided,
    },
    "steps": {
        (Loop, "train_epoch"): lambda run: run.all_epochs * own_rows(run),
        # These two are counted at their true size, on other data.
        **dict.fromkeys([STEP, MAKING_A_STEP], lambda run: run.all_epochs * run.steps),
    },
    "validation": {
        **_scoring((TafaNextTask, "validation"), _validations, lambda run: run.validations),
        **_fitting(
            lambda run: run.validations, lambda run: run.quick_effort, lambda run: run.samples.quick_fit
        ),
        (blending, "fit_blend"): lambda run: run.validations,
        (TafaNextTask, "resident_users"): lambda run: run.own_users(run.samples.blend),
        (TafaNextTask, "_count"): once,
        (CaseCounts, "users_with"): once,
        (SparseCandidates, "__init__"): lambda run: run.validations * undivided(run),
        (SparseCandidates, "twin_on"): undivided,
    },
    "the re-ranker": {
        **_scoring((TafaNextTask, "finish"), lambda run: [run.samples.fit], once),
        **_fitting(once, lambda run: run.effort, lambda run: run.samples.fit),
        (TafaNextTask, "_count"): once,
        (SparseCandidates, "__init__"): undivided,
    },
    "the final scores": {
        **_scoring((TafaNextTask, "evaluate"), lambda run: [run.samples.final] * 2, once),
        (CaseCounts, "users_with"): lambda run: max(run.samples.scored_whole / run.gpus, 4096),
    },
    "checkpoints": {
        (Loop, "_save"): lambda run: run.checkpoints,
        (CheckpointWriter, "_copied"): lambda run: run.copied_bytes(run.checkpoints),
        (Loop, "_require_finite_weights"): lambda run: run.all_epochs,
        (Loop, "run"): lambda run: run.all_epochs,
        **dict.fromkeys(WRITES, lambda run: run.weights),  # the last of a training; others overlap its steps
    },
    "saving": {
        (worker, "save_bundle"): own_rows,
        (saving, "_write_unsharded"): once,
        (saving, "item_arrays"): undivided,
        **dict.fromkeys([*SAVED_APART, _ITEM_BLOCK], own_items),
        **dict.fromkeys([(UserWriter, "write"), (TafaNext, "text_sums")], own_rows),
        **dict.fromkeys([(UserWriter, "_own_range"), (UserWriter, "_whole")], undivided),
    },
    "the index": {
        **_scoring((ItemIndex, "save"), lambda run: [run.samples.measured] * 4 * len(run.shortlists), once),
        (ShardedIndex, "top_k"): lambda run: run.samples.measured,
        SEARCH: lambda run: 4 * run.samples.measured * own_items(run) / run.tile,
        (TafaNext, "queries"): once,
        (ItemIndex, "_users"): once,
        (ItemIndex, "_build"): own_items,
        (sign_codes, "_axes"): once,
        (sign_codes.SignCodes, "of"): undivided,
        SCANNING: lambda run: len(run.shortlists[1:]) * run.samples.measured * own_items(run),
        **dict.fromkeys(
            [(ShardedShortlists, "top_k"), (ShardedIndex, "part_scores")],
            lambda run: sum(run.shortlists) * run.samples.measured / run.gpus,
        ),
        **dict.fromkeys([(SparseCandidates, "__init__"), (SparseCandidates, "twin_on")], undivided),
    },
}


def part_for(function: Function, within: Part | None) -> Part | None:
    """The part that a call belongs to, when it is made `within` another."""
    if within and function in PHASES[within[0]]:
        return within[0], function
    if function == (TafaNextTask, "evaluate") and within and within[0] == "validation":
        return within
    for phase, laws in PHASES.items():
        if function == next(iter(laws)) or (phase == "checkpoints" and function in laws):
            return phase, function
    return within
