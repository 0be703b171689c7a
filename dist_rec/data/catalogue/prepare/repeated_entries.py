"""A catalogue that lists an id more than once. Choosing one of its entries could let it pass a filter."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.catalogue.categories import category_key
from dist_rec.data.catalogue.prepare.column_types import holds_prose, list_entries
from dist_rec.data.catalogue.table import plain_name
from dist_rec.data.read.cells import filled
from dist_rec.data.read.workspace import Workspace

# Such a column is shown, or tells when its row was written. No business rule depends on it.
_INCIDENTAL = re.compile(
    r"(product|item|display|short|long)(title|name|description)|.*url|image(src|position|alttext)|(image|thumbnail|product)?link"
    r"|(date|last)?(updated|modified|exported|scraped|synced)(at|on|date|time)?"
)


def one_for_each_id(work: Workspace, cells: pa.Table) -> tuple[pa.Table, dict[str, str]]:
    """Merge the rows of each id; return them, and a description of each column in which they disagree.

    The rows fill each other's blanks, and the longest title or description wins, so their order does not
    matter. The ids are the first column, and none is missing.
    """
    counts = cells[0].value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return cells, {}
    is_repeated = pc.is_in(cells[0], repeated)
    names = [f"c{place}" for place in range(cells.num_columns)]
    work.db.register("entries", cells.filter(is_repeated).rename_columns(names))
    fullest = [
        f"first({name} ORDER BY {filled(name)} DESC NULLS LAST, length({name}) DESC, {name})"
        for name in names[1:]
    ]
    merged = work.table(f"SELECT {', '.join(['c0', *fullest])} FROM entries GROUP BY c0 ORDER BY c0")
    merged = merged.rename_columns(cells.column_names).cast(cells.schema)
    disputes = {
        header: dispute
        for name, header in zip(names[1:], cells.column_names[1:], strict=True)
        if _must_agree(header) and (dispute := next(_disputes(work, name, header), None))
    }
    return pa.concat_tables([cells.filter(np.logical_not(is_repeated)), merged]), disputes


def _must_agree(header: str) -> bool:
    return not (holds_prose(header) or _INCIDENTAL.fullmatch(plain_name(header)))


def _meaning(cell: str) -> frozenset[str]:
    """Return what the spellings of a cell share. The order of a list's entries means nothing."""
    is_bracketed = cell.startswith("[") and cell.endswith("]")
    return frozenset(map(category_key, list_entries(cell) if is_bracketed else cell.split("|")))


def _disputes(work: Workspace, name: str, header: str) -> Iterator[str]:
    differing = work.table(
        f"""SELECT c0 AS id, list(DISTINCT {name} ORDER BY {name}) AS cells FROM entries WHERE {filled(name)}
        GROUP BY c0 HAVING len(cells) > 1 ORDER BY c0"""
    )
    for row in differing.to_pylist():
        one, *others = {_meaning(cell): cell for cell in row["cells"]}.values()
        if others:
            yield f"it lists {row['id'][:60]!r} with {header} {one[:60]!r} and with {others[0][:60]!r}"
