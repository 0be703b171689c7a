"""What the cells of a timestamp column mean."""

import re

from duckdb import SQLExpression

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.time_units import FINEST_UNIT, UNITS, is_in_unit
from dist_rec.data.read.cells import as_number
from dist_rec.data.read.workspace import literal

_UNIX_1973 = 100_000_000
_SPREADSHEET_1970 = 25_569  # spreadsheets count days from the end of 1899
# Dates that pass for seconds of 1970: their range, what they are, and the `date_format` that reads them.
LOOKALIKES = [
    (_SPREADSHEET_1970, 60_000, "a spreadsheet's days", "spreadsheet"),
    (19_000_101, 21_001_231, "dates without hyphens", "%Y%m%d"),
]


def seconds(options: DataOptions) -> tuple[str, str]:
    """SQL for the time in seconds, and the complaint where that fails.

    `date_format` may be meant for the catalogue, so times that cannot be in it are read as usual.
    """
    unix = _unix_seconds()
    form = options.date_format
    iso = r"CASE WHEN timestamp ~ '^\s*\d{4}\D.*' THEN epoch(try_cast(timestamp AS TIMESTAMPTZ)) END"
    if not form:
        problem = "is neither Unix time nor an ISO date; say what it is with date_format=, such as %d/%m/%Y"
        return f"coalesce({unix}, {iso})", problem
    number = as_number("timestamp")
    large = f"CASE WHEN {number} >= {_UNIX_1973} THEN {unix} END"
    if form == "spreadsheet":
        return f"coalesce({large}, {days_as_seconds(number)}, {iso})", "is not a number of days"
    if "%" not in form:
        raise DistRecError(f"date_format={form}: write it with codes, such as %d/%m/%Y")
    readings = [f"epoch(try_strptime(trim(timestamp), {literal(form)}))"]
    if not form.startswith("%Y"):  # under %Y-%d-%m, a time that is ISO is a fault
        readings.append(iso)
    if re.sub("%.", "", form):  # likewise a number, under a format without separators
        readings.append(large)
    return f"coalesce({', '.join(readings)})", f"does not fit date_format={form}"


def days_as_seconds(days: str) -> str:
    """SQL that reads a spreadsheet's count of days."""
    return f"round(({days} - {_SPREADSHEET_1970}) * 86400)"


def _unix_seconds() -> str:
    units = (f"WHEN {is_in_unit(SQLExpression('n'), unit)} THEN {unit}" for unit in UNITS)
    scaled = f"n / CASE {' '.join(units)} ELSE {FINEST_UNIT} END"
    return f"[{scaled} FOR n IN [{as_number('timestamp')}]][1]"


def notes(earliest: float, latest: float, options: DataOptions) -> list[str]:
    """A warning if all the times may be dates that were read as seconds."""
    return [
        f"warning: the timestamps run from {earliest:.0f} to {latest:.0f}, and are read as seconds of 1970; "
        f"if they are {what}, set date_format={form}"
        for lowest, highest, what, form in LOOKALIKES
        if lowest <= earliest and latest <= highest and not options.date_format
    ]
