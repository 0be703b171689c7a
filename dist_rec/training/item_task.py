"""Training and scoring an item model on users' histories."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.config import TrainConfig
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.items import ITEM_METRICS
from dist_rec.evaluation.loop import score_users
from dist_rec.evaluation.scope import held_out_rows, shortcuts
from dist_rec.evaluation.tally import Tally
from dist_rec.models.item_scoring import HistoryModel, ItemModel
from dist_rec.parallel.world import World
from dist_rec.recommend.by_profile import ByProfile
from dist_rec.recommend.engine import Engine, Retriever, by_history
from dist_rec.recommend.user_store import UserStore
from dist_rec.recommend.visitors import by_popularity, with_visitors
from dist_rec.storage.shards import Share
from dist_rec.storage.storage import Location
from dist_rec.training.case_counts import CaseCounts
from dist_rec.training.task import Task
from dist_rec.training.user_files import UserWriter

_MOST_SCORED_CASES = 2**17  # of a split that is scored whole
_SAMPLED_CASES = 2**15  # of a larger one


class ItemTask(Task):
    goal = "ndcg"
    model: ItemModel

    def __init__(self, model: ItemModel, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        self.everyone = self.first_users(None)
        self.training = self.first_users(data.user_span)
        self._case_counts = cache(partial(CaseCounts, data, world=world))
        self._samples: dict[tuple[str, int, bool], Share] = {}
        # For each split, how its latest scores were made cheaper.
        self.scoring: dict[str, dict[str, Any]] = {}

    def first_users(self, most: int | None) -> Share:
        """Users are in hash order, so these are a random sample of those who have a training row."""
        columns = self.model.user_columns
        return Share(self.data.shards("users"), columns, self.world.rank, self.world.size, most)

    def validation_sample(self, cases: int) -> Share:
        """Return the first users who have that many validation cases. Every rank calls this."""
        return self._sample("valid", cases, is_stratified=False)

    def scored_users(self, split: str, quick: bool) -> Share:
        """Return those whose cases of `split` are scored: everyone, or a sample if there are very many."""
        if quick and self.config.valid_sample:
            return self.validation_sample(self.config.valid_sample)
        is_large = self._most_cases(split) > _MOST_SCORED_CASES
        if is_large and self._case_counts(split, True).users_with(_MOST_SCORED_CASES + 1):
            return self._sample(split, _SAMPLED_CASES, is_stratified=True)
        return self.everyone

    def _most_cases(self, split: str) -> int:
        positives = self.data.manifest["positives"][split]
        return positives if self.targets.event_by_event else min(positives, self.everyone.total)

    def _sample(self, split: str, cases: int, is_stratified: bool) -> Share:
        """A share keeps the rows that it has read, so each is made once."""
        if cases > self._most_cases(split):
            return self.everyone
        key = split, cases, is_stratified
        if key not in self._samples:
            self._samples[key] = self.everyone
            if users := self._case_counts(split, is_stratified).users_with(cases):
                self._samples[key] = Share(users, self.everyone.columns, self.world.rank, self.world.size)
        return self._samples[key]

    @cached_property
    def for_visitors(self) -> Retriever:
        """It gives the list that the saved model gives an unknown user."""
        popular = [self.data.item_weights(recent=True), self.data.item_weights()]
        if self.lifts is not None:
            return ByProfile(ProfileLifts(self.lifts), *popular).of_users
        return by_popularity(popular)

    def engine(self, retriever: Retriever, users: UserStore) -> Engine:
        return Engine(with_visitors(retriever, self.for_visitors), users)

    @abstractmethod
    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        """Yield the model's engine over each block of this rank's cases of `split`."""

    def tally(self, split: str, quick: bool) -> Tally:
        tally = Tally(ITEM_METRICS)
        self.scoring.pop(split, None)
        if (users := self.scored_users(split, quick).total) < self.everyone.total:
            self.scoring[split] = {"sampled_users": users, "users": self.everyone.total}
        for block in score_users(self.engines(split, quick), split, self.targets):
            tally.add(block.values, block.users.numbers)
        return tally

    def described(self) -> dict[str, Any]:
        said = " ".join([held_out_rows(self.data.manifest, self.targets), *shortcuts(self.scoring)])
        return {"scored_against": said} | ({"scoring": dict(self.scoring)} if self.scoring else {})

    def validation(self) -> dict[str, Any]:
        record = super().validation()
        return record | self.scoring.pop("valid", {})

    def saved_tables(self) -> dict[str, Iterator[pa.Table]]:
        return {}

    def save_arrays(self, draft: Location) -> None:
        super().save_arrays(draft)
        is_held_out = not (self.data.is_refit or self.is_update)
        scored = [split for split in ("valid", "test") if is_held_out and self.data.scorable(split)]
        last_splits = sorted({self.data.query_rows.last_split(use) for use in (None, *scored)})
        fitted_through = "train" if is_held_out else "test"
        writer = UserWriter(draft / "users", self.model, self.world, last_splits, fitted_through)
        if self.model.stores_user_vectors:
            writer.write(self.with_vectors(last_splits))
        elif not (self.increment and writer.append(self.increment)):
            writer.write((table, {}) for table in self.everyone.in_order())

    def with_vectors(self, last_splits: list[str]) -> Iterator[tuple[pa.Table, dict[str, np.ndarray]]]:
        """Yield this rank's users, with their vectors as they are read up to each of the `last_splits`."""
        raise NotImplementedError


class HistoryTask(ItemTask):
    model: HistoryModel

    def engines(self, split: str, quick: bool) -> Iterator[Engine]:
        retriever = by_history(self.model)
        last_split = self.data.query_rows.last_split(split)
        for table in self.scored_users(split, quick).in_order():
            if len(users := self.targets.cases(table, split)):
                yield self.engine(retriever, UserStore.of(users, last_split, split))
