"""`evaluate`: a saved model's metrics, and those of another system's lists. It needs no training data."""

from collections.abc import Collection
from functools import partial

from dist_rec.commands.evaluate.articles import (
    candidates_note,
    evaluate_articles,
    record_articles,
    scope_of,
    with_scope_settled,
)
from dist_rec.commands.evaluate.items import compare_items, evaluate_items, record_items
from dist_rec.commands.evaluate.results import Results
from dist_rec.commands.hardware import run_once
from dist_rec.commands.idle_keys import idle_in_evaluation, warn_of_idle_keys
from dist_rec.commands.observers import console_observer
from dist_rec.config import EvaluateConfig
from dist_rec.core.errors import DistRecError
from dist_rec.data.read.files import find_inputs
from dist_rec.evaluation.comparison import Record
from dist_rec.evaluation.scope import VALID_IS_OPTIMISTIC, held_out_rows
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.opening import open_saved
from dist_rec.search.shortlist_index import FEWEST_CODED
from dist_rec.storage.outputs import is_evaluation
from dist_rec.storage.storage import Location, resolve_output


def evaluate(config: EvaluateConfig, given: Collection[str] = ()) -> tuple[Results, str]:
    """Returns what `out` holds, and the notes under its table.

    `given` are the keys that the user set.
    """
    bundle, config = open_saved(config)
    if bundle.kind == "articles":
        config = with_scope_settled(bundle, config)
    if config.feedback and not config.judgments:
        raise DistRecError(
            "feedback= needs judgments=; a split is scored with the feedback it was prepared with"
        )
    if config.out and not config.out.endswith(".json"):
        raise DistRecError(f"out={config.out}: give a .json file")
    if config.out:
        _check_target(resolve_output(config.out))
    searches = bundle.kind == "articles" and scope_of(bundle, config).searches
    is_large = bundle.sizes.items >= FEWEST_CODED
    warn_of_idle_keys(
        given, idle_in_evaluation(config, bundle.kind, bundle.model_class.has_vectors, is_large, searches)
    )
    results = score(bundle, config)
    if config.out:
        _check_target(out := resolve_output(config.out))  # a file may have arrived there meanwhile
        out.write_json(results)
    if bundle.kind == "articles":
        notes = [candidates_note(bundle, config)]
    else:
        notes = [held_out_rows(bundle.data, bundle.targets.overridden(config, bundle.data))]
    notes += [VALID_IS_OPTIMISTIC] if config.scored == "valid" else []
    return results, "\n".join(notes)


def _check_target(out: Location) -> None:
    if out.exists() and out.info().size and not is_evaluation(out):
        raise DistRecError(f"out={out} exists and was not written by evaluate; give another path")


def score(bundle: Bundle, config: EvaluateConfig) -> Results:
    work = compare_items if bundle.kind == "reviews" else evaluate_articles
    lists = find_inputs(config.lists, config.out) if config.lists else []
    with console_observer() as console:
        if bundle.kind == "reviews" and not lists:
            return evaluate_items(bundle, config, console)
        return run_once(partial(work, bundle, config, lists), config, [bundle.folder, *lists[:1]], console)


def record_scores(bundle: Bundle, config: EvaluateConfig) -> Record:
    """Each scored user's or query's accuracy, for `compare`."""
    with console_observer() as console:
        if bundle.kind == "reviews":
            return record_items(bundle, config, console)
        return run_once(partial(record_articles, bundle, config), config, [bundle.folder], console)
