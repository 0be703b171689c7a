"""Scoring users' lists on a held-out split: the model's own, and those of a file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dist_rec.config import EvaluateConfig
from dist_rec.data.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.likeness import catalogue_features
from dist_rec.data.ragged import Ragged
from dist_rec.data.read.rankings import GivenLists
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.evaluation.breakdown import ItemFacts
from dist_rec.evaluation.comparison import Means, Record, Values, differences_of
from dist_rec.evaluation.items import DEPTH, ITEM_METRICS, left_out, ranking_metrics, with_a_positive
from dist_rec.evaluation.tally import Metrics
from dist_rec.io.storage import Location
from dist_rec.observer import Observer
from dist_rec.retrieval.ranking import Ranking
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.items import ItemServer
from dist_rec.serving.searching import Searching, described
from dist_rec.training.world import World
from dist_rec.workflows.observers import counted
from dist_rec.workflows.scoring.results import Results, compared_results


class _Block(NamedTuple):
    """Users who have a positive in the split."""

    users: Histories
    hidden: Ragged  # the items that their lists must not hold
    ranking: Ranking  # the model's


class _Scores:
    """The metrics of one system's lists, block by block."""

    def __init__(self, facts: ItemFacts, split: str) -> None:
        self.facts = facts
        self.split = split
        self.means = Means()
        self.is_listed = np.zeros(len(facts.positives), bool)
        self.users = 0

    def add(self, ranking: Ranking, users: Histories) -> Values:
        values = self.facts.values(ranking, users, self.split, self.users)
        self.means.add(values)
        self.is_listed[self.facts.top(ranking).values] = True
        self.users += len(users)
        return values

    def metrics(self) -> Metrics:
        means = self.means.metrics()
        # Coverage is counted over all the lists together, so it has no interval.
        coverage = {"mean": float(self.is_listed.mean()), "ci95": 0.0, "n": self.users}
        return {name: means[name] for name in ITEM_METRICS} | {"coverage": coverage} | means


def record_items(bundle: Bundle, config: EvaluateConfig, world: World, observer: Observer) -> Record:
    record = Record(ITEM_METRICS)
    for block in _blocks(bundle, config, world, observer):
        record.add(ranking_metrics(block.ranking, block.users.liked_in(config.split)))
        record.saw(block.ranking)
    return record


def evaluate_items(
    bundle: Bundle, config: EvaluateConfig, files: Sequence[Location], world: World, observer: Observer
) -> Results:
    """`files` are those of `lists`, if it was given."""
    if files:
        return _compare(bundle, config, files, world, observer)
    run = _Scores(_item_facts(bundle), config.split)
    for block in _blocks(bundle, config, world, observer):
        run.add(block.ranking, block.users)
    return {config.scored: run.metrics()}


def _compare(
    bundle: Bundle, config: EvaluateConfig, files: Sequence[Location], world: World, observer: Observer
) -> Results:
    with workspace() as work:
        reader = Reader(work, config, bundle.headers)
        users = bundle.shards("users").read(["user", "user_id"])
        lists = GivenLists.of_users(reader, files, users, bundle.catalogue.ids)
        reader.finish()
        for note in reader.notes:
            observer.on_message(note)
        facts, counts = _item_facts(bundle), Counter(lists.counts)
        given, run, differences = _Scores(facts, config.split), _Scores(facts, config.split), Means()
        for block in _blocks(bundle, config, world, observer):
            listed = lists.take(block.users.numbers)
            kept = listed.where(~block.hidden.contains(listed.owners, listed.values))
            counts["rows dropped: the user already has the item"] += len(listed.values) - len(kept.values)
            counts["users have no list, and score 0"] += int((listed.lengths == 0).sum())
            is_short = (listed.lengths > 0) & (kept.lengths < block.ranking.items.lengths)
            counts["lists are shorter than the run's, which lowers the metrics that look further"] += int(
                is_short.sum()
            )
            theirs = given.add(Ranking.in_order(kept.first(DEPTH)), block.users)
            differences.add(differences_of(theirs, run.add(block.ranking, block.users)))
    return compared_results(config.scored, given.metrics(), run.metrics(), differences, counts, observer)


def _item_facts(bundle: Bundle) -> ItemFacts:
    users = map(Histories.from_table, bundle.shards("users").read(HISTORY_COLUMNS))
    catalogue = bundle.catalogue
    return ItemFacts.of(users, len(catalogue), catalogue_features(catalogue) if catalogue.kinds else None)


def _blocks(bundle: Bundle, config: EvaluateConfig, world: World, observer: Observer) -> Iterator[_Block]:
    searching = Searching(config.index, config.recall, DEPTH, world.device)
    server = ItemServer(bundle, searching, config.popularity, scored=config.split)
    search = server.search(None)
    for table in counted(server.users.read(), "users", server.users.rows, observer):
        if len(scored := with_a_positive(table, config.split)):
            users = Histories.from_table(scored)
            hidden = left_out(users, config.split, config.hide)
            yield _Block(users, hidden, search(scored, DEPTH, hidden))
    if searching.facts:
        observer.on_message(described(searching.facts))
