"""How the time and the bytes of one update grow with the rows that a model has already.

usage: python -m benchmarks.update_scale data=ROWS.parquet [key=value ...]

The newest 2,000 rows go to `tafa_next` after one epoch on the others, and to the same model with nine more
copies of every user. That one gets them by an update that trains nothing. Both have had one small update,
since the first may reorder what a training stored. The keys go to `train`.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from time import process_time

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.timing import quietly

NEW_ROWS = 2000
FIRST_ROWS = 200


def update(run: Path, rows: pa.Table, *words: str) -> tuple[float, int]:
    """Return its CPU seconds and the bytes that it wrote, those of scratch files included."""
    file = run.parent / "new.parquet"
    pq.write_table(rows, file)
    start = process_time()
    written = psutil.Process().io_counters().write_chars
    quietly("update", f"run={run}", f"data={file}", "force=true", *words)
    return process_time() - start, psutil.Process().io_counters().write_chars - written


def copies_of_users(rows: pa.Table, copies: int) -> pa.Table:
    place = rows.column_names.index("user_id")
    ids = rows["user_id"].cast(pa.string())
    return pa.concat_tables(
        rows.set_column(place, "user_id", pc.binary_join_element_wise(ids, str(number), "-"))
        for number in range(copies)
    )


def main(folder: Path, data: str, *keys: str) -> None:
    rows = pq.read_table(data.removeprefix("data=")).sort_by("timestamp")
    rows = rows.select([name for name in rows.column_names if name != "split"])
    old = rows[: -NEW_ROWS - FIRST_ROWS]
    pq.write_table(old, folder / "old.parquet")
    small = folder / "small"
    quietly("train", "tafa_next", f"data={folder}/old.parquet", f"out={small}", "epochs=1", *keys)
    large = shutil.copytree(small, folder / "large")
    update(large, copies_of_users(old, 9), "epochs=0")
    costs = []
    for run, earlier in (small, len(old)), (large, 10 * len(old)):
        update(run, rows[len(old) : -NEW_ROWS])
        seconds, written = update(run, rows[-NEW_ROWS:])
        costs.append((seconds, written))
        print(f"{earlier:,} earlier rows: {seconds:.1f} CPU seconds, {written / 1e6:.1f} MB written")
    print(f"{costs[1][0] / costs[0][0]:.2f} times the time, {costs[1][1] / costs[0][1]:.2f} times the bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
