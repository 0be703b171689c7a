"""Scoring and exporting a saved item model, a block of users at a time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dist_rec.bundle import Bundle
from dist_rec.config import EvaluateConfig, ExportConfig
from dist_rec.data.histories import Histories
from dist_rec.data.prepared import vector_matrix
from dist_rec.evaluation.items import ITEM_METRICS, score_users
from dist_rec.evaluation.tally import Metrics, Tally
from dist_rec.models.base import ItemModel
from dist_rec.retrieval.backends import build_index
from dist_rec.retrieval.ranking import Index
from dist_rec.storage import Location
from dist_rec.training.loop import Observer
from dist_rec.training.world import World
from dist_rec.workflows.observers import counted
from dist_rec.workflows.outputs import write_export

SCHEMA = pa.schema(
    {"user_id": pa.string(), "item_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
)
_BLOCK_ROWS = 2**21


def evaluate_items(bundle: Bundle, config: EvaluateConfig, world: World, observer: Observer) -> Metrics:
    index, tally = _index(bundle, config.index, world, observer), Tally(ITEM_METRICS)
    for table in _users(bundle, observer):
        queries = vector_matrix(table["vector"])
        tally.add(score_users(index, queries, Histories.from_table(table), config.split, config.hide))
    return tally.metrics()


def export_items(
    bundle: Bundle, config: ExportConfig, out: Location, world: World, observer: Observer
) -> int:
    index = _index(bundle, config.index, world, observer)
    item_ids = bundle.table("items", ["item_id"])["item_id"]
    k = min(config.k, len(item_ids))
    users_at_once = max(1, _BLOCK_ROWS // k)

    def lists(table: pa.Table) -> pa.Table:
        found = index.search(
            vector_matrix(table["vector"]), k, Histories.from_table(table).before(config.split)
        )
        user_ids = table["user_id"].take(found.items.owners)
        ranks = found.ranks.astype(np.int32)
        return pa.table([user_ids, item_ids.take(found.items.values), ranks, found.scores], schema=SCHEMA)

    blocks = (
        lists(table.slice(start, users_at_once))
        for table in _users(bundle, observer)
        for start in range(0, len(table), users_at_once)
    )
    return write_export(out, SCHEMA, blocks)


def _index(bundle: Bundle, backend: str, world: World, observer: Observer) -> Index:
    model = bundle.model()
    assert isinstance(model, ItemModel)
    index, where = build_index(model.item_matrix(), backend, world.device)
    observer.on_message(f"searching {model.sizes.items:,} items with {where}")
    return index


def _users(bundle: Bundle, observer: Observer) -> Iterator[pa.Table]:
    shards = bundle.shards("users")
    return counted(shards.read(), "users", shards.rows, observer)
