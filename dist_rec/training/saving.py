"""Writing a trained model. docs/formats.md describes its files."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, islice

import pyarrow as pa
import torch

from dist_rec.data.shards import ROW_GROUP, Part, write_part
from dist_rec.io.manifest import write_manifest
from dist_rec.io.storage import Location
from dist_rec.io.tensors import write_tensors
from dist_rec.training.task import Task

_GROUPS_IN_A_SHARD = 32
_DATA_KEYS = ("kind", "source", "fingerprint", "options", "headers", "positives", "supported", "catalogue")


@torch.no_grad()
def save_bundle(task: Task, folder: Location) -> None:
    """Every rank calls this and writes its share. An earlier model stays until this one is whole."""
    world, staged = task.world, folder.staging()
    if world.leads:
        staged.delete()
    world.barrier()
    shards = {
        name: list(chain.from_iterable(world.gather(_write_shards(staged / name, world.rank, blocks))))
        for name, blocks in task.saved_tables().items()
    }
    if world.leads:
        (staged / "items.parquet").write_table(task.saved_items(), ROW_GROUP)
        (staged / "vocabulary.parquet").write_table(task.data.table("vocabulary", ["word", "documents"]))
        if "catalogue" in task.data.manifest:
            (task.data.folder / "catalogue.parquet").copy_to(staged / "catalogue.parquet")
        body = {
            "weights": write_tensors(staged / "weights.safetensors", task.model.tensors()),
            "prepared": task.data.folder.uri,
            "name": task.config.name,
            "config": asdict(task.model.config),
            "sizes": asdict(task.model.sizes),
            "refitted": task.data.is_refit,
            "query_rows": asdict(task.data.query_rows),
            "data": {key: value for key, value in task.data.manifest.items() if key in _DATA_KEYS},
            "shards": shards,
        }
        write_manifest(staged, "model", body)
        folder.replace_with(staged)
    world.barrier()


def _write_shards(folder: Location, rank: int, blocks: Iterator[pa.Table]) -> list[Part]:
    parts: list[Part] = []
    while tables := list(islice(blocks, _GROUPS_IN_A_SHARD)):
        parts.append(
            write_part(folder, f"part-{rank:05d}-{len(parts):05d}.parquet", pa.concat_tables(tables))
        )
    return parts
