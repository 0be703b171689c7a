"""What the cells of a timestamp column mean."""

from dist_rec.config import DataOptions
from dist_rec.data.read.cells import as_number
from dist_rec.data.read.workspace import literal
from dist_rec.errors import DistRecError

_YEAR_9999 = 253_370_764_800, 253_402_387_200  # in seconds, to its end in any time zone
_SPREADSHEET_1970 = 25_569  # spreadsheets count days from the end of 1899
# Dates that pass for seconds of 1970: their range, what they are, and the `date_format` that reads them.
_LOOKALIKES = [
    (_SPREADSHEET_1970, 60_000, "a spreadsheet's days", "spreadsheet"),
    (19_000_101, 21_001_231, "dates without hyphens", "%Y%m%d"),
]


def seconds(options: DataOptions) -> tuple[str, str]:
    """SQL for the time in seconds, and the complaint where that fails."""
    if options.date_format == "spreadsheet":
        return f"round(({as_number('timestamp')} - {_SPREADSHEET_1970}) * 86400)", "is not a number of days"
    if form := options.date_format:
        if "%" not in form:
            raise DistRecError(f"date_format={form}: write it with codes, such as %d/%m/%Y")
        return f"epoch(try_strptime(trim(timestamp), {literal(form)}))", f"does not fit date_format={form}"
    # A number's size tells its unit: 1e11 seconds is the year 5138. Databases write "never" as the year 9999.
    first, last = _YEAR_9999
    units = (
        f"WHEN abs(n) < 1e11 * {unit} OR n / {unit} BETWEEN {first} AND {last} THEN {unit}"
        for unit in ("1", "1e3", "1e6")
    )
    scaled = f"n / CASE {' '.join(units)} ELSE 1e9 END"
    if options.as_format_1:
        scaled = "n / CASE WHEN n < 1e11 THEN 1 WHEN n < 1e14 THEN 1e3 WHEN n < 1e17 THEN 1e6 ELSE 1e9 END"
    iso = r"CASE WHEN timestamp ~ '^\s*\d{4}\D.*' THEN epoch(try_cast(timestamp AS TIMESTAMPTZ)) END"
    problem = "is neither Unix time nor an ISO date; say what it is with date_format=, such as %d/%m/%Y"
    return f"coalesce([{scaled} FOR n IN [{as_number('timestamp')}]][1], {iso})", problem


def notes(earliest: float, latest: float, options: DataOptions) -> list[str]:
    """A warning if all the times may be dates that were read as seconds."""
    return [
        f"warning: the timestamps run from {earliest:.0f} to {latest:.0f}, and are read as seconds of 1970; "
        f"if they are {what}, set date_format={form}"
        for lowest, highest, what, form in _LOOKALIKES
        if lowest <= earliest and latest <= highest and not options.date_format
    ]
