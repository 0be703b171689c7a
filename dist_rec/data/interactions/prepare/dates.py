"""The keys `valid_from` and `test_from`."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import pyarrow as pa

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.read.time_units import UNIX_1973


def split_moments(options: DataOptions, is_settled: bool = True) -> dict[str, float]:
    """Those of the two keys that are set, in that order, as seconds. A date without a zone is in UTC.

    They may be written as the log's times are. Until its format `is_settled`, such a date is left out.
    """
    moments = {}
    for key in "valid_from", "test_from":
        if (text := getattr(options, key)) is None:
            continue
        if options.split_by not in ("auto", "paper", "time"):
            raise DistRecError(f"{key}= splits by date, which contradicts split_by={options.split_by}")
        try:
            moment = datetime.fromisoformat(text)
            moments[key] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            if is_settled or not re.search(r"\d", text) or re.fullmatch(r"\d{4}-\d\d-\d\d", text):
                moments[key] = _as_in_the_log(key, text, options.date_format)
    if len(moments) == 2 and moments["valid_from"] >= moments["test_from"]:
        raise DistRecError(f"valid_from={options.valid_from} must be before test_from={options.test_from}")
    return moments


def _as_in_the_log(key: str, text: str, date_format: str | None) -> float:
    # Imported only now: finding data in the cache needs no DuckDB.
    from dist_rec.data.read.time_formats import column_seconds

    with suppress(DistRecError):
        seconds = column_seconds(pa.array([text]), date_format, key)[0]
        if seconds >= UNIX_1973:
            return float(seconds)
    raise DistRecError(f"{key}={text}: must be a date such as 2024-11-01 or 2024-11-01T12:00")
