"""Writing a trained model. docs/formats.md describes its files."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, cast

import pyarrow as pa
import torch

from dist_rec.data.prepared import Prepared
from dist_rec.storage.arrays import INDEX, StoredArrays
from dist_rec.storage.schemas import DataSummary, ShardFiles, VersionManifest
from dist_rec.storage.shards import ROW_GROUP, Part, write_part
from dist_rec.storage.storage import Location
from dist_rec.storage.tensors import write_tensors
from dist_rec.storage.versions import KEPT_VERSIONS, Base, Version, publish
from dist_rec.training.basket_fit import fit_basket_model
from dist_rec.training.profile_files import write_profiles
from dist_rec.training.task import Task

_GROUPS_IN_A_SHARD = 32
_POPULAR_BY = {
    "served": ["all_recent_weight", "all_weight"],
    "scored": ["train_recent_weight", "train_weight"],
}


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
        shards: ShardFiles = {
            name: list(chain.from_iterable(world.gather(_write_shards(draft / name, world.rank, blocks))))
            for name, blocks in task.saved_tables().items()
        }
        checksum = _write_unsharded(task, draft)
        task.save_arrays(draft)
        manifest = _manifest(task, draft.name, checksum, shards, metrics or {})
        if world.leads and (baskets := fit_basket_model(task.data, task.config.seed)):
            write_tensors(draft / "baskets.safetensors", baskets.tensors())
            manifest["baskets"] = baskets.unit
        if world.leads:
            manifest["arrays"] = _stored_folders(draft)
            manifest |= cast(VersionManifest, approve(Version(draft.name, draft, manifest)))
    except Exception:
        if world.leads:
            draft.delete()
        raise
    if world.leads:
        publish(folder, draft, manifest, keep, base.state)
    world.barrier()


def _write_unsharded(task: Task, draft: Location) -> str:
    """Return the checksum of the weights, on the first rank."""
    items = task.saved_items()
    if task.world.leads:
        (draft / "items.parquet").write_table(items, ROW_GROUP)
    del items
    weights = task.saved_weights()
    if not task.world.leads:
        return ""
    (draft / "vocabulary.parquet").write_table(task.data.table("vocabulary", ["word", "documents"]))
    if "catalogue" in task.data.manifest:
        (task.data.folder / "catalogue.parquet").copy_to(draft / "catalogue.parquet")
    if "profiles" in task.data.manifest:
        write_profiles(task.data, draft)
    return write_tensors(draft / "weights.safetensors", weights)


def _stored_folders(draft: Location) -> dict[str, str]:
    names = [path.removesuffix(f"/{INDEX}") for path in draft.listing() if path.endswith(f"/{INDEX}")]
    return {name: StoredArrays.open(draft / name).checksum for name in names}


def _manifest(
    task: Task, version: str, checksum: str, shards: ShardFiles, metrics: dict[str, Any]
) -> VersionManifest:
    manifest: VersionManifest = {
        "model_version": version,
        "name": task.config.name,
        "config": asdict(task.model.config),
        "sizes": asdict(task.model.sizes),
        "weights": checksum,
        "arrays": {},
        "shards": shards,
        "prepared": task.data.folder.uri,
        "data": data_summary(task.data),
        "refitted": task.data.is_refit or task.is_update,
        "query_rows": asdict(task.data.query_rows),
        "popular_by": _POPULAR_BY,
        "metrics": metrics,
        "targets": task.targets.record(),
    }
    return manifest | cast(VersionManifest, task.described())


def data_summary(data: Prepared) -> DataSummary:
    """Return what a model's manifest says of its data."""
    summary = {key: value for key, value in data.manifest.items() if key in DataSummary.__annotations__}
    return cast(DataSummary, summary)


def _write_shards(folder: Location, rank: int, blocks: Iterator[pa.Table]) -> list[Part]:
    parts: list[Part] = []
    while tables := list(islice(blocks, _GROUPS_IN_A_SHARD)):
        parts.append(
            write_part(folder, f"part-{rank:05d}-{len(parts):05d}.parquet", pa.concat_tables(tables))
        )
    return parts
