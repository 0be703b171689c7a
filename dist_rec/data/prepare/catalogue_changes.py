"""A catalogue with entries added or changed. Its columns keep their kinds, as a model has learned them."""

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.data.catalogue import Catalogue
from dist_rec.data.prepare.column_types import column_of_kind
from dist_rec.data.ragged import one_chunk
from dist_rec.data.read.headers import listed
from dist_rec.data.read.workspace import Workspace


def with_entries(
    work: Workspace,
    catalogue: Catalogue,
    new_ids: pa.Array,
    entries: pa.Table,
    options: DataOptions,
    warnings: list[str],
) -> Catalogue:
    """`entries` has an id and cells of text in each row. The `new_ids` follow the catalogue's own.

    An entry replaces its item's values in the columns that the file has.
    """
    ids = pa.concat_arrays([catalogue.ids, new_ids.cast(catalogue.ids.type)])
    table = catalogue.of_items(ids).table
    places = pc.index_in(ids, one_chunk(entries[0]).cast(ids.type))
    headers = {catalogue.find(name, name): name for name in entries.column_names[1:] if catalogue.has(name)}
    if others := [name for name in entries.column_names[1:] if name not in headers.values()]:
        warnings.append(f"the model's catalogue has no column {listed(others)}, so that is not read")
    for name, header in headers.items():
        field = table.field(name)
        given = column_of_kind(
            work, name, one_chunk(entries[header]), catalogue.kinds[name], field.type, options
        )
        values = pc.if_else(places.is_valid(), given.take(places), one_chunk(table[name]).cast(given.type))
        table = table.set_column(table.column_names.index(name), field.with_type(given.type), values)
    return Catalogue(table)
