"""Training and scoring an item model on users' histories."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_rec.config import TrainConfig
from dist_rec.data.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.prepared import Prepared
from dist_rec.data.shards import Share
from dist_rec.evaluation.items import ITEM_METRICS, score_users
from dist_rec.evaluation.tally import Tally
from dist_rec.models.base import ItemModel, finite
from dist_rec.retrieval.torch_index import TorchIndex
from dist_rec.training.prefetch import on_device
from dist_rec.training.task import Task
from dist_rec.training.world import World


class ItemTask(Task):
    goal = "ndcg"
    model: ItemModel

    def __init__(
        self, model: ItemModel, data: Prepared, config: TrainConfig, world: World, all_rows: bool
    ) -> None:
        super().__init__(model, data, config, world, all_rows)
        shards, columns = data.shards("users"), HISTORY_COLUMNS + ["tokens"] * model.reads_text
        self.everyone = Share(shards, columns, world.rank, world.size)
        self.training = Share(shards, columns, world.rank, world.size, first=data.user_count(all_rows))

    def batch(self, rows: pa.Table, rng: np.random.Generator | None) -> Any:
        return self.model.batch(Histories.from_table(rows).visible(self.all_rows), rng)

    def encoded(self, tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Each non-empty block of users with their query vectors."""
        size = max(128, self.config.batch_size // self.world.size)
        for table in filter(len, tables):
            batches = (self.batch(table.slice(start, size), None) for start in range(0, len(table), size))
            queries = torch.cat(
                [self.model.queries(batch) for batch in on_device(batches, self.world.device)]
            )
            yield table, finite(queries).cpu().numpy()

    def tally(self, split: str, quick: bool) -> Tally:
        def with_a_positive(table: pa.Table) -> pa.Table:
            return table.filter(Histories.from_table(table).liked_in(split).lengths > 0)

        index, tally = TorchIndex(finite(self.model.item_matrix())), Tally(ITEM_METRICS)
        for table, queries in self.encoded(map(with_a_positive, self.everyone.in_order())):
            tally.add(score_users(index, queries, Histories.from_table(table), split, self.config.hide))
        return tally
