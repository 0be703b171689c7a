"""The lists of the `users` table that say more of each row than its item, split and label."""

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import one_chunk

ROW_COLUMNS = ("times", "ratings", "weights", "events", "replaced")
NEVER = 3  # in `replaced`: later than every split
NO_EVENT = -1


def row_values(users: pa.Table, name: str) -> np.ndarray:
    """Return one of these lists, joined over the users. Null becomes NaN, or `NO_EVENT`."""
    values = one_chunk(users[name]).flatten()
    return (values.fill_null(NO_EVENT) if name == "events" else values).to_numpy(zero_copy_only=False)
