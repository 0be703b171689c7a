"""How a catalogue's file was laid out. It is kept with the table, as a few further rows cannot show it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

_LAYOUT = b"layout"  # the key in the metadata of the id's field


@dataclass(frozen=True)
class Layout:
    columns: dict[str, Any] = field(default_factory=dict)  # as the key `item_columns` would give them
    product: str | None = None  # the column whose value a product's variants share
    inherited: list[str] = field(default_factory=list)  # the columns that variants take from their product

    @classmethod
    def of(cls, table: pa.Table) -> "Layout":
        return cls(**json.loads((table.field(0).metadata or {}).get(_LAYOUT, "{}")))

    def noted_in(self, table: pa.Table) -> pa.Table:
        if self == Layout():
            return table
        return table.set_column(
            0, table.field(0).with_metadata({_LAYOUT: json.dumps(asdict(self))}), table[0]
        )
