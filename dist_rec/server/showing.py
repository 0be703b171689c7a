"""The catalogue's columns that `show` adds to an answer. They are measured before they are copied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.api import Results
from dist_rec.api.base import Recommender
from dist_rec.core.errors import DistRecError
from dist_rec.recommend.rules import shown_columns
from dist_rec.server.schemas import Show

ROW_BYTES = 90  # of a row's keys, rank and score in JSON
_FIELD_BYTES = 6  # of the punctuation round a column's name and value


class AnswerTooLarge(DistRecError):
    def __init__(self, size: int, most_bytes: int) -> None:
        super().__init__(
            f"the answer would have about {size:,} bytes, and max_answer_bytes is {most_bytes:,}; "
            "ask for fewer entries or show fewer columns"
        )


def lists_with_shown(
    model: Recommender, results: Results, show: Show | None, most_bytes: int
) -> list[dict[str, Any]]:
    """Return the lists' rows as the Python API would with `show`."""
    headers = list(results._columns)
    id_columns = [results._columns[header].tolist() for header in headers[: headers.index("rank")]]
    size = ROW_BYTES * len(results) + sum(len(name) for ids in id_columns for name in ids if name)
    if not show:
        _require_fit(size, most_bytes)
        return results.to_list()
    rules = model._list_rules(show=show).rules
    entries = pa.array(map(model._items.find, id_columns[-1]), pa.int64())  # `rank` lists unknown ids too
    _require_fit(size + shown_bytes(model, rules.shown, entries.drop_null().to_numpy()), most_bytes)
    return Results({**results._columns, **rules.shown_of(entries)}).to_list()


def reasons_with_shown(
    model: Recommender, rows: list[dict[str, Any]], key: str, show: Show | None, most_bytes: int
) -> list[dict[str, Any]]:
    """Return each row with the columns of the item that its `key` names."""
    catalogue = model._bundle.catalogue
    names = shown_columns(catalogue, show or [])
    entries = model._items.known([row[key] for row in rows])
    _require_fit(ROW_BYTES * len(rows) + shown_bytes(model, names, entries), most_bytes)
    shown = {name: catalogue.column(name).take(entries).to_pylist() for name in names}
    return [{name: values[place] for name, values in shown.items()} | row for place, row in enumerate(rows)]


def shown_bytes(model: Recommender, names: Sequence[str], entries: np.ndarray) -> int:
    catalogue = model._bundle.catalogue
    keys = sum(len(name) + _FIELD_BYTES for name in names) * len(entries)
    return keys + sum(int(catalogue.text_bytes(name)[entries].sum()) for name in names)


def _require_fit(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise AnswerTooLarge(size, most_bytes)
