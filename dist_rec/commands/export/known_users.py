"""Making the workspace's table `known(user, user_id)`. One who has only a profile has no number there."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.id_index import IdIndex
from dist_rec.data.known_ids import described

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader

_KNOWN = pa.schema({"user": pa.int32(), "user_id": pa.string()})
_BLOCK_USERS = 2**18


def list_all_users(reader: "Reader", ids: IdIndex, without_rows: IdIndex | None) -> None:
    for start in range(0, len(ids), _BLOCK_USERS):
        texts = ids.texts[start : start + _BLOCK_USERS]
        reader.work.append("known", pa.table([start + np.arange(len(texts)), texts], schema=_KNOWN))
    if without_rows:
        reader.work.append(
            "known", pa.table([pa.nulls(len(without_rows)), without_rows.texts], schema=_KNOWN)
        )
    reader.known["user_id"] = "SELECT user_id FROM known"


def find_named_users(reader: "Reader", ids: IdIndex, without_rows: IdIndex | None, source: str) -> None:
    """List only the users of the table `users_raw`, and spell its ids as the model does."""
    work = reader.work
    listed = ids.followed_by(without_rows) if without_rows else ids
    work.run(
        "CREATE TABLE named AS SELECT DISTINCT user_id FROM users_raw WHERE user_id NOT NULL ORDER BY ALL"
    )
    work.append("found", _KNOWN.empty_table().append_column("given", pa.array([], pa.string())))
    for block in work.blocks("named", _BLOCK_USERS):
        given = block["user_id"]
        names = pa.array(
            [listed.find(name, f"{source}: the user_id") for name in given.to_pylist()], pa.string()
        )
        numbers = listed.numbers(names)
        numbers = pc.if_else(pc.less(numbers, len(ids)), numbers, None)
        work.append(
            "found", pa.table({"user": numbers, "user_id": names, "given": given}).filter(names.is_valid())
        )
    work.run("CREATE TABLE known AS SELECT DISTINCT found.user, user_id FROM found")
    reader.known["user_id"] = "SELECT user_id FROM known"
    if twins := work.table("SELECT given, user_id FROM found WHERE given != user_id"):
        work.run("UPDATE users_raw SET user_id = found.user_id FROM found WHERE users_raw.user_id = given")
        note = described(dict(zip(*twins.to_pydict().values(), strict=True)), "user_id")
        reader.notes.append(f"{source}: {note}; they are read as the known ones")
