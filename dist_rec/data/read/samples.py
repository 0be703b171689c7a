"""The first rows of users' files, under every header, from which it is decided which header is what."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import duckdb
import pyarrow as pa

from dist_rec.data.read.cells import as_text
from dist_rec.data.read.files import hive_values
from dist_rec.data.read.scans import Scan
from dist_rec.data.read.workspace import Workspace

_ROWS = 5000  # which the groups of files share
_FEWEST_ROWS = 100
_MOST_HEADERS = 300  # JSON records may have thousands of optional keys
_MOST_CHARACTERS = 100


@dataclass(frozen=True)
class Sample:
    layouts: list[list[str]]  # each list of headers that some files have, with their `key=value` folders
    rows: pa.Table  # the start of each cell as trimmed text, by header; null if blank or not in its file

    @classmethod
    def joined(cls, samples: Sequence["Sample"]) -> "Sample":
        layouts = sorted({tuple(layout) for sample in samples for layout in sample.layouts})
        tables = [sample.rows for sample in samples] or [pa.table({})]
        return cls([list(layout) for layout in layouts], pa.concat_tables(tables, promote_options="default"))

    @classmethod
    def from_table(cls, table: pa.Table) -> "Sample":
        return cls(json.loads(table.schema.metadata[b"layouts"]), table.replace_schema_metadata())

    def as_table(self) -> pa.Table:
        return self.rows.replace_schema_metadata({"layouts": json.dumps(self.layouts)})


def sample_of(work: Workspace, scan: Scan, groups: int = 1) -> Sample:
    """Return the first rows of a scan. They are fewer if it is in one of several `groups` of files."""
    places: dict[str, int] = {}
    for place, header in enumerate(scan.headers[:_MOST_HEADERS]):
        places.setdefault(header, place)
    cells = [
        f"nullif(trim(left({as_text(scan, place)}, {_MOST_CHARACTERS})), '')" for place in places.values()
    ]
    source = scan.source(list(places.values()))
    try:
        rows = work.table(
            f"SELECT {', '.join(cells)}, file_index FROM {source} LIMIT {max(_FEWEST_ROWS, _ROWS // groups)}"
        )
    except duckdb.Error:  # the fault may lie in a column that is never read; if not, reading will name it
        return Sample([list(scan.headers)], pa.table({}))
    columns = dict(zip(places, rows.columns, strict=False))
    folders = [hive_values(file) for file in scan.files.values()]
    keys = [key for key in folders[0] if key not in scan.headers]
    for key in keys:
        columns[key] = pa.array([values[key] for values in folders]).take(rows["file_index"])
    return Sample([[*scan.headers, *keys]], pa.table(columns))
