"""One category that was typed in several ways, which `where` and `max_per` must not take for several."""

import re
from collections import defaultdict
from itertools import zip_longest
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.known_ids import spelling_key

_CODE_HEADER = re.compile(r"(?i:(^|[\W_])(id|code|zip|postcode|sku|isbn|ean|upc))$|[a-z]I[dD]$")
_LEAST_LETTERS = 3  # in a shorter value, such as a unit, the case may be the meaning
_LEAST_SLIP_LETTERS = 4
_WORD = re.compile(r"(?:[^\W_]|[+#])+")  # `A+` is not `A`, nor `C#` `C`
_CLOTHES_SIZE = re.compile(r"x+[sl]")
_ENDINGS = {("", "es"), ("", "ed"), ("", "ic"), ("y", "ies")}


def holds_codes(header: str) -> bool:
    return bool(_CODE_HEADER.search(header))


def spelling_may_count(header: str, text: str) -> bool:
    """Whether two spellings of this value stay apart in the catalogue, as `mW` and `MW` must."""
    return holds_codes(header) or sum(map(str.isalpha, text)) < _LEAST_LETTERS


def category_key(text: str) -> str:
    """Return what all the spellings of a value share. A code may be respelled as an id is."""
    return spelling_key(_plain(text))


def is_slip(one: str, other: str) -> bool:
    """Whether two keys differ only in punctuation, or in one word's ending or a slip of the fingers."""
    words = [_WORD.findall(text) for text in (one, other)]
    if "".join(words[0]) == "".join(words[1]):
        return True
    differing = [pair for pair in zip_longest(*words, fillvalue="") if pair[0] != pair[1]]
    short, long = sorted(differing[0], key=len)
    if len(differing) > 1 or len(long) < _LEAST_SLIP_LETTERS or not (short.isalpha() and long.isalpha()):
        return False
    if _CLOTHES_SIZE.fullmatch(long):
        return False
    same = next((place for place, letter in enumerate(short) if letter != long[place]), len(short))
    short = short[same:]
    long = long[same:]
    is_ending = same >= _LEAST_LETTERS and (short, long) in _ENDINGS
    is_swap = len(short) > 1 and short == long[1] + long[0] + long[2:]
    is_mistyped = same + len(long) > _LEAST_SLIP_LETTERS and short[1:] == long[1:]  # `beef` is not `beer`
    return is_ending or is_swap or is_mistyped or short == long[1:]


def by_category_key(values: pa.Array) -> dict[str, list[int]]:
    """Return the places of the values that have each key."""
    places = defaultdict(list)
    for place, text in enumerate(values.cast(pa.large_string()).to_pylist()):
        places[category_key(text)].append(place)
    return dict(places)


def merge_spellings(
    header: str, values: pa.Array, table: str, settled: pa.Array | None = None
) -> tuple[pa.Array, str | None]:
    """Give each category of a column one spelling, and return a warning of that too.

    It is the spelling that the `settled` values have, if they have one, and otherwise the commonest.
    """
    if pa.types.is_boolean(values.type) or not (merged := _usual_spellings(header, values, settled)):
        return values, None
    if pa.types.is_list(values.type):
        lists = [row and list(dict.fromkeys(merged.get(e, e) for e in row)) for row in values.to_pylist()]
        values = pa.array(lists, values.type)
    else:
        places = pc.index_in(values, pa.array(list(merged), values.type))
        values = pc.coalesce(pa.array(list(merged.values()), values.type).take(places), values)
    rare, usual = min(merged.items())
    others = f", and likewise {len(merged) - 1:,} more" if len(merged) > 1 else ""
    return values, f"in the {table}'s column {header}, {rare[:60]!r} is read as {usual[:60]!r}{others}"


def _usual_spellings(header: str, values: pa.Array, settled: pa.Array | None) -> dict[str, str]:
    """Map each spelling that is to be replaced to the usual one."""
    texts = _commonest_first(header, values)
    usual: dict[str, str] = {}
    for text in ([] if settled is None else _commonest_first(header, settled)) + texts:
        usual.setdefault(_plain(text), text)
    return {text: usual[_plain(text)] for text in texts if usual[_plain(text)] != text}


def _commonest_first(header: str, values: pa.Array) -> list[str]:
    """Ties go by the text, so the order of the rows does not matter."""
    entries = values.flatten() if pa.types.is_list(values.type) else values
    texts, counts = (column.to_pylist() for column in entries.drop_null().value_counts().flatten())
    ranked = sorted((-count, text) for text, count in zip(texts, counts, strict=True))
    return [text for _, text in ranked if not spelling_may_count(header, text)]


def _plain(text: str) -> str:
    return " ".join(normalize("NFKC", text).casefold().split()).removesuffix(".")
