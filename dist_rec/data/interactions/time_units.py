"""The unit of a Unix time. Files, updates and the histories of requests all take it from here."""

from typing import Any

UNITS = 1.0, 1e3, 1e6  # ticks in a second. A number is in the first of these that it fits
FINEST_UNIT = 1e9  # that of a number which fits none
_LATEST = 1e11  # seconds, in the year 5138
_YEAR_9999 = 253_370_764_800, 253_402_387_200  # in seconds, to its end in any time zone


def is_in_unit(number: Any, unit: float) -> Any:
    """A number's size tells its unit. It is a NumPy array or a DuckDB expression.

    Databases write "never" as the year 9999, which is taken in any unit.
    """
    is_usual = (number > -_LATEST * unit) & (number < _LATEST * unit)
    return is_usual | ((number >= _YEAR_9999[0] * unit) & (number <= _YEAR_9999[1] * unit))
