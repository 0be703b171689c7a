"""A large Parquet file as several, which workers can read side by side."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from dist_rec.core.errors import DistRecError
from dist_rec.storage.storage import Location, parquet_with


@dataclass(frozen=True)
class RowGroups(Location):
    whole: Location
    numbers: range
    first_row: int  # in the whole file, by which a message names a row

    def write(self, copy: Path) -> None:
        with self.whole.reading() as stream:
            file = parquet_with(stream, None)
            with pq.ParquetWriter(
                copy, file.schema_arrow, compression="none", use_dictionary=False
            ) as writer:
                for number in self.numbers:
                    writer.write_table(file.read_row_group(number))


def whole_file(file: Location) -> Location:
    return file.whole if isinstance(file, RowGroups) else file


def in_row_groups(file: Location, count: int) -> list[Location]:
    """Return up to `count` pieces of about equal rows. A file that cannot be cut is its only piece."""
    if not file.is_stored_alone:
        return [file]
    with suppress(DistRecError), file.reading() as stream:
        parquet = parquet_with(stream, None)
        # Arrow would not keep every time of this outdated type.
        if parquet.num_row_groups > 1 and all(column.physical_type != "INT96" for column in parquet.schema):
            sizes = [parquet.metadata.row_group(number).num_rows for number in range(parquet.num_row_groups)]
            firsts = np.cumsum([0, *sizes])
            cuts = np.unique(np.searchsorted(firsts, np.linspace(0, firsts[-1], count + 1))).tolist()
            return [RowGroups(file.uri, file, range(*ends), int(firsts[ends[0]])) for ends in pairwise(cuts)]
    return [file]
