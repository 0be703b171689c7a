"""The catalogue's columns that `show` adds to an answer. They are measured before they are copied."""

from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.api.base import Recommender
from dist_rec.core.errors import DistRecError
from dist_rec.recommend.rules import shown_columns
from dist_rec.server.schemas import Show

_ROW_BYTES = 80  # of a row's keys, rank and score in JSON
_FIELD_BYTES = 6  # of the punctuation round a column's name and value


def lists_with_shown(model: Recommender, lists: pa.Table, show: Show | None, most_bytes: int) -> pa.Table:
    """Return the lists as the Python API would with `show`."""
    size = lists.nbytes + _ROW_BYTES * len(lists)
    if not show:
        _require_fit(size, most_bytes)
        return lists
    rules = model._rules(show=show)
    entries = model._items.known(lists.column(lists.column_names.index("rank") - 1))
    _require_fit(size + _shown_bytes(model, rules.shown, entries), most_bytes)
    return rules.with_shown(lists, entries)


def reasons_with_shown(
    model: Recommender, rows: list[dict[str, Any]], key: str, show: Show | None, most_bytes: int
) -> list[dict[str, Any]]:
    """Return each row with the columns of the item that its `key` names."""
    catalogue = model._bundle.catalogue
    names = shown_columns(catalogue, show or [])
    entries = model._items.known([row[key] for row in rows])
    _require_fit(_ROW_BYTES * len(rows) + _shown_bytes(model, names, entries), most_bytes)
    shown = {name: catalogue.column(name).take(entries).to_pylist() for name in names}
    return [{name: values[place] for name, values in shown.items()} | row for place, row in enumerate(rows)]


def _shown_bytes(model: Recommender, names: list[str], entries: np.ndarray) -> int:
    catalogue = model._bundle.catalogue
    keys = sum(len(name) + _FIELD_BYTES for name in names) * len(entries)
    return keys + sum(int(catalogue.text_bytes(name)[entries].sum()) for name in names)


def _require_fit(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise DistRecError(
            f"the answer would have about {size:,} bytes, and max_answer_bytes is {most_bytes:,}; "
            "ask for fewer entries or show fewer columns"
        )
