"""What is known of each item apart from its rows. docs/catalogue.md describes the kinds of column."""

from typing import Literal, cast
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError, nearest
from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.catalogue.categories import by_category_key, category_key

Kind = Literal["text", "category", "list", "number", "date"]
_TITLES = ("title", "name")
KIND = b"kind"  # the key in a field's metadata


def table_called(id_column: str) -> str:
    """Return what messages call a table of entries. Users' profiles are read and held as a catalogue is."""
    return "profile table" if id_column == "user_id" else "catalogue"


class Catalogue:
    """Row n is item n, and the items without rows come last. A missing value is null.

    The first column holds the ids. Data without a catalogue has no other.
    """

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self.ids = _as_array(table[0])
        self.called = table_called(table.column_names[0])
        self.kinds = {
            field.name: cast(Kind, field.metadata[KIND].decode()) for field in list(table.schema)[1:]
        }
        # A server asks for the same few columns with every request.
        self._columns = {name: _as_array(table[name]) for name in self.kinds}
        self._groups: dict[str, tuple[Ragged, pa.Array]] = {}
        self._members: dict[str, Ragged] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self._ascending: dict[str, np.ndarray] = {}
        self._text_bytes: dict[str, np.ndarray] = {}
        self._spellings: dict[str, dict[str, list[int]]] = {}

    def __len__(self) -> int:
        return len(self.table)

    def named(self, *kinds: Kind) -> list[str]:
        """The columns of these kinds."""
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def column(self, name: str) -> pa.Array:
        return self._columns[name]

    def has(self, name: str) -> bool:
        return len(self._called(name)) == 1

    def find(self, name: str, key: str) -> str:
        """The column that a user's `key` names."""
        if not self.kinds:
            advice = "train it with items=FILE, or with further columns of the articles"
            raise DistRecError(f"{key} needs a catalogue, and this model has none; {advice}")
        if not self.has(name):
            closest = nearest(name[:100], self.kinds)
            raise DistRecError(f"{key}: the {self.called} has no column {name!r}; the nearest is {closest!r}")
        return self._called(name)[0]

    def _called(self, name: str) -> list[str]:
        """`release_date` also finds `Release Date`."""
        if name in self.kinds:
            return [name]
        return [column for column in self.kinds if plain_name(column) == plain_name(name)]

    def of_items(self, ids: pa.Array) -> "Catalogue":
        """The rows of these ids, in their order. An id that it lacks has nulls."""
        ids = ids.cast(self.ids.type)
        return Catalogue(self.table.take(pc.index_in(ids, self.ids)).set_column(0, self.table.field(0), ids))

    def groups(self, name: str) -> tuple[Ragged, pa.Array]:
        """Each item's values in a column, as numbers into the distinct values, which are returned too.

        An item has none if its value is missing, and may have several in a column of lists.
        """
        if name not in self._groups:
            column = self.column(name)
            if self.kinds[name] == "list":
                values, lengths = column.flatten(), column.value_lengths().fill_null(0).to_numpy()
            else:
                values, lengths = column.drop_null(), column.is_valid().cast(pa.int64()).to_numpy()
            encoded = values.dictionary_encode()
            numbers = encoded.indices.to_numpy().astype(np.int64)
            self._groups[name] = Ragged.from_lengths(numbers, lengths), encoded.dictionary
        return self._groups[name]

    def members(self, name: str) -> Ragged:
        """The items of each of the `groups`."""
        if name not in self._members:
            groups = self.groups(name)[0]
            items = groups.owners[np.argsort(groups.values, kind="stable")]
            self._members[name] = Ragged.from_lengths(items, np.bincount(groups.values))
        return self._members[name]

    def text_bytes(self, name: str) -> np.ndarray:
        """The length of each item's value in a column, written as text."""
        if name not in self._text_bytes:
            column = self.column(name)
            if self.kinds[name] == "list":
                column = pc.binary_join(column, '","')
            self._text_bytes[name] = pc.binary_length(column.cast(pa.large_string())).fill_null(0).to_numpy()
        return self._text_bytes[name]

    def spellings(self, name: str, text: str) -> list[int]:
        """Return the numbers of the `groups` whose values are this text, in any spelling."""
        if name not in self._spellings:
            self._spellings[name] = by_category_key(self.groups(name)[1])
        return self._spellings[name].get(category_key(text), [])

    def numbers(self, name: str) -> np.ndarray:
        """A column of numbers, or of dates in Unix seconds. A missing value is NaN."""
        if name not in self._numbers:
            column = self.column(name)
            if self.kinds[name] == "date":
                numbers = (
                    column.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
                )
            else:
                numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
            numbers.flags.writeable = False
            self._numbers[name] = numbers
        return self._numbers[name]

    def ascending(self, name: str) -> np.ndarray:
        """Return the items in the order of their `numbers`. Those without one come last."""
        if name not in self._ascending:
            self._ascending[name] = np.argsort(self.numbers(name), kind="stable")
        return self._ascending[name]

    def titles(self, items: np.ndarray) -> list[str]:
        """What a reader would call these items: their title or name, else their first text, else their id."""
        texts = self.named("text")
        named = [name for name in self.kinds if plain_name(name) in _TITLES]
        named += [name for name in texts if plain_name(name).endswith(_TITLES)] + texts
        ids = self.ids.take(items).to_pylist()
        titles = self.column(named[0]).take(items).to_pylist() if named else ids
        return [str(title or id_) for title, id_ in zip(titles, ids, strict=True)]

    def texts(self) -> pa.Array:
        """Each item's texts, categories and lists as one text, which is empty if it has none."""
        text = pa.large_string()
        parts = [pa.repeat(pa.scalar("", text), len(self))]
        for name in self.named("text", "category", "list"):
            column = self.column(name)
            if self.kinds[name] == "list":
                column = pc.binary_join(column, ", ")
            if not pa.types.is_boolean(column.type):
                parts.append(column.cast(text))
        joined = pc.binary_join_element_wise(*parts, pa.scalar("\n", text), null_handling="skip")
        return pc.utf8_trim_whitespace(joined)


def _as_array(column: pa.ChunkedArray) -> pa.Array:
    """Joining copies even a single chunk, which a saved model has mapped."""
    return column.chunk(0) if column.num_chunks == 1 else one_chunk(column)


def one_spelling(texts: pa.Array) -> pa.Array:
    """So that values which look the same are the same, in the catalogue and in a filter."""
    texts = texts.cast(pa.large_string())
    beyond_ascii = pc.invert(pc.string_is_ascii(texts)).fill_null(False)
    composed = [
        normalize("NFC", text).replace("\xa0", " ") for text in texts.filter(beyond_ascii).to_pylist()
    ]
    return pc.utf8_trim_whitespace(pc.replace_with_mask(texts, beyond_ascii, pa.array(composed, texts.type)))


def plain_name(header: str) -> str:
    return "".join(filter(str.isalnum, header)).casefold()
