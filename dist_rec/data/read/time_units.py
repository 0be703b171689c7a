"""When a time is plainly Unix or ISO, and its unit. Files, updates and requests all take it from here."""

import re

import numpy as np

UNIX_1973 = 100_000_000  # smaller numbers only order rows, or are dates in another form
LEAST_COMPACT_DATE = 19_000_101
_UNITS = 1.0, 1e3, 1e6  # ticks in a second. A number is in the first of these that it fits
_FINEST_UNIT = 1e9  # that of a number which fits none
_LATEST = 1e11  # seconds, in the year 5138
_YEAR_9999 = 253_370_764_800, 253_402_387_200  # in seconds, to its end in any time zone
_SURE = 2.2e8, 1.99e9  # from 1977 to 2033. As Unix times, 202403010804 and 2024030108 fall outside


def unix_seconds(numbers: np.ndarray) -> np.ndarray:
    """A number's size tells its unit. The year 9999, which databases write for "never", is taken in any."""
    sizes = np.abs(numbers)
    if not np.count_nonzero(sizes >= _LATEST):
        return numbers / _UNITS[0]
    if sizes.min() >= _YEAR_9999[1] + 1 and sizes.max() < _LATEST * _UNITS[1]:  # as JavaScript's are
        return numbers / _UNITS[1]
    fits = [
        (sizes < _LATEST * unit) | ((numbers >= _YEAR_9999[0] * unit) & (numbers <= _YEAR_9999[1] * unit))
        for unit in _UNITS
    ]
    return numbers / np.select(fits, _UNITS, _FINEST_UNIT)


def is_surely_unix(seconds: np.ndarray) -> np.ndarray:
    """Whether a number that gave these seconds can be nothing but a Unix time."""
    return (seconds >= _SURE[0]) & (seconds < _SURE[1])


def is_all_digits(date_format: str | None) -> bool:
    """Whether a format has no separators and is not the usual one, so that a number must fit it."""
    return date_format != "%Y%m%d" and bool(re.fullmatch("(%.)+", date_format or ""))


def contradicts_iso(date_format: str | None) -> bool:
    return bool(re.match("%Y.*%d.*%m", date_format or ""))
