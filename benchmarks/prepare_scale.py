"""How `prepare`, and adding the same 2,000 rows, grow with a generated log. Times are CPU seconds.

usage: python -m benchmarks.prepare_scale FOLDER ROWS...
"""

import resource
import shutil
import sys
from pathlib import Path
from time import process_time

from benchmarks.generated import write_events, write_later_events
from benchmarks.timing import quietly
from dist_rec.commands.update.carrying import note_changes
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.prepare.joining import Changes
from dist_rec.data.prepared import Prepared
from dist_rec.storage.steps import ThisProcess
from dist_rec.storage.storage import Location


def adding_cost(earlier: Prepared, later: Path, out: Path) -> tuple[float, int]:
    """Return the seconds, and the bytes of the files that are not shared with the earlier data."""
    shutil.rmtree(out, ignore_errors=True)
    changes = Changes(validates_anew=True)
    start = process_time()
    data = add_rows(
        earlier, [Location.of(later)], Location.of(out), "train", (), ThisProcess(threads=1), changes
    )
    note_changes(earlier, data, changes.erased)
    seconds = process_time() - start
    files = (path.stat() for path in out.rglob("*") if path.is_file())
    return seconds, sum(file.st_size for file in files if file.st_nlink == 1)


def main(folder: Path, sizes: list[int]) -> None:
    later = write_later_events(folder / "later.parquet", min(sizes))
    for rows in sorted(sizes):
        log = write_events(folder / f"log-{rows}", rows)
        shutil.rmtree(out := folder / f"prepared-{rows}", ignore_errors=True)
        start = process_time()
        quietly("prepare", f"data={log}", f"out={out}", "vectors=none", "cpus_per_worker=1")
        preparing = process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        earlier = Prepared.open(Location.of(out))
        adding, written = min(adding_cost(earlier, later, folder / "added") for _ in range(3))
        print(
            f"{rows:>12,} rows: prepare {preparing:6.1f} s, peak {peak:.2f} GB; "
            f"2,000 more {adding:.2f} s, {written:,} bytes",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(word) for word in sys.argv[2:]])
