"""Scoring users' lists on a held-out split: the model's own, and those of a file."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from dist_rec.commands.evaluate.results import BASELINE, OVER_BASELINE, Results, compared_results
from dist_rec.commands.observers import counted
from dist_rec.config import EvaluateConfig
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.read.rankings import GivenLists
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.evaluation.baselines import ItemBaselines
from dist_rec.evaluation.breakdown import ItemFacts, ListScores, repeat_values
from dist_rec.evaluation.comparison import Record, differences_of, paired_tests
from dist_rec.evaluation.items import DEPTH, item_values
from dist_rec.evaluation.loop import ScoredUsers, score_users
from dist_rec.evaluation.scope import what_is_a_hit
from dist_rec.evaluation.tally import Tally, Values
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.searching import Searching, described
from dist_rec.search.ranking import Ranking
from dist_rec.storage.storage import Location

COMPARED_ON_REPEATS = ("repeat_ndcg@10", "explore_ndcg@10", "listed_repeats", "wanted_repeats")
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
    targets = bundle.targets.overridden(config, bundle.data)
    record = Record()
    for block in _blocks(_saved_items(bundle, config, world), targets, observer):
        values = block.values
        if targets.seen == "keep":
            of_repeats = repeat_values(block, config.split)
            values = values | {name: of_repeats[name] for name in COMPARED_ON_REPEATS}
        record.add(values, block.users.numbers)
        record.saw(block.ranking)
    return record


def evaluate_items(
    bundle: Bundle, config: EvaluateConfig, files: Sequence[Location], world: World, observer: Observer
) -> Results:
    """`files` are those of `lists`, if it was given."""
    targets = bundle.targets.overridden(config, bundle.data)
    if files and targets.event_by_event:
        raise DistRecError(
            "lists= has one list for each user, and this model's sessions need one after each event"
        )
    items = _saved_items(bundle, config, world)
    facts = ItemFacts.of(items.users, bundle.catalogue)
    run = ListScores(facts, config.split, targets)
    has_baseline = targets.seen == "keep" and bundle.name != BASELINE
    baseline = _Baseline(items, facts, targets) if has_baseline else None

    def scored() -> Iterator[tuple[ScoredUsers, Values]]:
        for block in _blocks(items, targets, observer):
            values = run.add(block)
            if baseline:
                baseline.add(block, values)
            yield block, values

    if files:
        results = _compare(bundle, config, files, scored(), run, observer)
    else:
        deque(scored(), maxlen=0)
        results = {config.scored: run.metrics()}
    return results | (baseline.results() if baseline else {})


class _Baseline:
    """It scores each user's own commonest items beside the run's lists."""

    def __init__(self, items: SavedItems, facts: ItemFacts, targets: Targets) -> None:
        self._baselines = ItemBaselines(items, targets)
        self._model = self._baselines.fitted(BASELINE)
        self._scores = ListScores(facts, self._baselines.split, targets)
        self._lead = Tally()

    def add(self, block: ScoredUsers, of_run: Values) -> None:
        split = self._scores.split
        engine = self._baselines.engine(self._model, block.users, split)
        own = self._scores.add(next(score_users([engine], split, self._scores.targets)))
        self._lead.add(differences_of(of_run, own), block.users.numbers)

    def results(self) -> Results:
        return {BASELINE: self._scores.metrics(), OVER_BASELINE: paired_tests(self._lead.metrics())}


def _compare(
    bundle: Bundle,
    config: EvaluateConfig,
    files: Sequence[Location],
    scored: Iterator[tuple[ScoredUsers, Values]],
    run: ListScores,
    observer: Observer,
) -> Results:
    """`scored` yields the run's blocks with their metrics, which it also adds to `run`."""
    with workspace() as work:
        reader = Reader(work, config, bundle.headers)
        users = bundle.shards("users").read(["user", "user_id"])
        lists = GivenLists.of_users(reader, files, users, bundle.catalogue.ids)
        reader.finish()
        for note in reader.notes:
            observer.on_message(note)
        counts = Counter(lists.counts)
        given = ListScores(run.facts, run.split, run.targets)
        differences = Tally()
        hits = _Hits(len(bundle.catalogue))
        why_hidden = "already has the item" if run.targets.seen == "hide" else "disliked or returned the item"
        for block, of_run in scored:
            listed = lists.take(block.users.numbers)
            kept = listed.where(~block.hidden.contains(listed.owners, listed.values))
            counts[f"rows dropped: the user {why_hidden}"] += len(listed.values) - len(kept.values)
            counts["users have no list, and score 0"] += int((listed.lengths == 0).sum())
            is_short = (listed.lengths > 0) & (kept.lengths < block.ranking.items.lengths)
            counts["lists are shorter than the run's, which lowers the metrics that look further"] += int(
                is_short.sum()
            )
            hits.add(kept, block.wanted)
            ranking = Ranking.in_order(kept.first(DEPTH))
            theirs = given.add(block._replace(ranking=ranking, values=item_values(ranking, block.wanted)))
            differences.add(differences_of(theirs, of_run))
    hits.require_a_fair_chance(config.scored)
    return compared_results(config.scored, given.metrics(), run.metrics(), differences, counts, observer)


def _saved_items(bundle: Bundle, config: EvaluateConfig, world: World) -> SavedItems:
    searching = Searching(config.index, config.recall, DEPTH, world.device)
    return SavedItems(bundle, searching, config.popularity, scored=config.split)


def _blocks(items: SavedItems, targets: Targets, observer: Observer) -> Iterator[ScoredUsers]:
    split = items.scored
    assert split
    tables = counted(items.users.read(), "users", items.users.rows, observer)
    blocks = filter(len, (targets.cases(table, split) for table in tables))
    if (first := next(blocks, None)) is None:
        raise DistRecError(f"no {split} row is a hit. {what_is_a_hit(targets)} Give another target= or seen=")
    engines = (Engine.of(items, cases) for cases in chain([first], blocks))
    yield from score_users(engines, split, targets)
    if items.searching.facts:
        observer.on_message(described(items.searching.facts))
