"""Settling the repeats of a user and item in the table `kept`."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dist_rec.data.interactions.events import actions_by_code
from dist_rec.data.interactions.repeats import RivalRows, settle_repeats
from dist_rec.data.interactions.row_columns import NO_EVENT
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.schemas import EventType

_BLOCK_ROWS = 2_000_000


def merge_repeats(
    rule: str, events: Sequence[EventType], purchases: bool, among: str, work: Workspace
) -> None:
    """Set `replaced`, `weight` and `precedence`.

    `events` are the types that the codes in `kept.event` stand for. With `purchases`, a row without one is a
    purchase. `among` is SQL for the users to settle; the others' rows are left as they are.
    """
    # Equal pairs have equal draws, so only the rows that share one are looked at.
    repeated = work.value(
        f"""CREATE TABLE repeated AS
        SELECT origin, user_hash, draw, split, verdict, liked, own_weight, own_time AS time, rating, event,
               quantity, tie, basket_key, session_key
        FROM kept WHERE draw IN (SELECT draw FROM kept WHERE {among} GROUP BY draw HAVING count(*) > 1)"""
    )
    blocks = math.ceil(repeated / _BLOCK_ROWS)
    for block in range(blocks):
        rows = work.table(
            f"""FROM repeated WHERE draw % {blocks} = {block}
            ORDER BY draw, user_hash, quantity, basket_key, session_key"""
        )
        changes = (np.diff(rows["draw"].to_numpy()) != 0) | (np.diff(rows["user_hash"].to_numpy()) != 0)
        codes = rows["event"].fill_null(NO_EVENT).to_numpy()
        rivals = RivalRows(
            pairs=np.append(0, changes.cumsum()),
            splits=rows["split"].to_numpy(),
            actions=actions_by_code(events, purchases)[codes],
            verdicts=rows["verdict"].to_numpy(),
            liked=rows["liked"].to_numpy(),
            weights=rows["own_weight"].to_numpy(),
            times=rows["time"].to_numpy(),
            ratings=rows["rating"].to_numpy(),
            events=codes,
            quantities=rows["quantity"].fill_null(1).to_numpy(),
            ties=rows["tie"].to_numpy(),
        )
        settled = settle_repeats(rivals, rule)
        work.append("settled", pa.table({"origin": rows["origin"], **settled._asdict()}))
    work.run("DROP TABLE repeated")
    if repeated:
        work.run(
            """UPDATE kept SET replaced = settled.replaced, weight = weights, precedence = settled.precedence
            FROM settled WHERE kept.origin = settled.origin"""
        )
        work.run("DROP TABLE settled")
