"""A table that every update adds to: `NAME.parquet`, then `NAME.1.parquet` and so on.

The earlier files are shared. The last are merged into the new one until each has twice the rows of the next,
so there are few, and a row is written again only a few times.
"""

from collections.abc import Callable, Container
from itertools import count, takewhile

import pyarrow as pa

from dist_rec.storage.storage import Location, parquet_with

_GROWTH = 2


def _file_name(name: str, number: int) -> str:
    return f"{name}.{number}.parquet" if number else f"{name}.parquet"


def layer_files(folder: Location, name: str, listed: Container[str] = ()) -> list[Location]:
    """A file that a manifest has `listed` counts even if it is lost, so that reading it fails."""
    files = (folder / _file_name(name, number) for number in count())
    return list(takewhile(lambda file: file.name in listed or file.exists(), files))


def read_layers(folder: Location, name: str, listed: Container[str] = ()) -> list[pa.Table]:
    """Return them oldest first."""
    return [file.read_table() for file in layer_files(folder, name, listed)]


def add_layer(
    earlier: list[Location],
    folder: Location,
    name: str,
    rows: pa.Table,
    merge: Callable[[pa.Table], pa.Table] = lambda rows: rows,
) -> None:
    """Store in `folder` the `earlier` files and the `rows`. `merge` shortens the rows of several layers."""
    earlier = list(earlier)
    while earlier and _rows_of(earlier[-1]) < _GROWTH * len(rows):
        rows = merge(pa.concat_tables([earlier.pop().read_table().cast(rows.schema), rows]))
    for file in earlier:
        file.share_to(folder / file.name)
    if len(rows) or not earlier:
        (folder / _file_name(name, len(earlier))).write_table(rows.combine_chunks())


def _rows_of(file: Location) -> int:
    with file.reading() as stream:
        return parquet_with(stream, None).metadata.num_rows
