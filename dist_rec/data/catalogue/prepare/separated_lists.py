"""Lists in one cell, such as `Action|Comedy` and `cotton, summer`. Unlike a title's parts, entries recur."""

import re
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.catalogue.table import plain_name

# A semicolon also ends an entity of HTML, and a comma within an entry may have a backslash before it.
_ENTRIES = {
    "|": re.compile(r"[^|]+"),
    ";": re.compile(r"(?:&#?\w+;|[^;])+"),
    "\n": re.compile(r"[^\n]+"),
    ",": re.compile(r"(?:\\,|[^,])+"),
}
_TAG_HEADER = re.compile(r".*(tags|keywords|labels|genres|topics|interests|collections)|tag|genre")
_PLURAL_HEADER = re.compile(r".*(categories|colou?rs|sizes|materials|features|themes|subjects|values|ids)")
_NAME_HEADER = re.compile(r".*(title|name|description|address)")
_NUMBER = r"^\D{0,4}(\d+,\d+|[\d.]+,\d\d?|\d{1,3}(,\d{3})+(\.\d+)?)\D{0,4}$"
_LEAST_SHARE = 0.1  # of the distinct cells have several entries, unless the header says that they are tags
_LONGEST_ENTRY = 50  # characters, on average


def split_cells(cells: pa.Array, separator: str) -> pa.Array:
    lists = [cell and _split(cell, separator) for cell in cells.to_pylist()]
    return pa.array(lists, pa.list_(pa.string()))


def distinct_entries(entries: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, entries))))


def separator_of(header: str, encoded: pa.DictionaryArray) -> str | None:
    """Return what separates the entries of a column's cells, or None if they are no lists."""
    cells = encoded.dictionary
    name = plain_name(header)
    are_tags = bool(_TAG_HEADER.fullmatch(name))
    for separator in "|" if _NAME_HEADER.fullmatch(name) and not are_tags else _ENTRIES:
        share = pc.mean(pc.match_substring(cells, separator)).as_py()
        if not share or (share < _LEAST_SHARE and not are_tags):
            continue
        if separator == "," and not are_tags and _are_numbers(cells):
            continue
        lists = split_cells(cells, separator)
        if pc.max(lists.value_lengths()).as_py() < 2:
            continue
        if are_tags or (_recur(lists.take(encoded.indices)) and (separator == "|" or _combine(name, lists))):
            return separator
    return None


def fitting_separator(cells: pa.Array, entries: pa.Array, usual: str | None) -> str:
    """Return the separator of a few further cells: the `usual` one, unless another finds more `entries`."""
    known = set(entries.unique().to_pylist())
    texts = cells.drop_null().unique().to_pylist()

    def cells_of_known_entries(separator: str) -> int:
        return sum(known.issuperset(_split(text, separator)) for text in texts)

    return max([usual or "|", *_ENTRIES], key=cells_of_known_entries)


def _split(cell: str, separator: str) -> list[str]:
    entries = _ENTRIES[separator].findall(cell)
    return distinct_entries(entry.replace("\\,", ",") for entry in entries)


def _are_numbers(cells: pa.Array) -> bool:
    with_commas = cells.filter(pc.match_substring(cells, ","))
    return pc.mean(pc.match_substring_regex(with_commas, _NUMBER)).as_py() > 0.9


def _recur(lists: pa.Array) -> bool:
    counts = lists.flatten().value_counts().field("counts").to_numpy()
    return 4 * counts[counts == 1].sum() <= counts.sum()


def _combine(name: str, lists: pa.Array) -> bool:
    """Whether the entries of these distinct cells combine freely.

    The parts of `Portland, OR` and `Smith, Mary` recur too, but each keeps to its place. A tag ends one cell
    and is followed by another tag in the next.
    """
    if pc.mean(pc.utf8_length(lists.flatten())).as_py() > _LONGEST_ENTRY:
        return False
    rows = [row for row in lists.to_pylist() if row]
    several = [row for row in rows if len(row) > 1]
    free = {row[-1] for row in rows} & {entry for row in several for entry in row[:-1]}
    # In a path such as `Clothing, Shoes > Women`, the comma is part of a name.
    if _PLURAL_HEADER.fullmatch(name) and not any(">" in entry for row in several for entry in row):
        free = {entry for entry, cells in Counter(lists.flatten().to_pylist()).items() if cells > 1}
    return len(several) > 1 and 2 * sum(not free.isdisjoint(row) for row in several) >= len(several)
