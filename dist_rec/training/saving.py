"""Writing a trained model. docs/formats.md describes its files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import chain, islice
from typing import Any, cast

import pyarrow as pa
import torch

from dist_rec.data.prepared import Prepared
from dist_rec.models.stored_items import item_arrays
from dist_rec.parallel.array_writing import Computed, write_arrays
from dist_rec.parallel.background import in_background
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import INDEX, StoredArrays
from dist_rec.storage.schemas import DataSummary, ShardFiles, VersionManifest
from dist_rec.storage.shards import Part, write_part
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import KEPT_VERSIONS, Base, Version, publish
from dist_rec.training.basket_fit import save_baskets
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
        if world.leads:
            _write_unsharded(task, draft)
        with ExitStack() as writing:
            for write in partial(_write_items, task, task.saved_vectors()), partial(_write_weights, task):
                # The card encodes the users meanwhile. An update's index reads the items that it has written.
                if world.device.type == "cuda" and task.increment is None:
                    writing.enter_context(in_background(world, partial(write, draft)))
                else:
                    write(draft, world)
            task.save_arrays(draft)
        manifest = _manifest(task, draft.name, shards, metrics or {})
        if task.lifts is not None:
            write_profiles(task.data, task.increment, task.lifts, world, draft)
        if unit := save_baskets(task, draft / "baskets"):
            manifest["baskets"] = unit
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


def _write_items(task: Task, vectors: Computed | None, draft: Location, world: World) -> None:
    data = task.data
    earlier = task.increment.earlier if task.increment else None
    arrays = {}
    if world.leads:
        catalogue = data.table("catalogue") if "catalogue" in data.manifest else None
        arrays = item_arrays(data.table("items"), catalogue, earlier.items if earlier else None)
    write_arrays(
        draft / "items",
        world,
        arrays,
        {} if vectors is None else {"vectors": vectors},
        earlier=earlier.stored("items") if earlier else None,
        tolerances=task.saved_tolerances(),
    )


def _write_weights(task: Task, draft: Location, world: World) -> None:
    tensors = task.model.tensors()
    sharded = {name: tensors.pop(name) for name in sorted(task.sharding.names)}
    earlier = task.increment.earlier.stored("weights") if task.increment else None
    tolerances = task.saved_tolerances()
    write_arrays(draft / "weights", world, tensors, sharded, earlier=earlier, tolerances=tolerances)


def _write_unsharded(task: Task, draft: Location) -> None:
    (draft / "vocabulary.parquet").write_table(task.data.table("vocabulary", ["word", "documents"]))


def _stored_folders(draft: Location) -> dict[str, str]:
    names = [path.removesuffix(f"/{INDEX}") for path in draft.listing() if path.endswith(f"/{INDEX}")]
    return {name: StoredArrays.open(draft / name).checksum for name in names}


def _manifest(task: Task, version: str, shards: ShardFiles, metrics: dict[str, Any]) -> VersionManifest:
    manifest: VersionManifest = {
        "model_version": version,
        "name": task.config.name,
        "config": asdict(task.model.config),
        "sizes": asdict(task.model.sizes),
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
