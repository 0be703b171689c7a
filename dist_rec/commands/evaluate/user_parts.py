"""Scoring a saved item model a part of its users at a time, on whichever worker is free."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch

from dist_rec.commands.evaluate.results import BASELINE
from dist_rec.commands.hardware import executor_for
from dist_rec.config import EvaluateConfig
from dist_rec.core.devices import drawn_ahead, local_device
from dist_rec.core.observer import Observer
from dist_rec.evaluation.baselines import ItemBaselines
from dist_rec.evaluation.breakdown import ItemFacts, ListScores, ListTotals, repeat_values
from dist_rec.evaluation.comparison import Record, differences_of
from dist_rec.evaluation.items import DEPTH
from dist_rec.evaluation.loop import ScoredUsers, score_users
from dist_rec.evaluation.tally import Tally, Values
from dist_rec.models.bundle import Bundle
from dist_rec.models.item_scoring import ItemModel
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.searching import Searching, described
from dist_rec.storage.shards import regrouped
from dist_rec.storage.steps import Resources

PART_USERS = 2**14  # at most. The parts do not depend on the workers, so neither do the metrics
_USERS_ON_GPU = 4096  # in a block
COMPARED_ON_REPEATS = ("repeat_ndcg@10", "explore_ndcg@10", "listed_repeats", "wanted_repeats")


class Totals(NamedTuple):
    """The metrics of the run's lists and, if lists may hold repeats, of each user's own commonest items."""

    run: ListTotals
    baseline: ListTotals
    lead: Tally  # of the run over the baseline

    def merge(self, other: "Totals") -> None:
        self.run.merge(other.run)
        self.baseline.merge(other.baseline)
        self.lead.merge(other.lead)


T = TypeVar("T", Totals, Record)


@dataclass
class Scoring:
    """A worker keeps its copy from part to part, and with it what it has opened."""

    bundle: Bundle
    config: EvaluateConfig
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        self.split = self.config.split
        self.targets = self.bundle.targets.overridden(self.config, self.bundle.data)
        self.users = self.bundle.sizes.all_users
        self.parts = -(-self.users // PART_USERS)

    @cached_property
    def items(self) -> SavedItems:
        searching = Searching(self.config.index, self.config.recall, DEPTH, self.device)
        return SavedItems(self.bundle, searching, self.config.popularity, scored=self.split)

    @cached_property
    def facts(self) -> ItemFacts:
        return ItemFacts.of(self.items.users, self.bundle.catalogue)

    @cached_property
    def _baseline(self) -> tuple[ItemBaselines, ItemModel]:
        baselines = ItemBaselines(self.items, self.targets)
        return baselines, baselines.fitted(BASELINE)

    def first_user(self, part: int) -> int:
        return part * self.users // self.parts

    def blocks(self, part: int) -> Iterator[ScoredUsers]:
        pieces = self.items.users.pieces(self.first_user(part), self.first_user(part + 1))
        cases = (self.targets.cases(piece.read(None), self.split) for piece in pieces)
        # Beside a GPU, one thread reads the next block while another ranks this one and the caller adds up.
        blocks = drawn_ahead(regrouped(cases, 1 if self.device.type == "cpu" else _USERS_ON_GPU), self.device)
        engines = (Engine.of(self.items, block) for block in blocks)
        return drawn_ahead(score_users(engines, self.split, self.targets), self.device)

    def list_scores(self) -> ListScores:
        return ListScores(self.facts, self.split, self.targets, self.parts)

    def totals(self, part: int, see: Callable[[ScoredUsers, Values], None] = lambda *scored: None) -> Totals:
        """`see` is shown each of the run's blocks with its metrics."""
        run = self.list_scores()
        baseline = self.list_scores()
        lead = Tally()
        for block in self.blocks(part):
            see(block, values := run.add(block))
            if self.targets.seen == "keep" and self.bundle.name != BASELINE:
                baselines, model = self._baseline
                engine = baselines.engine(model, block.users, self.split)
                theirs = baseline.add(next(score_users([engine], self.split, self.targets)))
                lead.add(differences_of(values, theirs), block.users.numbers)
        return Totals(run.totals, baseline.totals, lead)

    def record(self, part: int) -> Record:
        record = Record()
        for block in self.blocks(part):
            values = block.values
            if self.targets.seen == "keep":
                of_repeats = repeat_values(block, self.split)
                values = values | {name: of_repeats[name] for name in COMPARED_ON_REPEATS}
            record.add(values, block.users.numbers)
            record.saw(block.ranking)
        return record

    def on_workers(self, score: Callable[["Scoring", int], T], observer: Observer) -> T:
        """Merge the parts' results in the order of the parts, so that sums always round alike."""
        early: dict[int, T] = {}
        done = 0
        search: dict[str, Any] = {}
        with executor_for(self.config, [self.bundle.folder], []) as executor:
            for part, result, facts in executor.run(partial(self._on_worker, score), range(self.parts), True):
                early[part] = result
                search = search or facts
                while done in early:
                    if done:
                        early[0].merge(early.pop(done))
                    done += 1
                    observer.on_progress("users", self.first_user(done), self.users)
        if search:
            observer.on_message(described(search))
        return early[0]

    def _on_worker(
        self, score: Callable[["Scoring", int], T], part: int, resources: Resources
    ) -> tuple[int, T, dict[str, Any]]:
        torch.set_num_threads(resources.threads)
        self.device = local_device(resources.device)
        return part, score(self, part), self.items.searching.facts
