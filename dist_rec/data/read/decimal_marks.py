"""Whether `1,200` is a thousand and two hundred. The other numbers of the same files settle it."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError
from dist_rec.data.read.tables import Loaded

_EITHER_WAY = r"^\s*[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}\s*$"
_SHOWN = r"^[^{mark}]*[{mark}]\d+\s*$|[{other}].*[{other}]"
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # each with its separator of thousands


def marks_in(block: Loaded, cells: pa.ChunkedArray, column: str, first_row: int) -> dict[str, str]:
    """Return the marks that some cells show, and after `open ` those that may also separate thousands.

    Each comes with the words that point to such a cell.
    """
    found = {}
    distinct = cells.unique()
    distinct = distinct.filter(pc.or_(pc.match_substring(distinct, "."), pc.match_substring(distinct, ",")))
    for name, (mark, other) in _MARKS.items():
        is_open = pc.match_substring_regex(distinct, _EITHER_WAY.format(mark=mark))
        has_mark = pc.match_substring_regex(distinct, _SHOWN.format(mark=mark, other=other))
        if pc.any(pc.and_not(has_mark, is_open)).as_py():
            found[name] = ""
        if len(open_cells := distinct.filter(is_open)):
            row = first_row + pc.index(cells, open_cells[0]).as_py()
            found[f"open {name}"] = block.describe(column, row)[1]
    return found


def settled_mark(evidence: Iterable[dict[str, str]], has_semicolons: bool) -> str | None:
    """Return the decimal mark, if some cells have a separator of thousands that passes for one.

    Cells are separated by semicolons where commas are decimal, so a point is in doubt there.
    """
    found: dict[str, str] = {}
    for own in evidence:
        found = own | found
    shown = [name for name in _MARKS if name in found]
    if len(shown) == 1:
        other = "comma" if shown == ["point"] else "point"
        return shown[0] if f"open {other}" in found else None
    if cell := found.get("open comma") or (has_semicolons and found.get("open point")):
        raise DistRecError(
            f"{cell} may have a decimal mark or a separator of thousands; "
            "set decimal=point if commas separate thousands, or decimal=comma if points do"
        )
    return None
