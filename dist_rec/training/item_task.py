"""Training and scoring an item model on users' histories."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_rec.config import TrainConfig
from dist_rec.data.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.prepared import vector_column
from dist_rec.data.shards import Share
from dist_rec.data.views import TrainingData
from dist_rec.devices import on_device
from dist_rec.evaluation.items import ITEM_METRICS, score_users, with_a_positive
from dist_rec.evaluation.tally import Tally
from dist_rec.models.base import HistoryModel, ItemModel, VectorModel, finite
from dist_rec.retrieval.torch_index import TorchIndex
from dist_rec.retrieval.users import UserSearch, by_history, by_vector
from dist_rec.training.task import Task
from dist_rec.training.world import World


class ItemTask(Task):
    goal = "ndcg"
    model: ItemModel

    def __init__(self, model: ItemModel, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        self.everyone = self.first_users(None)
        self.training = self.first_users(data.user_span)
        self.sample = self.validation_sample(config.valid_sample) if config.valid_sample else self.everyone

    def first_users(self, most: int | None) -> Share:
        """Users are in hash order, so these are a random sample."""
        columns = HISTORY_COLUMNS.copy()
        if self.model.reads_text:
            columns += ["tokens", "sentences"] if self.model.reads_sentences else ["tokens"]
        return Share(self.data.shards("users"), columns, self.world.rank, self.world.size, most)

    def validation_sample(self, scored: int) -> Share:
        """The first users, as far as the `scored`-th who has a validation positive."""
        passed = 0
        for table in self.data.shards("users").read(HISTORY_COLUMNS):
            places = np.flatnonzero(Histories.from_table(table).liked_in("valid").lengths)
            if len(places) >= scored:
                return self.first_users(passed + int(places[scored - 1]) + 1)
            scored -= len(places)
            passed += len(table)
        return self.everyone

    def encoded(self, tables: Iterable[pa.Table], last_split: str) -> Iterator[pa.Table]:
        """Each non-empty block of users as a saved model holds it, read up to `last_split`."""
        return (table.select(HISTORY_COLUMNS) for table in filter(len, tables))

    @abstractmethod
    def search(self, last_split: str) -> UserSearch: ...

    def tally(self, split: str, quick: bool) -> Tally:
        last_split = self.data.query_rows.last_split(split)
        search = self.search(last_split)
        share = self.sample if quick else self.everyone
        tally = Tally(ITEM_METRICS)
        for users in self.encoded((with_a_positive(table, split) for table in share.in_order()), last_split):
            score_users(tally, search, users, split, self.config.hide)
        return tally

    def saved_tables(self) -> dict[str, Iterator[pa.Table]]:
        return {"users": self.encoded(self.everyone.in_order(), self.data.query_rows.served)}


class HistoryTask(ItemTask):
    model: HistoryModel

    def search(self, last_split: str) -> UserSearch:
        return by_history(self.model, last_split)


class VectorTask(ItemTask):
    model: VectorModel

    def batch(self, rows: pa.Table, rng: np.random.Generator | None) -> Any:
        return self.model.batch(self.data.histories(rows), rng)

    def encoded(self, tables: Iterable[pa.Table], last_split: str) -> Iterator[pa.Table]:
        for table in filter(len, tables):
            vectors = finite(self.user_vectors(table, last_split)).cpu().numpy()
            yield table.select(HISTORY_COLUMNS).append_column("vector", vector_column(vectors))

    def user_vectors(self, users: pa.Table, last_split: str) -> torch.Tensor:
        size = max(128, self.config.batch_size // self.world.size)
        slices = (users.slice(start, size) for start in range(0, len(users), size))
        blocks = (Histories.from_table(block).through(last_split) for block in slices)
        if last_split != self.data.last_split:
            return torch.cat([self.model.new_queries(block) for block in blocks])
        batches = on_device((self.model.batch(block, None) for block in blocks), self.world.device)
        return torch.cat([self.model.queries(batch) for batch in batches])

    def search(self, last_split: str) -> UserSearch:
        return by_vector(TorchIndex(finite(self.model.item_matrix())))

    def saved_tables(self) -> dict[str, Iterator[pa.Table]]:
        """A model holds no text to encode users from, so it keeps the vectors that score each split too."""
        tables = super().saved_tables()
        for split in "valid", "test":
            if self.data.scorable(split) and not self.data.is_refit:
                last_split = self.data.query_rows.last_split(split)
                tables[f"users_through_{last_split}"] = self.encoded(self.everyone.in_order(), last_split)
        return tables

    def saved_items(self) -> pa.Table:
        vectors = self.model.item_matrix().detach().cpu().numpy()
        return super().saved_items().append_column("vector", vector_column(vectors))
