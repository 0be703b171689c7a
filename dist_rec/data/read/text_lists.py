"""Lists that are written in one cell of text, as `[3, 1, 4]` or `N3 N1 N4`."""

import re
from collections.abc import Sequence

from dist_rec.data.read.workspace import literal

SEPARATORS = {"comma": ",", "semicolon": ";", "bar": "|", "space": " "}
_FEWEST_CELLS = 5
_BRACKETS = "[]", "{}", "()"  # of Python and JSON, of sets and PostgreSQL, and of tuples
_IN_BRACKETS = r"(?s)\s*[\[{(].*[\]})]\s*"
_BETWEEN_QUOTES = r"'\s+'"
# A list of lists or of records, a dictionary, or an array whose middle NumPy left out.
_NOT_PLAIN = r"""^\s*.\s*[\[{(]|^\s*\{\s*("[^"]*"|'[^']*'|\d+)\s*:|\s\.\.\.[\s,]"""


def are_bracketed(cells: Sequence[str]) -> bool:
    """Whether all the cells are lists in brackets. A GUID is in braces too, but has no comma."""
    ends = {cell[0] + cell[-1] for cell in cells}
    return ends == {"[]"} or (bool(ends) and ends <= set(_BRACKETS) and any("," in cell for cell in cells))


def entries(text: str, separator: str) -> str:
    """SQL for the entries of a cell as JSON. Without a separator, they are in brackets."""
    if separator:
        parts = f"string_split({text}, {literal(separator)})"
        return f"to_json([trim(part) FOR part IN {parts} IF trim(part) <> ''])"
    inner = f"trim(trim({text})[2:-2], ', ')"
    # NumPy writes no commas.
    with_commas = rf"""if(regexp_full_match({inner}, '[\d.\s]+'), regexp_replace({inner}, '\s+', ',', 'g'),
        regexp_replace({inner}, {literal(_BETWEEN_QUOTES)}, {literal("','")}, 'g'))"""
    parsed = f"to_json(try_cast('[' || {with_commas} || ']' AS VARCHAR[]))"
    problem = f"error('the cell ' || left({text}, 60) || ' is not a whole list of plain values')"
    return f"""CASE WHEN NOT regexp_full_match({text}, {literal(_IN_BRACKETS)}) THEN to_json({text})
        WHEN regexp_matches({text}, {literal(_NOT_PLAIN)}) THEN {problem}
        WHEN {text} NOT NULL THEN coalesce({parsed}, {problem}) END"""


def split(cell: str, separator: str) -> list[str]:
    return [entry.strip() for entry in cell.split(separator) if entry.strip()]


def likely_separator(cells: Sequence[str]) -> str | None:
    """Return the name of a separator if the cells look like lists of ids, and not like names or compound ids.

    The parts of `Shirt, red` or `12|345` keep their places, while an entry of a list may stand anywhere.
    """
    distinct = set(cells)
    for name, separator in SEPARATORS.items():
        lists = [split(cell, separator) for cell in distinct]
        several = [own for own in lists if len(own) > 1]
        if len(several) < max(_FEWEST_CELLS, len(lists) / 5):
            continue
        first = {own[0] for own in several}
        later = {entry for own in several for entry in own[1:]}
        if separator == " " and not all(re.search(r"\d", entry) for entry in first | later):
            continue
        lengths = set(map(len, lists))
        is_compound = lengths == {2} or (len(lengths) == 1 and len(distinct) < len(cells) / 2)
        if not is_compound and len(first & later) >= len(first) / 5:
            return name
    return None


def go_with(cells: Sequence[str], ids: Sequence[str], separator: str, column: str) -> bool:
    """Whether a column has an entry for each of a row's ids. A date and its time of day are not two times."""
    lists = [split(cell, separator) for cell in cells]
    counts = [len(split(cell, separator)) for cell in ids]
    if column == "timestamp" and not all(re.search(r"\d{4}", entry) for own in lists for entry in own):
        return False
    if column.endswith("_id") or column == "text":
        return False
    fitting = sum(len(own) == count for own, count in zip(lists, counts, strict=True) if count > 1)
    return 2 * fitting > sum(count > 1 for count in counts)
