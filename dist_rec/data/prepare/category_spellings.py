"""One category that was typed in several ways, which `where` and `max_per` would take for several."""

from collections import defaultdict
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc

_LEAST_LETTERS = 3  # in a shorter value, such as a unit, the case may be the meaning


def merge_spellings(header: str, values: pa.Array) -> tuple[pa.Array, str | None]:
    """A column of categories or lists with each value in its commonest spelling, and a warning of that."""
    is_list = pa.types.is_list(values.type)
    entries = values.flatten() if is_list else values
    if pa.types.is_boolean(entries.type) or not (merged := _commonest_spellings(entries)):
        return values, None
    if is_list:
        lists = [row and list(dict.fromkeys(merged.get(e, e) for e in row)) for row in values.to_pylist()]
        values = pa.array(lists, values.type)
    else:
        places = pc.index_in(values, pa.array(list(merged), values.type))
        values = pc.coalesce(pa.array(list(merged.values()), values.type).take(places), values)
    rare, usual = min(merged.items())
    others = f", and likewise {len(merged) - 1:,} more" if len(merged) > 1 else ""
    return values, f"in the catalogue's column {header}, {rare[:60]!r} is read as {usual[:60]!r}{others}"


def _commonest_spellings(entries: pa.Array) -> dict[str, str]:
    """For each spelling that is to be replaced. Ties go by the text, so the rows' order does not matter."""
    counts, spellings = entries.drop_null().value_counts(), defaultdict(list)
    for text, count in zip(*(column.to_pylist() for column in counts.flatten()), strict=True):
        if sum(map(str.isalpha, text)) >= _LEAST_LETTERS:
            plain = " ".join(normalize("NFKC", text).casefold().split()).removesuffix(".")
            spellings[plain].append((-count, text))
    ranked = (sorted(found) for found in spellings.values() if len(found) > 1)
    return {text: usual for (_, usual), *others in ranked for _, text in others}
