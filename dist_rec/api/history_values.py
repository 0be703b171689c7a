"""The times and weights of a history that a caller gives."""

import warnings
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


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
    """As in a file, a column that is not all numbers is something else, such as `1.2 kg`, and is not read."""
    try:
        numbers = weights.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not (np.abs(numbers) >= 1e30).any():
            return pa.array(numbers, from_pandas=True)
    except pa.ArrowException:
        pass
    warnings.warn("the history's weight column is not all numbers, so it is not read", stacklevel=2)
    return pa.nulls(len(weights), pa.float64())
