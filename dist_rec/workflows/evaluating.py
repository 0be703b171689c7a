"""`evaluate`: a saved model's metrics. It needs no training data."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import pyarrow as pa

from dist_rec.config import EvaluateConfig
from dist_rec.data.lists import Lists
from dist_rec.data.read.files import find_inputs
from dist_rec.data.read.judgments import load_judgments, read_lists
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.errors import DistRecError
from dist_rec.evaluation.articles import (
    ARTICLE_METRICS,
    CORPUS_METRICS,
    score_lists,
    score_search,
    support_source,
)
from dist_rec.evaluation.items import DEPTH, ITEM_METRICS, score_users, with_a_positive
from dist_rec.evaluation.tally import Metrics, Tally
from dist_rec.io.storage import Location, resolve_output
from dist_rec.observer import Observer
from dist_rec.serving.articles import ArticleServer
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.items import ItemServer
from dist_rec.serving.opening import open_saved
from dist_rec.serving.searching import Searching, described
from dist_rec.training.world import World
from dist_rec.workflows.hardware import run_once
from dist_rec.workflows.observers import console_observer, counted

T = TypeVar("T", bound=Tally)
_BLOCK_LISTS = 256


def evaluate(config: EvaluateConfig) -> Metrics:
    bundle, config = open_saved(config)
    if not config.judgments:
        bundle.require_held_out(config.split)
    if config.feedback and not config.judgments:
        raise DistRecError(
            "feedback= needs judgments=; a split is scored with the feedback it was prepared with"
        )
    if config.out and not config.out.endswith(".json"):
        raise DistRecError(f"out={config.out}: give a .json file")
    if config.out:
        _check_target(resolve_output(config.out))
    metrics = score(bundle, config, Tally).metrics()
    if config.out:
        _check_target(out := resolve_output(config.out))  # a file may have arrived there meanwhile
        out.write_json({config.scored: metrics})
    return metrics


def _check_target(out: Location) -> None:
    if out.exists() and out.info().size:
        earlier = out.read_json()
        if not (isinstance(earlier, dict) and list(earlier) in (["valid"], ["test"], ["judgments"])):
            raise DistRecError(f"out={out} exists and was not written by evaluate; give another path")


def score(bundle: Bundle, config: EvaluateConfig, new_tally: type[T]) -> T:
    work = _score_items if bundle.kind == "reviews" else _score_articles
    with console_observer() as console:
        return run_once(partial(work, bundle, config, new_tally), config, [bundle.folder], console)


def _score_items(
    bundle: Bundle, config: EvaluateConfig, new_tally: type[T], world: World, observer: Observer
) -> T:
    server = ItemServer(
        bundle,
        Searching(config.index, config.recall, DEPTH, world.device),
        config.popularity,
        scored=config.split,
    )
    search, tally = server.search(None), new_tally(ITEM_METRICS)
    for table in counted(server.users.read(), "users", server.users.rows, observer):
        if len(users := with_a_positive(table, config.split)):
            score_users(tally, search, users, config.split, config.hide)
    if server.searching.facts:
        observer.on_message(described(server.searching.facts))
    return tally


def _score_articles(
    bundle: Bundle, config: EvaluateConfig, new_tally: type[T], world: World, observer: Observer
) -> T:
    support = support_source(bundle.manifest["data"], config.split)
    if config.judgments:
        support = "feedback" if config.feedback else "divided"
    with _judged(bundle, config, observer) as tables:
        server = ArticleServer(
            bundle, Searching(config.index, config.recall, config.pool, world.device), config.pool
        )
        if config.scope == "corpus":
            tally, stages = new_tally(CORPUS_METRICS), server.stages(None)
            for lists in map(Lists.from_table, tables):
                score_search(tally, server.scorer(True), stages, lists, config.pool, support == "feedback")
            if server.searching.facts:
                observer.on_message(described(server.searching.facts))
            return tally
        tally, graded = new_tally(ARTICLE_METRICS), False
        for lists in map(Lists.from_table, tables):
            score_lists(tally, server.scorer(False), lists, support)
            graded |= bool(
                (lists.labels != lists.labels[lists.articles.offsets[lists.articles.owners]]).any()
            )
    if not graded:
        raise DistRecError("every list has just one label, so any order would score 1; use scope=corpus")
    return tally


@contextmanager
def _judged(bundle: Bundle, config: EvaluateConfig, observer: Observer) -> Iterator[Iterator[pa.Table]]:
    """The lists of a split, or of a user's file."""
    if not config.judgments:
        shards = bundle.shards(config.split)
        yield counted(shards.read(), "queries", shards.rows, observer)
        return
    judgments, feedback = (
        find_inputs(path, config.out) if path else [] for path in (config.judgments, config.feedback)
    )
    with workspace() as work:
        reader = Reader(work, config, bundle.headers)
        for label, count in read_lists(
            reader, bundle.ids("items"), "judgments", load_judgments, judgments, feedback
        ).items():
            if count:
                observer.on_message(f"{count:,} {label}")
        reader.finish()
        for note in reader.notes:
            observer.on_message(note)
        total = work.value("SELECT count(*) FROM judgments_lists")
        yield counted(work.blocks("judgments_lists", _BLOCK_LISTS), "queries", total, observer)
