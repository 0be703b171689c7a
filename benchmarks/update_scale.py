"""How the time of one update grows with the rows that a model has already.

usage: python -m benchmarks.update_scale RUN ITS_ROWS.parquet NEW_ROWS.parquet

The larger model has nine more copies of every user. It gets them by an update that trains nothing.
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.timing import quietly, seconds


def main(run: str, old: str, new: str, folder: Path) -> None:
    small, large = (shutil.copytree(run, folder / name) for name in ("small", "large"))
    rows = pq.read_table(old)
    place, ids = rows.column_names.index("user_id"), rows["user_id"].cast(pa.string())
    copies = [
        rows.set_column(place, "user_id", pc.binary_join_element_wise(ids, str(n), "-")) for n in range(9)
    ]
    pq.write_table(pa.concat_tables(copies), folder / "copies.parquet")
    quietly("update", f"run={large}", f"data={folder}/copies.parquet", "epochs=0", "force=true")
    times = [
        seconds(partial(quietly, "update", f"run={one}", f"data={new}", "force=true"))
        for one in (small, large)
    ]
    print(f"{len(rows):,} earlier rows: {times[0]:.0f} s")
    print(f"ten times as many: {times[1]:.0f} s, {times[1] / times[0]:.1f} times that")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*sys.argv[1:4], Path(scratch))
