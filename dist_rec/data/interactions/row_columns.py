"""The lists of the `users` table that say more of each row than its item, split and label.

To add one, name it here, and select it in `keep_rows`. One that models read is also a field of `Histories`.
"""

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import one_chunk

# Each list that models read and save, with its name in the tables of rows that `prepare` works on.
ROW_COLUMNS = {
    "times": "time",
    "ratings": "rating",
    "weights": "weight",
    "events": "event",
    "replaced": "replaced",
    "own_weights": "own_weight",
    "baskets": "basket",
    "sessions": "session",
    "quantities": "quantity",
}
# Only prepared data has these, so that an update can tell which basket or row it meets again.
UPDATE_COLUMNS = {"basket_keys": "basket_key", "session_keys": "session_key", "own_times": "own_time"}
NEVER = 3  # in `replaced`: later than every split
NO_EVENT = -1
_MISSING = {"events": NO_EVENT, "quantities": 1}


def row_values(users: pa.Table, name: str) -> np.ndarray:
    """Return one of these lists, joined over the users. Null becomes NaN, `NO_EVENT`, or a quantity of 1."""
    values = one_chunk(users[name]).flatten()
    return (values.fill_null(_MISSING[name]) if name in _MISSING else values).to_numpy(zero_copy_only=False)
