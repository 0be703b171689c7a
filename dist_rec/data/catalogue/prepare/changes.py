"""A catalogue with entries added or changed. Its columns keep their kinds, as a model has learned them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.categories import merge_spellings
from dist_rec.data.catalogue.prepare.column_types import column_of_kind
from dist_rec.data.catalogue.prepare.entries import item_entries
from dist_rec.data.catalogue.prepare.variants import with_earlier_products
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.item_changes import read_items
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.headers import listed
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.steps import Resources, Steps
from dist_rec.storage.storage import Location


def with_grown_catalogue(
    steps: Steps, staging: Staging, earlier: Prepared, files: Sequence[Location], body: dict[str, Any]
) -> dict[str, Any]:
    """Add the earlier catalogue to a folder of reviews, with the entries of `files` and the new items."""
    listed_items = earlier.sizes.items + earlier.sizes.items_without_rows
    written: dict[str, Any]
    if files or body["sizes"]["items"] > listed_items:
        written = steps.once(
            "growing the catalogue", partial(_write, staging, earlier, files, body["headers"])
        )
    else:
        (earlier.folder / "catalogue.parquet").share_to(file := staging.result / "catalogue.parquet")
        written = {"items": listed_items, "digest": file.digest(), "warnings": []}
    return body | {
        "catalogue": earlier.manifest["catalogue"],
        "sizes": body["sizes"] | {"items_without_rows": written["items"] - body["sizes"]["items"]},
        "notes": body["notes"] + [f"warning: {warning}" for warning in written["warnings"]],
        "digests": [*body["digests"], written["digest"]],
    }


def has_same_table(earlier: Location, folder: Location, name: str) -> bool:
    """Whether two prepared folders have the same file of a table, which spares comparing its rows."""
    before = earlier / f"{name}.parquet"
    return before.exists() and before.digest() == (folder / before.name).digest()


def _write(
    staging: Staging,
    earlier: Prepared,
    files: Sequence[Location],
    headers: dict[str, list[str]],
    resources: Resources,
) -> dict[str, Any]:
    catalogue, warnings = earlier.catalogue(), list[str]()
    with_rows = one_chunk(read_items(staging.result, ["item_id"])[0])
    new = with_rows[len(catalogue) :].cast(catalogue.ids.type)
    catalogue = catalogue.of_items(pa.concat_arrays([catalogue.ids, new]))
    if files:
        with workspace(resources.threads) as work:
            entries = item_entries(work, files, staging.options, headers, catalogue.ids, warnings, catalogue)[
                0
            ]
            given = one_chunk(entries[0]).cast(catalogue.ids.type)
            unlisted = given.filter(pc.invert(pc.is_in(given, catalogue.ids))).sort()
            catalogue = with_entries(work, catalogue, unlisted, entries, staging.options, warnings)
    (file := staging.result / "catalogue.parquet").write_table(catalogue.table.combine_chunks())
    return {"items": len(catalogue), "digest": file.digest(), "warnings": warnings}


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
        problem = f"the model's {catalogue.called} has no column {listed(others)}"
        if catalogue.kinds and not headers:  # filters would go on by the old values
            raise DistRecError(f"{problem}, so no entry would change; it has {listed(list(catalogue.kinds))}")
        warnings.append(f"{problem}, so that is not read")
    for name, header in headers.items():
        field = table.field(name)
        given = column_of_kind(work, name, one_chunk(entries[header]), catalogue, options)
        if catalogue.kinds[name] in ("category", "list"):
            given, merged = merge_spellings(name, given, catalogue.called, catalogue.column(name))
            warnings += filter(None, [merged])
        values = pc.if_else(places.is_valid(), given.take(places), one_chunk(table[name]).cast(given.type))
        table = table.set_column(table.column_names.index(name), field.with_type(given.type), values)
    return Catalogue(with_earlier_products(table, entries, catalogue))
