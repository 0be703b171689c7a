"""The times and weights of a history that a caller gives."""

import math
import warnings
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.interactions.events import MOST_WEIGHT, is_stray
from dist_rec.data.read.columns import BLANKS


def as_seconds(times: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Seconds since 1970. Values of another kind that have an order get their ranks."""
    if pa.types.is_timestamp(times.type) or pa.types.is_date(times.type):
        micro = times.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return pc.divide(micro.cast(pa.float64(), safe=False), 1e6)
    if isinstance(next(iter(times.drop_null().to_pylist()), None), str):
        times = pa.array([_moment(t) if t and t.strip() else None for t in times.to_pylist()], pa.float64())
    if pa.types.is_null(times.type) or pa.types.is_integer(times.type) or pa.types.is_floating(times.type):
        numbers = times.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        # The largest number's size tells the unit: 1e11 seconds is the year 5138.
        largest = np.abs(numbers[np.isfinite(numbers)]).max(initial=0)
        return pa.array(numbers / 1e3 ** np.searchsorted([1e11, 1e14, 1e17], largest), from_pandas=True)
    return pc.if_else(times.is_valid(), pc.rank(times, tiebreaker="dense").cast(pa.float64()), None)


def _moment(text: str) -> float:
    if text.replace(".", "").isdigit():
        return float(text)
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def as_weights(weights: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """As in a file, a column that mostly holds something else, such as `1.2 kg`, is not read."""
    if pa.types.is_primitive(weights.type):
        numbers = weights.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        numbers = np.array([_number(cell) for cell in weights.to_pylist()], float)
    unreadable = np.abs(numbers) >= MOST_WEIGHT
    if not unreadable.any():
        return pa.array(numbers, from_pandas=True)
    if is_stray(unreadable.sum(), (~np.isnan(numbers)).sum()):
        raise ValueError(f"the weight {str(weights[int(unreadable.argmax())])[:60]!r} is not a number")
    warnings.warn(
        "the history's weight column holds other things than numbers, so it is not read", stacklevel=2
    )
    return pa.nulls(len(weights), pa.float64())


def _number(cell: object) -> float:
    """A blank is NaN, and anything else that is no number is infinite."""
    if cell is None or str(cell).strip().lower() in BLANKS:
        return math.nan
    try:
        return float(str(cell))
    except ValueError:
        return math.inf
