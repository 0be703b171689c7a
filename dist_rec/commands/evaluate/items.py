"""Scoring users' lists on a held-out split: the model's own, and those of a file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from dist_rec.commands.evaluate.results import BASELINE, OVER_BASELINE, Results, compared_results
from dist_rec.commands.evaluate.user_parts import Scoring, Totals
from dist_rec.config import EvaluateConfig
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import Ragged
from dist_rec.data.read.rankings import GivenLists
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.evaluation.breakdown import ListScores
from dist_rec.evaluation.comparison import Record, differences_of, paired_tests
from dist_rec.evaluation.items import DEPTH, item_values
from dist_rec.evaluation.loop import ScoredUsers
from dist_rec.evaluation.scope import what_is_a_hit
from dist_rec.evaluation.tally import Tally, Values
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.recommend.searching import described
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


def record_items(bundle: Bundle, config: EvaluateConfig, observer: Observer) -> Record:
    scoring = Scoring(bundle, config)
    record = scoring.on_workers(Scoring.record, observer)
    _require_cases(scoring, len(record.sessions))
    return record


def evaluate_items(bundle: Bundle, config: EvaluateConfig, observer: Observer) -> Results:
    scoring = Scoring(bundle, config)
    totals = scoring.on_workers(Scoring.totals, observer)
    _require_cases(scoring, totals.run.users)
    return {config.scored: totals.run.metrics()} | _baseline_results(totals)


def compare_items(
    bundle: Bundle, config: EvaluateConfig, files: Sequence[Location], world: World, observer: Observer
) -> Results:
    """Score the lists in `files` beside the run's. One worker has them, and takes the parts in turn."""
    scoring = Scoring(bundle, config, world.device)
    if scoring.targets.event_by_event:
        raise DistRecError(
            "lists= has one list for each user, and this model's sessions need one after each event"
        )
    with workspace() as work:
        reader = Reader(work, config, bundle.headers)
        users = scoring.items.users.read(["user", "user_id"])
        lists = GivenLists.of_users(reader, files, users, bundle.catalogue.ids)
        reader.finish()
        for note in reader.notes:
            observer.on_message(note)
        given = _Given(scoring, lists)
        totals = next(parts := given.parts(observer))
        for part in parts:
            totals.merge(part)
    _require_cases(scoring, totals.run.users)
    if facts := scoring.items.searching.facts:
        observer.on_message(described(facts))
    given.hits.require_a_fair_chance(config.scored)
    metrics = given.totals.metrics(), totals.run.metrics()
    results = compared_results(config.scored, *metrics, given.differences, given.counts, observer)
    return results | _baseline_results(totals)


class _Given:
    """It scores another system's lists, for the users of each of the run's blocks."""

    def __init__(self, scoring: Scoring, lists: GivenLists) -> None:
        self._scoring = scoring
        self._lists = lists
        self.counts = Counter(lists.counts)
        self.totals = scoring.list_scores().totals
        self.differences = Tally()
        self.hits = _Hits(len(scoring.bundle.catalogue))

    def parts(self, observer: Observer) -> Iterator[Totals]:
        """Yield the run's own totals."""
        scoring = self._scoring
        for part in range(scoring.parts):
            scores = scoring.list_scores()
            yield scoring.totals(part, partial(self._add, scores))
            self.totals.merge(scores.totals)
            observer.on_progress("users", scoring.first_user(part + 1), scoring.users)

    def _add(self, scores: ListScores, block: ScoredUsers, of_run: Values) -> None:
        counts = self.counts
        listed = self._lists.take(block.users.numbers)
        kept = listed.where(~block.hidden.contains(listed.owners, listed.values))
        why = "already has the item" if scores.targets.seen == "hide" else "disliked or returned the item"
        counts[f"rows dropped: the user {why}"] += len(listed.values) - len(kept.values)
        counts["users have no list, and score 0"] += int((listed.lengths == 0).sum())
        is_short = (listed.lengths > 0) & (kept.lengths < block.ranking.items.lengths)
        counts["lists are shorter than the run's, which lowers the metrics that look further"] += int(
            is_short.sum()
        )
        self.hits.add(kept, block.wanted)
        ranking = Ranking.in_order(kept.first(DEPTH))
        theirs = scores.add(block._replace(ranking=ranking, values=item_values(ranking, block.wanted)))
        self.differences.add(differences_of(theirs, of_run))


def _require_cases(scoring: Scoring, count: int) -> None:
    if not count:
        hit = what_is_a_hit(scoring.targets)
        raise DistRecError(f"no {scoring.split} row is a hit. {hit} Give another target= or seen=")


def _baseline_results(totals: Totals) -> Results:
    if not totals.baseline.users:
        return {}
    return {BASELINE: totals.baseline.metrics(), OVER_BASELINE: paired_tests(totals.lead.metrics())}
