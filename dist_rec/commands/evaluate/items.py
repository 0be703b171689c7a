"""Scoring users' lists on a held-out split: the model's own, and those of a file."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from dist_rec.commands.evaluate.results import Results, compared_results
from dist_rec.commands.observers import counted
from dist_rec.config import EvaluateConfig
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import Ragged
from dist_rec.data.read.rankings import GivenLists
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.evaluation.breakdown import ItemFacts, ListScores
from dist_rec.evaluation.comparison import Record, differences_of
from dist_rec.evaluation.items import DEPTH, item_values
from dist_rec.evaluation.loop import ScoredUsers, engine_of_cases, score_users
from dist_rec.evaluation.tally import Tally
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.searching import Searching, described
from dist_rec.search.ranking import Ranking
from dist_rec.storage.storage import Location

_SURE_HITS = 15  # where chance gives so many, it gives none less than once in a million


class _Hits:
    """How often some lists hold their users' held-out items, and how often they would by chance."""

    def __init__(self, items: int) -> None:
        self._listed = np.zeros(items + 1)  # the last stands for every unknown item
        self._wanted = np.zeros(items + 1)
        self._users = 0
        self._hits = 0

    def add(self, lists: Ragged, targets: Ragged) -> None:
        np.add.at(self._listed, lists.values, 1)
        np.add.at(self._wanted, targets.values, 1)
        self._users += len(lists)
        self._hits += int(targets.contains(lists.owners, lists.values).sum())

    def require_a_fair_chance(self, split: str) -> None:
        """A system that has seen the held-out rows hides their items, and any model would beat it."""
        by_chance = self._listed @ self._wanted / max(1, self._users)
        if not self._hits and by_chance >= _SURE_HITS:
            raise DistRecError(
                f"no list holds any of its user's {split} items, where lists that were dealt out at random "
                f"would hold about {by_chance:,.0f}, so their system has seen those rows and hides them. "
                f"Give lists from before the {split} rows, or an export that was made with split={split}"
            )


def record_items(bundle: Bundle, config: EvaluateConfig, world: World, observer: Observer) -> Record:
    record = Record()
    for block in _blocks(bundle, config, world, observer):
        record.add(block.values)
        record.saw(block.ranking)
    return record


def evaluate_items(
    bundle: Bundle, config: EvaluateConfig, files: Sequence[Location], world: World, observer: Observer
) -> Results:
    """`files` are those of `lists`, if it was given."""
    if files:
        return _compare(bundle, config, files, world, observer)
    run = ListScores(ItemFacts.of(bundle.shards("users"), bundle.catalogue), config.split)
    for block in _blocks(bundle, config, world, observer):
        run.add(block)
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
        facts = ItemFacts.of(bundle.shards("users"), bundle.catalogue)
        counts = Counter(lists.counts)
        given = ListScores(facts, config.split)
        run = ListScores(facts, config.split)
        differences = Tally()
        hits = _Hits(len(bundle.catalogue))
        for block in _blocks(bundle, config, world, observer):
            listed = lists.take(block.users.numbers)
            kept = listed.where(~block.hidden.contains(listed.owners, listed.values))
            counts["rows dropped: the user already has the item"] += len(listed.values) - len(kept.values)
            counts["users have no list, and score 0"] += int((listed.lengths == 0).sum())
            is_short = (listed.lengths > 0) & (kept.lengths < block.ranking.items.lengths)
            counts["lists are shorter than the run's, which lowers the metrics that look further"] += int(
                is_short.sum()
            )
            wanted = block.wanted
            hits.add(kept, wanted)
            ranking = Ranking.in_order(kept.first(DEPTH))
            theirs = given.add(block._replace(ranking=ranking, values=item_values(ranking, wanted)))
            differences.add(differences_of(theirs, run.add(block)))
    hits.require_a_fair_chance(config.scored)
    return compared_results(config.scored, given.metrics(), run.metrics(), differences, counts, observer)


def _blocks(
    bundle: Bundle, config: EvaluateConfig, world: World, observer: Observer
) -> Iterator[ScoredUsers]:
    searching = Searching(config.index, config.recall, DEPTH, world.device)
    items = SavedItems(bundle, searching, config.popularity, scored=config.split)
    tables = counted(items.users.read(), "users", items.users.rows, observer)
    targets = bundle.targets.overridden(config, bundle.data)
    tables = (targets.cases(table, config.split) for table in tables)
    engines = (engine_of_cases(items, table) for table in tables if len(table))
    yield from score_users(engines, config.split, targets)
    if searching.facts:
        observer.on_message(described(searching.facts))
