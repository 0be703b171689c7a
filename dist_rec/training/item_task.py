"""Training and scoring an item model on users' histories."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_rec.config import TrainConfig
from dist_rec.data.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.prepared import Prepared, vector_column
from dist_rec.data.shards import Share
from dist_rec.devices import on_device
from dist_rec.evaluation.items import ITEM_METRICS, score_users, with_a_positive
from dist_rec.evaluation.tally import Tally
from dist_rec.models.base import HistoryModel, ItemModel, VectorModel, finite
from dist_rec.retrieval.torch_index import TorchIndex
from dist_rec.retrieval.users import by_history, by_vector
from dist_rec.training.task import Task
from dist_rec.training.world import World


class ItemTask(Task):
    goal = "ndcg"
    model: ItemModel

    def __init__(
        self, model: ItemModel, data: Prepared, config: TrainConfig, world: World, all_rows: bool
    ) -> None:
        super().__init__(model, data, config, world, all_rows)
        self.everyone, self.training = self.first_users(None), self.first_users(data.user_count(all_rows))
        self.sample = self.first_users(config.valid_sample) if config.valid_sample else self.everyone

    def first_users(self, most: int | None) -> Share:
        """Users are in hash order, so these are a random sample."""
        shards, columns = self.data.shards("users"), HISTORY_COLUMNS.copy()
        if self.model.reads_text:
            columns += ["tokens", "sentences"] if self.model.reads_sentences else ["tokens"]
        return Share(shards, columns, self.world.rank, self.world.size, most)

    def batch(self, rows: pa.Table, rng: np.random.Generator | None) -> Any:
        assert isinstance(self.model, VectorModel)
        return self.model.batch(Histories.from_table(rows).visible(self.all_rows), rng)

    def encoded(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Each non-empty block of users, without their text and with their `vector` if the model has one."""
        size = max(128, self.config.batch_size // self.world.size)
        for table in filter(len, tables):
            users = table.select(HISTORY_COLUMNS)
            if isinstance(self.model, VectorModel):
                batches = (self.batch(table.slice(start, size), None) for start in range(0, len(table), size))
                queries = [self.model.queries(batch) for batch in on_device(batches, self.world.device)]
                users = users.append_column("vector", vector_column(finite(torch.cat(queries)).cpu().numpy()))
            yield users

    def tally(self, split: str, quick: bool) -> Tally:
        if isinstance(self.model, HistoryModel):
            search = by_history(self.model, self.all_rows)
        else:
            assert isinstance(self.model, VectorModel)
            search = by_vector(TorchIndex(finite(self.model.item_matrix())))
        tally, share = Tally(ITEM_METRICS), self.sample if quick else self.everyone
        for users in self.encoded(with_a_positive(table, split) for table in share.in_order()):
            score_users(tally, search, users, split, self.config.hide)
        return tally
