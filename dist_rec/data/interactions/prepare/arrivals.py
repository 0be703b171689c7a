"""What becomes of the new rows in an update's table `kept`: their splits, their numbers and their files."""

import numpy as np
import pyarrow as pa

from dist_rec.data.interactions.histories import TRAIN, VALID
from dist_rec.data.interactions.prepare.earlier_rows import Earlier
from dist_rec.data.interactions.prepare.reading import EARLIER_CHUNKS
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Sizes
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.scratch import write_sorted

IS_NEW = f"origin < {EARLIER_CHUNKS << 32}"  # SQL
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 20, 1000  # users


def hold_out_new_rows(work: Workspace, sizes: Sizes) -> None:
    """Those of a tenth of the earlier users who like something, or of all users if they are anonymous.

    Unless repeats are listed, the repeats of a user and item stay. So does a basket of which any row stays.
    """
    is_askable = IS_NEW
    if not sizes.lists_repeats:
        is_askable += " AND draw NOT IN (SELECT draw FROM kept GROUP BY draw HAVING count(*) > 1)"
    known = "" if sizes.anonymous else "SEMI JOIN numbered_users USING (user_id)"
    work.run(
        f"""CREATE TABLE askable AS
        SELECT origin, user_id, liked, draw FROM kept {known}
        ANTI JOIN (SELECT user_hash, basket_key FROM kept WHERE basket_key NOT NULL AND NOT ({is_askable}))
            USING (user_hash, basket_key)
        WHERE {is_askable}"""
    )
    count = min(_MOST_HELD_OUT, work.value("SELECT count(DISTINCT user_id) FROM askable WHERE liked") // 10)
    if count >= _FEWEST_HELD_OUT:
        chosen = "SELECT user_id FROM askable WHERE liked GROUP BY user_id ORDER BY bit_xor(DISTINCT draw)"
        rows = f"SELECT origin FROM askable WHERE user_id IN ({chosen} LIMIT {count})"
        work.run(f"UPDATE kept SET split = {VALID} WHERE origin IN ({rows})")


def number_new_ids(work: Workspace, known: Earlier) -> pa.Array:
    """Number the unknown users and items, and return the ids that join the table of items.

    Items that only the catalogue lists are numbered after the others. They join them as far as the last
    number that is needed, and a new item's comes after them all.
    """
    sizes = known.data.sizes
    work.run(
        f"""INSERT INTO numbered_users
        SELECT user_id, {sizes.all_users - 1} + row_number() OVER (ORDER BY is_held_out, user_hash, user_id)
        FROM (SELECT user_id, user_hash, min(split) > {TRAIN} AS is_held_out
              FROM kept ANTI JOIN numbered_users USING (user_id) GROUP BY ALL)"""
    )
    unknown = known.strangers("item", f"SELECT item_id FROM kept WHERE {IS_NEW}").sort()
    numbers = len(known.item_ids) + np.arange(len(unknown), dtype=np.int32)
    work.append("numbered_items", pa.table({"item_id": unknown, "number": numbers}))
    last = work.value("SELECT coalesce(max(number), 0) FROM numbered_items SEMI JOIN kept USING (item_id)")
    return pa.concat_arrays([known.item_ids[sizes.items : max(sizes.items, last + 1)], unknown])


def write_differences(work: Workspace, staging: Staging) -> pa.Table:
    """Write the rows that have arrived and those that are dropped. Return each changed `user`'s `rows`."""
    arrived = work.table(
        f"""SELECT kept.*, numbered_users.number AS user, numbered_items.number AS item
        FROM kept JOIN numbered_users USING (user_id) JOIN numbered_items USING (item_id)
        WHERE {IS_NEW} ORDER BY user"""
    )
    dropped = work.table("SELECT user, position FROM loaded ANTI JOIN kept USING (origin) ORDER BY user")
    write_sorted(staging.file("arrived", 0), arrived, "user")
    write_sorted(staging.file("dropped", 0), dropped, "user")
    with work.seeing({"changed": pa.concat_tables([arrived.select(["user"]), dropped.select(["user"])])}):
        return work.table(
            """SELECT number AS user, count(*) AS rows FROM kept JOIN numbered_users USING (user_id)
            WHERE number IN (FROM changed) GROUP BY number"""
        )
