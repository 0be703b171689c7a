"""The index in which an update of large data looks up its users' ids, and those that look like them."""

from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.segments import open_users
from dist_rec.data.known_ids import outline
from dist_rec.data.prepare.partitions import hash_range
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.blocks import look_up, write_blocks
from dist_rec.storage.schemas import PreparedManifest
from dist_rec.storage.scratch import read_between, write_sorted
from dist_rec.storage.shards import read_pieces
from dist_rec.storage.steps import Resources, Steps, read_each
from dist_rec.storage.storage import Location

_LARGE_ROWS = 400_000  # fewer are read as quickly as they are looked up
_FILE_USERS = 200_000
_BLOCK_ENTRIES = 256
_LEADING_NAME = r"^(.*[^\pL\pN]|\pL+)"  # `gid://shop/Product/` or `item`


def is_large(body: dict[str, Any]) -> bool:
    return body["report"]["rows kept"] >= _LARGE_ROWS


def unnamed(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, _LEADING_NAME, "", max_replacements=1)


def _index_name(number: int) -> str:
    return f"lookup/ids-{number:05d}.blocks"


def _keys(work: Workspace, ids: pa.Array) -> np.ndarray:
    with work.seeing({"outlines": pa.table({"outline": outline(ids)})}):
        return work.table("SELECT md5_number_lower(outline) >> 32 << 32 FROM outlines")[0].to_numpy()


def with_user_index(steps: Steps, staging: Staging, body: dict[str, Any]) -> dict[str, Any]:
    """Add it to a staged folder that is large, and to the `body` of its manifest."""
    if not is_large(body):
        return body
    users = body["sizes"]["all_users"]
    files = -(-users // _FILE_USERS)
    steps.each("listing users", partial(_list_users, staging, body), range(files))
    steps.each("indexing users", partial(_write_index, staging, files), range(files))
    return body | {"user_index": {"files": files, "users": users}}


def _list_users(staging: Staging, body: dict[str, Any], number: int, resources: Resources) -> None:
    """An id has an entry as it is, and one without its leading name."""
    table = open_users(staging.result, cast(PreparedManifest, body))
    pieces = table.pieces(number * _FILE_USERS, (number + 1) * _FILE_USERS)
    users = pa.concat_tables(read_pieces(pieces, ["user_id", "user"])).combine_chunks()
    ids = one_chunk(users["user_id"])
    rests = unnamed(ids)
    has_name = pc.and_(pc.not_equal(rests, ids), pc.not_equal(rests, ""))
    with workspace() as work:
        keys = np.concatenate([_keys(work, ids), _keys(work, rests.filter(has_name))])
    entries = pa.concat_tables([users, users.filter(has_name)]).append_column("place", [keys])
    write_sorted(staging.file("ids", number), entries.take(np.argsort(keys, kind="stable")), "place")


def _write_index(staging: Staging, files: int, number: int, resources: Resources) -> None:
    first, last = hash_range(number, files)
    lists = [staging.file("ids", other) for other in range(files)]
    entries = pa.concat_tables(read_each(partial(read_between, by="place", first=first, last=last), lists))
    entries = entries.sort_by("place")
    keys = entries["place"].to_numpy()
    blocks = np.searchsorted(keys, keys) // _BLOCK_ENTRIES
    write_blocks(staging.result / _index_name(number), entries.drop_columns("place"), keys, blocks)


def share_user_index(earlier: Prepared, folder: Location) -> dict[str, Any]:
    """Return the keys of the manifest that say so. Users who are numbered after it are few."""
    if "user_index" not in earlier.manifest:
        return {}
    for name in map(_index_name, range(earlier.manifest["user_index"]["files"])):
        (earlier.folder / name).share_to(folder / name)
    return {"user_index": earlier.manifest["user_index"]}


def indexed_lookalikes(work: Workspace, data: Prepared, names: pa.Array) -> pa.Table:
    """Return the `user_id` and `user` of all who have the `outline` of a name, with or without their own."""
    keys = np.unique(_keys(work, names))
    files = data.manifest["user_index"]["files"]
    firsts = np.array([hash_range(number, files)[0] for number in range(1, files)], np.uint64)
    wanted = {
        data.folder / _index_name(number): own
        for number, own in enumerate(np.split(keys, np.searchsorted(keys, firsts)))
        if len(own) or not number
    }
    return pa.concat_tables(
        read_each(lambda file: look_up(file, wanted[file], ["user_id", "user"]), list(wanted))
    )
