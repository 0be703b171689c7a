"""What is known of each item apart from its rows. docs/catalogue.md describes the kinds of column."""

from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.data.ragged import Ragged, one_chunk
from dist_rec.errors import DistRecError, nearest

Kind = Literal["text", "category", "list", "number", "date"]
KIND = b"kind"  # the key in a field's metadata


@dataclass(frozen=True)
class Catalogue:
    """Row n is item n, and the items without rows come last. A missing value is null.

    The first column holds the ids. Data without a catalogue has no other.
    """

    table: pa.Table

    def __len__(self) -> int:
        return len(self.table)

    @property
    def ids(self) -> pa.Array:
        return one_chunk(self.table[0])

    @property
    def kinds(self) -> dict[str, Kind]:
        return {
            field.name: cast(Kind, field.metadata[KIND].decode()) for field in list(self.table.schema)[1:]
        }

    def named(self, *kinds: Kind) -> list[str]:
        """The columns of these kinds."""
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def column(self, name: str) -> pa.Array:
        return one_chunk(self.table[name])

    def find(self, name: str, key: str) -> str:
        """The column that a user's `key` names. `release_date` also finds `Release Date`."""
        if name in self.kinds:
            return name
        if not self.kinds:
            raise DistRecError(f"{key} needs a catalogue, and this model has none; train it with items=FILE")
        alike = [column for column in self.kinds if plain_name(column) == plain_name(name)]
        if len(alike) != 1:
            raise DistRecError(
                f"{key}: the catalogue has no column {name!r}; the nearest is {nearest(name, self.kinds)!r}"
            )
        return alike[0]

    def groups(self, name: str) -> tuple[Ragged, pa.Array]:
        """Each item's values in a column, as numbers into the distinct values, which are returned too.

        An item has none if its value is missing, and may have several in a column of lists.
        """
        column = self.column(name)
        if self.kinds[name] == "list":
            values, lengths = column.flatten(), column.value_lengths().fill_null(0).to_numpy()
        else:
            values, lengths = column.drop_null(), column.is_valid().cast(pa.int64()).to_numpy()
        encoded = values.dictionary_encode()
        return Ragged.from_lengths(encoded.indices.to_numpy().astype(np.int64), lengths), encoded.dictionary

    def numbers(self, name: str) -> np.ndarray:
        """A column of numbers, or of dates in Unix seconds. A missing value is NaN."""
        column = self.column(name)
        if self.kinds[name] == "date":
            column = pc.divide(
                column.cast(pa.timestamp("us", "UTC")).cast(pa.int64()).cast(pa.float64(), False), 1e6
            )
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)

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


def plain_name(header: str) -> str:
    return "".join(filter(str.isalnum, header)).casefold()
