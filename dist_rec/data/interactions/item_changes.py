"""The `items` table of prepared data whose counts updates have added to. docs/formats.md describes it."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from dist_rec.storage.layers import add_layer, layer_files, read_layers
from dist_rec.storage.migrate.tables import read_table
from dist_rec.storage.storage import Location

TOTALS = (
    *("train_positives", "train_weight", "all_positives", "all_weight"),
    *("train_recent", "train_recent_weight", "all_recent", "all_recent_weight"),
)
_OF_ALL = [name for name in TOTALS if name.startswith("all_")]
_ITEMS = "items.parquet"  # as they were when all rows were last counted
_CHANGES = "item_changes"  # layers: what to add to each `item`'s totals of all rows
_NEW = "new_items"  # layers: the ids that follow
_HELD_OUT = "item_held_out.parquet"  # what to add to those for the totals of the training rows


def read_items(folder: Location, columns: Sequence[str] | None, listed: Collection[str] = ()) -> pa.Table:
    """`listed` are the files of the folder's manifest, if it has one yet."""
    if not (_HELD_OUT in listed if listed else (folder / _HELD_OUT).exists()):
        return read_table(folder / _ITEMS, columns)
    sources = {name: name.replace("train_", "all_") for name in columns or ("item_id", *TOTALS)}
    stored = read_table(folder / _ITEMS, list(dict.fromkeys(sources.values())))
    new_ids = pa.concat_tables(read_layers(folder, _NEW, listed))["item_id"]
    changes = read_layers(folder, _CHANGES, listed)
    table = {}
    for name, source in sources.items():
        if name == "item_id":
            table[name] = pa.chunked_array(stored[name].chunks + new_ids.cast(stored[name].type).chunks)
            continue
        totals = np.pad(stored[source].to_numpy().astype(np.float64), (0, len(new_ids)))
        for layer in changes if name == source else [*changes, (folder / _HELD_OUT).read_table()]:
            totals[layer["item"].to_numpy()] += layer[source].to_numpy()
        table[name] = pa.array(totals.clip(min=0)).cast(stored[source].type, safe=False)
    return pa.table(table)


def write_item_changes(
    earlier: Location, folder: Location, new_ids: pa.Array, before: pa.Table, after: pa.Table
) -> None:
    """`before` and `after` have the `TOTALS` of each `item` among some users. All the others' rows train."""
    (earlier / _ITEMS).share_to(folder / _ITEMS)
    add_layer(layer_files(earlier, _NEW), folder, _NEW, pa.table({"item_id": new_ids}))
    changes = _added_up(pa.concat_tables([_signed(after, "all_", 1), _signed(before, "all_", -1)]))
    add_layer(layer_files(earlier, _CHANGES), folder, _CHANGES, changes, _added_up)
    held_out = _added_up(pa.concat_tables([_signed(after, "train_", 1), _signed(after, "all_", -1)]))
    (folder / _HELD_OUT).write_table(held_out)


def _signed(totals: pa.Table, view: str, sign: int) -> pa.Table:
    columns = {name: totals[name.replace("all_", view)].to_numpy().astype(np.float64) for name in _OF_ALL}
    return pa.table({"item": totals["item"]} | {name: sign * values for name, values in columns.items()})


def _added_up(changes: pa.Table) -> pa.Table:
    """Return one row for each item that changes."""
    items, places = np.unique(changes["item"].to_numpy(), return_inverse=True)
    sums = {name: np.bincount(places, changes[name].to_numpy(), len(items)).astype(float) for name in _OF_ALL}
    return pa.table({"item": items} | sums).filter(np.any(list(sums.values()), axis=0))
