"""Scoring queries' lists on judgments: the model's own, and those of a file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.commands.evaluate.results import Results, compared_results
from dist_rec.commands.observers import counted
from dist_rec.config import EvaluateConfig
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.data.articles.dates import dates_by
from dist_rec.data.articles.lists import Lists
from dist_rec.data.read.files import find_inputs
from dist_rec.data.read.judgments import load_judgments, read_lists
from dist_rec.data.read.rankings import GivenLists
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.evaluation.articles import CORPUS, ranking_values, support_source
from dist_rec.evaluation.comparison import Record, differences_of
from dist_rec.evaluation.loop import ScoredLists, score_articles
from dist_rec.evaluation.scope import MOST_FLAT_LISTS, Scope, drawn_lists
from dist_rec.evaluation.tally import Tally
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.recommend.articles import SavedArticleEngine
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.searching import Searching, described
from dist_rec.search.ranking import Ranking
from dist_rec.storage.storage import Location

_BLOCK_LISTS = 256


class _Judged(NamedTuple):
    tables: Iterator[pa.Table]
    given: GivenLists | None  # those of `lists`


def record_articles(bundle: Bundle, config: EvaluateConfig, world: World, observer: Observer) -> Record:
    record = Record()
    with _judged(bundle, config, [], observer) as judged:
        for _, block in _blocks(bundle, config, judged.tables, world, observer):
            record.add(block.values)
            record.saw(block.ranking)
    return record


def evaluate_articles(
    bundle: Bundle, config: EvaluateConfig, files: Sequence[Location], world: World, observer: Observer
) -> Results:
    """`files` are those of `lists`, if it was given."""
    run = Tally()
    given = Tally()
    differences = Tally()
    with _judged(bundle, config, files, observer) as judged:
        counts = Counter(judged.given.counts if judged.given else {})
        for table, block in _blocks(bundle, config, judged.tables, world, observer):
            run.add(block.values)
            if judged.given:
                lists = Lists.from_table(table)
                ranking = _given_ranking(judged.given, table, config.scope, counts)
                theirs = ranking_values(ranking, lists, searched=config.scope == "corpus")
                given.add(theirs)
                differences.add(differences_of(theirs, block.values))
    if not files:
        return {config.scored: run.metrics()}
    return compared_results(config.scored, given.metrics(), run.metrics(), differences, counts, observer)


def _given_ranking(given: GivenLists, table: pa.Table, scope: str, counts: Counter[str]) -> Ranking:
    lists = Lists.from_table(table)
    listed = given.take(lists.queries, table["user_id"] if "user_id" in table.column_names else None)
    is_scored = lists.articles.where(lists.labels > 0).lengths > 0
    counts["queries have no list, and score 0"] += int((is_scored & (listed.lengths == 0)).sum())
    is_judged = lists.articles.contains(listed.owners, listed.values)
    is_query = (listed.values == lists.queries[listed.owners]) & ~is_judged
    counts["rows dropped: the query itself"] += int(is_query.sum())
    if scope == "candidates":
        is_other = ~is_judged & ~is_query & (listed.values != given.unknown)
        label = "rows count as misses: not judged (if the lists come from a search, set scope=corpus)"
        counts[label] += int(np.count_nonzero(is_other))
    return Ranking.in_order(listed.where(~is_query))


def with_scope_settled(bundle: Bundle, config: EvaluateConfig) -> EvaluateConfig:
    """Another system's lists are scored one way, so for them `auto` picks one."""
    if config.scope != "auto" or config.judgments or not config.lists:
        return config
    ranks_candidates = Scope.of("auto", bundle.manifest["data"]).ranks_candidates
    older_by = _older_by(bundle, config)
    return replace(config, scope="candidates" if ranks_candidates else "corpus", older_by=older_by)


def scope_of(bundle: Bundle, config: EvaluateConfig) -> Scope:
    if config.scope == "auto" and not config.judgments:
        return Scope.of_model(bundle.manifest)
    searches = config.scope == "corpus"
    return Scope(searches, ranks_candidates=not searches)


def _older_by(bundle: Bundle, config: EvaluateConfig) -> str | None:
    return config.older_by or (bundle.manifest.get("older_by") if config.scope == "auto" else None)


def candidates_note(bundle: Bundle, config: EvaluateConfig) -> str:
    """The line under the table."""
    drawn = 0 if config.judgments else drawn_lists(bundle.data, [config.split])
    return scope_of(bundle, config).note(bundle.sizes.items, drawn, _older_by(bundle, config))


def _blocks(
    bundle: Bundle, config: EvaluateConfig, tables: Iterator[pa.Table], world: World, observer: Observer
) -> Iterator[tuple[pa.Table, ScoredLists]]:
    """Yield each block of judged lists, with the model's scores on them."""
    support = support_source(bundle.manifest["data"], config.split)
    if config.judgments:
        support = "feedback" if config.feedback else "divided"
    searching = Searching(config.index, config.recall, config.pool, world.device)
    engine = SavedArticleEngine(bundle, searching, config.pool)
    scope = scope_of(bundle, config)
    dates = dates_by(bundle.catalogue, _older_by(bundle, config)) if scope.searches else None
    rules = ListRules(personalisation=config.personalisation, dates=dates)
    total = 0
    flat = 0
    for table in tables:
        lists = Lists.from_table(table)
        ranking, values = score_articles(engine, lists, scope, support, rules)
        if config.scope == "corpus":  # no other metrics stand beside them
            values = {name.removeprefix(CORPUS): column for name, column in values.items()}
        total += len(lists)
        flat += _flat_lists(lists)
        yield table, ScoredLists(ranking, values)
    if not scope.searches and (flat == total or (config.scope == "auto" and flat > MOST_FLAT_LISTS * total)):
        raise DistRecError(
            f"{flat:,} of the {total:,} lists have just one label, so any order of them would score 1; "
            "use scope=corpus"
        )
    if searching.facts:
        observer.on_message(described(searching.facts))


def _flat_lists(lists: Lists) -> int:
    """The number whose articles all have the same label above 0."""
    articles = lists.articles
    first_labels = lists.labels[articles.offsets[articles.owners]]
    is_graded = articles.where(lists.labels != first_labels).lengths > 0
    return int(np.count_nonzero(~is_graded & (articles.where(lists.labels > 0).lengths > 0)))


@contextmanager
def _judged(
    bundle: Bundle, config: EvaluateConfig, files: Sequence[Location], observer: Observer
) -> Iterator[_Judged]:
    """The judged lists of a split or of a user's file, and the ranked lists in `files`."""
    with workspace() as work:
        reader = Reader(work, config, bundle.headers)
        if config.judgments:
            total = _read_judgments(reader, bundle, config, observer)
            tables = work.blocks("judgments_lists", _BLOCK_LISTS)
        else:
            shards = bundle.shards(config.split)
            tables, total = shards.read(), shards.rows
        given = GivenLists.of_queries(reader, files, bundle.ids("items")) if files else None
        if given and not (config.judgments and work.value("SELECT count(user_id) FROM judgments_lists")):
            given.ignore_users()
        if config.judgments or files:
            reader.finish()
        for note in reader.notes:
            observer.on_message(note)
        yield _Judged(counted(tables, "queries", total, observer), given)


def _read_judgments(reader: Reader, bundle: Bundle, config: EvaluateConfig, observer: Observer) -> int:
    """Create `judgments_lists`, and return their number."""
    judgments, feedback = (
        find_inputs(path, config.out) if path else [] for path in (config.judgments, config.feedback)
    )
    report = read_lists(reader, bundle.ids("items"), "judgments", load_judgments, judgments, feedback)
    for label, count in report.items():
        if count:
            observer.on_message(f"{count:,} {label}")
    return reader.work.value("SELECT count(*) FROM judgments_lists")
