"""Writing a trained model. docs/formats.md describes its files."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, cast

import pyarrow as pa
import torch

from dist_rec.data.prepared import Prepared
from dist_rec.storage.shards import ROW_GROUP, Part, write_part
from dist_rec.storage.storage import Location
from dist_rec.storage.tensors import write_tensors
from dist_rec.storage.versions import KEPT_VERSIONS, Base, Version, publish
from dist_rec.training.task import Task

_GROUPS_IN_A_SHARD = 32
_DATA_KEYS = (
    "kind",
    "source",
    "fingerprint",
    "options",
    "headers",
    "positives",
    "events",
    "highest_rating",
    "supported",
    "catalogue",
    "report",
)


@torch.no_grad()
def save_bundle(
    task: Task,
    folder: Location,
    metrics: dict[str, Any] | None = None,
    approve: Callable[[Version], dict[str, Any]] = lambda draft: {},
    keep: int = KEPT_VERSIONS,
    base: Base | None = None,
) -> None:
    """Publish a new version of the model in `folder`. Every rank calls this and writes its share.

    `approve` sees the whole version first. It raises, or returns what more the manifest shall say.
    """
    world = task.world
    base = base or cast(Base, world.from_first(Base.of(folder) if world.leads else None))
    draft = folder / "versions" / base.name
    try:
        shards = {
            name: list(chain.from_iterable(world.gather(_write_shards(draft / name, world.rank, blocks))))
            for name, blocks in task.saved_tables().items()
        }
        manifest = _write_unsharded(task, draft) | {"shards": shards, "metrics": metrics or {}}
        if world.leads:
            manifest |= approve(Version(draft.name, draft, manifest))
    except Exception:
        if world.leads:
            draft.delete()
        raise
    if world.leads:
        publish(folder, draft, manifest, keep, base.state)
    world.barrier()


def _write_unsharded(task: Task, draft: Location) -> dict[str, Any]:
    """Returns, on the first rank, what the manifest says of the model."""
    items = task.saved_items()
    if task.world.leads:
        (draft / "items.parquet").write_table(items, ROW_GROUP)
    del items
    weights = task.saved_weights()
    if not task.world.leads:
        return {}
    (draft / "vocabulary.parquet").write_table(task.data.table("vocabulary", ["word", "documents"]))
    if "catalogue" in task.data.manifest:
        (task.data.folder / "catalogue.parquet").copy_to(draft / "catalogue.parquet")
    return {
        "weights": write_tensors(draft / "weights.safetensors", weights),
        "prepared": task.data.folder.uri,
        "name": task.config.name,
        "config": asdict(task.model.config),
        "sizes": asdict(task.model.sizes),
        "refitted": task.data.is_refit or task.is_update,
        "query_rows": asdict(task.data.query_rows),
        **task.described(),
        "data": data_summary(task.data),
    }


def data_summary(data: Prepared) -> dict[str, Any]:
    """Return what a model's manifest says of its data."""
    return {key: value for key, value in data.manifest.items() if key in _DATA_KEYS}


def _write_shards(folder: Location, rank: int, blocks: Iterator[pa.Table]) -> list[Part]:
    parts: list[Part] = []
    while tables := list(islice(blocks, _GROUPS_IN_A_SHARD)):
        parts.append(
            write_part(folder, f"part-{rank:05d}-{len(parts):05d}.parquet", pa.concat_tables(tables))
        )
    return parts
