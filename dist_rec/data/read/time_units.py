"""When a time is plainly Unix or ISO, and its unit. Files, updates and requests all take it from here."""

import re
from typing import Any

UNITS = 1.0, 1e3, 1e6  # ticks in a second. A number is in the first of these that it fits
FINEST_UNIT = 1e9  # that of a number which fits none
UNIX_1973 = 100_000_000  # smaller numbers only order rows, or are dates in another form
_LATEST = 1e11  # seconds, in the year 5138
_YEAR_9999 = 253_370_764_800, 253_402_387_200  # in seconds, to its end in any time zone
_SURE = 2.2e8, 1.99e9  # from 1977 to 2033. As Unix times, 202403010804 and 2024030108 fall outside


def is_in_unit(number: Any, unit: float) -> Any:
    """A number's size tells its unit. It is a NumPy array or a DuckDB expression.

    Databases write "never" as the year 9999, which is taken in any unit.
    """
    is_usual = (number > -_LATEST * unit) & (number < _LATEST * unit)
    return is_usual | ((number >= _YEAR_9999[0] * unit) & (number <= _YEAR_9999[1] * unit))


def is_surely_unix(seconds: Any) -> Any:
    """Whether a number that gave these seconds can be nothing but a Unix time."""
    return (seconds >= _SURE[0]) & (seconds < _SURE[1])


def is_all_digits(date_format: str | None) -> bool:
    """Whether a format has no separators and is not the usual one, so that a number must fit it."""
    return date_format != "%Y%m%d" and bool(re.fullmatch("(%.)+", date_format or ""))


def contradicts_iso(date_format: str | None) -> bool:
    return bool(re.match("%Y.*%d.*%m", date_format or ""))
