"""Loading a `tafa_next` of a million items and 3 million users: the time to a first answer, and the memory.

python -m benchmarks.loading [COPIES]

A model is trained on a small generated log. Its items and users are then repeated under new ids, 625 times by
default, which takes 5 GB in TMPDIR. The copies share their histories and their rows of the sparse tables.
The memory is read from /proc, so it runs on Linux.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import process_time
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.generated import write_events
from benchmarks.timing import quietly
from dist_rec.data.id_index import id_arrays
from dist_rec.models.bundle import CPU, Bundle
from dist_rec.models.stored_items import item_arrays
from dist_rec.parallel.array_writing import Computed, write_arrays
from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, publish

ROWS = 48_000
SHORTLIST = 2048
SETTINGS = (
    "epochs=1",
    "refit=false",
    "model.negatives=256",
    "model.neighbour_dim=256",
    "model.catalogue_dim=16",
)
REPLICA = """
import sys, time
import dist_rec.api.items, numba

def memory():
    sizes = dict(line.split()[:2] for line in list(open("/proc/self/smaps_rollup"))[1:])
    return [int(sizes[name + ":"]) / 1024 for name in ("Rss", "Pss", "Anonymous")]

before = memory()
start = time.process_time()
model = dist_rec.load(sys.argv[1], device="cpu")
loaded = time.process_time()
model.recommend("user-7", unknown="fail")
print(f"loads in {loaded - start:.2f} s and answers {time.process_time() - loaded:.2f} s later", end="; ")
print(f"{memory()[2] - before[2]:,.0f} MB anonymous", flush=True)
input()
model._saved.vectors[:, 0].sum()
model._saved.vectors[:, -1].sum()
print(flush=True)
input()
print("RSS {:,.0f} MB, PSS {:,.0f} MB, anonymous {:,.0f} MB".format(*memory()), flush=True)
input()
"""


def repeated(array: np.ndarray, copies: int) -> Computed:
    length = copies * len(array)
    return Computed(length, lambda rows: array[np.arange(*rows.indices(length)) % len(array)])


def numbered(noun: str, count: int) -> pa.Array:
    return pc.binary_join_element_wise(noun, pa.array(np.arange(count)).cast(pa.string()), "-")


def write_grown(bundle: Bundle, copies: int, folder: Location) -> None:
    sizes = bundle.sizes
    count = copies * sizes.items
    draft = folder / "versions" / Base.of(folder).name
    folders = {
        name: {
            key: repeated(array, copies) if array.shape[:1] == (sizes.items,) else array
            for key, array in bundle.stored(name).items()
        }
        for name in bundle.manifest["arrays"]
    }
    tables = [pa.concat_tables([bundle.table(name)] * copies) for name in ("items", "catalogue")]
    folders["items"] |= item_arrays(
        *(table.set_column(0, "item_id", numbered("item", count)) for table in tables)
    )
    folders["users"] |= id_arrays(numbered("user", copies * sizes.all_users), of_users=True)
    folders["users"]["places"] = repeated(bundle.stored("users")["places"], copies)
    folders["index"] |= {
        key: repeated(bundle.stored("index")[key], copies) for key in ("blocks", "popularity")
    }
    folders["index"]["count"] = np.array([count])
    folders["index"]["recalls"] = np.array([[SHORTLIST, 1.0, 1.0]])  # among copies, recall means nothing
    start = process_time()
    checksums = {name: write_arrays(draft / name, World(CPU), one).checksum for name, one in folders.items()}
    print(f"{sum(draft.sizes().values()) / 1e9:.2f} GB are written in {process_time() - start:.1f} s")
    (bundle.version.folder / "vocabulary.parquet").share_to(draft / "vocabulary.parquet")
    grown = bundle.manifest["sizes"] | {"items": count, "all_users": copies * sizes.all_users}
    publish(folder, draft, bundle.manifest | {"arrays": checksums, "sizes": grown})
    print(f"{count:,} items and {grown['all_users']:,} users, in CPU time")


def measure(model: Location) -> None:
    command = [sys.executable, "-c", REPLICA, model.uri]
    replicas = []
    for _ in range(2):
        replicas.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        print("  a process", replicas[-1].stdout.readline(), end="")
    for heading in "", "  once both have read every item's vector: ":
        for replica in replicas:
            print(file=replica.stdin, flush=True)
            if line := replica.stdout.readline().strip():
                print(heading + line)
    for replica in replicas:
        replica.communicate("\n")


def main(scratch: Path, copies: int) -> None:
    log = write_events(scratch / "log", ROWS, catalogue=scratch / "items.parquet")
    words = f"data={log}", f"items={scratch}/items.parquet", f"out={scratch}/run", "device=cpu"
    # So few items would be given no index.
    with patch.multiple("dist_rec.search.shortlist_index", FEWEST_CODED=0, _FEWEST_CELLS=0):
        quietly("train", "tafa_next", *words, *SETTINGS)
    write_grown(Bundle.open(Location.of(scratch / "run")), copies, model := Location.of(scratch / "grown"))
    measure(model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 625)
