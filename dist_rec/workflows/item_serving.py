"""Scoring and exporting a saved item model, a block of users at a time."""

from collections.abc import Iterator
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa
import torch

from dist_rec.bundle import Bundle
from dist_rec.config import EvaluateConfig, ExportConfig
from dist_rec.data.histories import Histories
from dist_rec.data.prepared import vector_matrix
from dist_rec.evaluation.items import ITEM_METRICS, score_users, with_a_positive
from dist_rec.evaluation.tally import Tally
from dist_rec.models.base import HistoryModel
from dist_rec.retrieval.backends import build_index
from dist_rec.retrieval.users import UserSearch, by_history, by_vector
from dist_rec.storage import Location
from dist_rec.training.loop import Observer
from dist_rec.training.world import World
from dist_rec.workflows.observers import counted
from dist_rec.workflows.outputs import write_export

SCHEMA = pa.schema(
    {"user_id": pa.string(), "item_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
)
_BLOCK_ROWS = 2**21

T = TypeVar("T", bound=Tally)


def evaluate_items(
    bundle: Bundle, config: EvaluateConfig, new_tally: type[T], world: World, observer: Observer
) -> T:
    search, tally = _search(bundle, config.index, world, observer), new_tally(ITEM_METRICS)
    for users in filter(len, (with_a_positive(table, config.split) for table in _users(bundle, observer))):
        score_users(tally, search, users, config.split, config.hide)
    return tally


def export_items(
    bundle: Bundle, config: ExportConfig, out: Location, world: World, observer: Observer
) -> int:
    search = _search(bundle, config.index, world, observer)
    item_ids = bundle.table("items", ["item_id"])["item_id"]
    k = min(config.k, len(item_ids))
    users_at_once = max(1, _BLOCK_ROWS // k)

    def lists(table: pa.Table) -> pa.Table:
        found = search(table, k, Histories.from_table(table).before(config.split))
        user_ids = table["user_id"].take(found.items.owners)
        ranks = found.ranks.astype(np.int32)
        return pa.table([user_ids, item_ids.take(found.items.values), ranks, found.scores], schema=SCHEMA)

    blocks = (
        lists(table.slice(start, users_at_once))
        for table in _users(bundle, observer)
        for start in range(0, len(table), users_at_once)
    )
    return write_export(out, SCHEMA, blocks)


def _search(bundle: Bundle, backend: str, world: World, observer: Observer) -> UserSearch:
    if issubclass(bundle.model_class, HistoryModel):
        observer.on_message("scoring users' histories directly, since this model has no vectors to index")
        return by_history(cast(HistoryModel, bundle.model()).to(world.device), bundle.manifest["refitted"])
    items = torch.from_numpy(vector_matrix(bundle.table("items", ["vector"])["vector"]))
    index, where = build_index(items, backend, world.device)
    observer.on_message(f"searching {len(items):,} items with {where}")
    return by_vector(index)


def _users(bundle: Bundle, observer: Observer) -> Iterator[pa.Table]:
    shards = bundle.shards("users")
    return counted(shards.read(), "users", shards.rows, observer)
