"""SQL for the cells of users' tables: as text, as numbers, and what they may not be."""

from collections.abc import Iterator
from typing import NamedTuple

from dist_rec.config import ReadOptions
from dist_rec.data.read.columns import BLANKS
from dist_rec.data.read.scans import Scan
from dist_rec.data.read.workspace import literal

MOST_ID_CHARACTERS = 1000
MOST_TEXT_CHARACTERS = 500_000
LOG_NUMBERS = "rating", "weight", "quantity"
_NUMBERS = (*LOG_NUMBERS, "label", "rank", "score")
_BOOLEANS = {"1": ("true", "t", "yes", "y"), "0": ("false", "f", "no", "n")}
_THOUSANDS = r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*"  # or three decimals
# Separators of thousands that cannot be a decimal mark, each with the shape of the numbers that show it.
_PLAINLY_GROUPED = {
    ",": r"(,\d{3})+\.\d*|(,\d{3}){2,}",
    r"\.": r"(\.\d{3})+,\d*|(\.\d{3}){2,}",
    r"[\p{Zs}\x27\x{2019}]": r"([\p{Zs}\x27\x{2019}]\d{3})+([.,]\d*)?",
}
# A spreadsheet writes a number of 12 digits or more so. R's `1e+05` is exact.
_SHORTENED = r"^[1-9](?:[.,](\d+))?[eE]\+(1[1-9]|[2-9]\d)$"
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53, "JSON": 2**53}


class Check(NamedTuple):
    column: str
    condition: str  # SQL that holds for a bad cell
    problem: str
    only_warns: bool = False


def as_number(column: str) -> str:
    """SQL for a column as finite numbers, and null where it holds none."""
    cell = f'"{column}"'
    ungrouped = (
        rf"WHEN regexp_full_match({cell}, '\s*[-+]?[1-9]\d{{0,2}}({shape})\s*') "
        f"THEN regexp_replace({cell}, '{separator}', '', 'g')"
        for separator, shape in _PLAINLY_GROUPED.items()
    )
    grouped = f"CASE {' '.join(ungrouped)} END"
    numbers = (f"try_cast(replace({text}, ',', '.') AS DOUBLE)" for text in (cell, grouped))
    return f"[n FOR n IN [coalesce({', '.join(numbers)})] IF isfinite(n)][1]"


def filled(column: str) -> str:
    """SQL for whether a cell of a number or a time says anything."""
    return f"""lower(trim("{column}")) NOT IN ({", ".join(map(literal, BLANKS))})"""


def as_text(scan: Scan, place: int) -> str:
    """SQL for the cells at a place of the scan's source."""
    if _kind(scan, place) == "JSON":
        # Only strings are parsed, as a nested value takes much memory. Python writes a missing value as NaN.
        raw = f"c{place}::VARCHAR"
        return f"""(CASE WHEN prefix({raw}, '"') THEN c{place} ->> '$'
                         WHEN {raw} NOT IN ('NaN', 'null') THEN {raw} END)"""
    return f"c{place}::VARCHAR"


def cell(scan: Scan, column: str, place: int, options: ReadOptions) -> str:
    """SQL for a column as text, in the one spelling that every format shares."""
    text, kind = as_text(scan, place), _kind(scan, place)
    if column in (*_NUMBERS, "timestamp"):
        text = without_thousands(text, _is_text(scan, place), options)
        return boolean_as_digit(text) if column in _NUMBERS else text
    if not column.endswith("_id"):
        return text
    if not kind:
        return f"nullif(trim({text}), '')"  # in delimited text, spaces around a cell are layout
    whole = f"nullif(regexp_replace({text}, '\\.0+$', ''), 'nan')"  # as pandas saves integers with gaps
    return f"CASE WHEN NOT {_is_text(scan, place)} THEN {whole} WHEN trim({text}) <> '' THEN {text} END"


def boolean_as_digit(text: str) -> str:
    cases = (f"WHEN lower(trim({text})) IN {words} THEN '{digit}'" for digit, words in _BOOLEANS.items())
    return f"CASE {' '.join(cases)} ELSE {text} END"


def without_thousands(text: str, is_text: str, options: ReadOptions) -> str:
    """SQL that drops the separators of thousands, which only `decimal=` can tell from a decimal mark."""
    if not options.decimal:
        return text
    separator, mark = (",", ".") if options.decimal == "point" else (".", ",")
    grouped = rf"\s*[-+]?[1-9]\d{{0,2}}([{separator} ]\d{{3}})+([{mark}]\d*)?\s*"
    plain = f"regexp_replace({text}, '[{separator} ]', '', 'g')"
    return f"CASE WHEN {is_text} AND regexp_full_match({text}, '{grouped}') THEN {plain} ELSE {text} END"


def checks(scan: Scan, column: str, place: int, options: ReadOptions) -> Iterator[Check]:
    """What no cell of a column may be. The conditions see both the column and its source."""
    value, kind, is_id = f'"{column}"', _kind(scan, place), column.endswith("_id")
    if column == "references":  # a list of any length
        return
    if kind == "JSON" or (kind.endswith(("]", ")")) and not kind.startswith(("DECIMAL", "ENUM"))):
        nested = f"prefix(c{place}::VARCHAR, '{{') OR prefix(c{place}::VARCHAR, '[')"
        yield Check(column, nested, "holds many values; name one of its fields, as columns.NAME=HEADER.FIELD")
    most = MOST_ID_CHARACTERS if is_id else MOST_TEXT_CHARACTERS
    too_long = f"strlen({value}) > {most} AND length({value}) > {most}"
    yield Check(column, too_long, f"is longer than {most:,} characters")
    if is_id and kind in _EXACT_BELOW:
        rounded = f"abs(try_cast({value} AS DOUBLE)) >= {_EXACT_BELOW[kind]}"
        if kind == "JSON":  # its integers may have any length
            rounded += f" AND regexp_full_match(c{place}::VARCHAR, '-?\\d+[.eE].*')"
        problem = "was saved as a floating-point number, and has lost digits; save ids as text or integers"
        yield Check(column, rounded, problem)
    # A log's numbers settle their decimal mark together; see `decimal_marks`.
    is_unsettled = column in _NUMBERS and column not in LOG_NUMBERS and not options.decimal
    if is_unsettled and scan.delimiter == ";":  # as where commas are decimal
        ambiguous = f"regexp_full_match({value}, '\\s*[-+]?[1-9]\\d{{0,2}}\\.\\d{{3}}\\s*')"
        problem = (
            "is read with a decimal point; set decimal=comma if points separate thousands, else decimal=point"
        )
        yield Check(column, ambiguous, problem, only_warns=True)
    if column in ("user_id", "item_id", "basket_id") and scan.delimiter:
        problem = "has lost digits in a spreadsheet; export the ids again, from a column that holds text"
        decimals = f"length(regexp_extract({value}, '{_SHORTENED}', 1))"
        exponent = f"try_cast(regexp_extract({value}, '{_SHORTENED}', 2) AS INT)"
        yield Check(column, f"if(contains({value}, '+'), {decimals} < {exponent}, false)", problem)
    if is_id and scan.delimiter and not isinstance(options.columns.get(column), int):
        repeated = f"{value} = {literal(scan.headers[place].strip())}"
        yield Check(column, repeated, "repeats the header; remove that line")
    if scan.delimiter == "\t" and options.quotes is None:
        problem = (
            "seems to run over several rows; set quotes=false if the file does not quote, else quotes=true"
        )
        yield Check(column, f"contains({value}, chr(10)) AND contains({value}, chr(9))", problem)
    if is_unsettled:
        ambiguous = f"contains({value}, ',') AND regexp_full_match({value}, '{_THOUSANDS}')"
        problem = (
            "is read with a decimal comma; set decimal=point if commas separate thousands, else decimal=comma"
        )
        yield Check(column, ambiguous, problem, only_warns=True)


def _kind(scan: Scan, place: int) -> str:
    return scan.types[place] if scan.types else ""


def _is_text(scan: Scan, place: int) -> str:
    """SQL for whether a cell is anything but a number with a fraction, as its file declares it."""
    if (kind := _kind(scan, place)) == "JSON":
        return f"""prefix(c{place}::VARCHAR, '"')"""
    return "false" if kind.startswith(("FLOAT", "DOUBLE", "DECIMAL")) else "true"
