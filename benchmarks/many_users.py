"""Loading a model of very many users, one `recommend`, and saving 2,000 changed users, in CPU time.

usage: python -m benchmarks.many_users [USERS]

It sets 3 million users, or USERS, against a tenth as many. The model is `tafa_next` on the demo data, whose
small catalogue leaves the users' part most exposed. Its users are then replaced by generated ones.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from time import process_time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

import dist_rec
from benchmarks.timing import quietly
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.cases import rows_where
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, copy_version, publish
from dist_rec.training.increment import Increment
from dist_rec.training.user_files import UserWriter

USER_ROWS = 10  # at most
BLOCK_USERS = 8192
CHANGED = 2000
ROUNDS = 5
CALLS = 200
WORLD = World(torch.device("cpu"))


def generated(template: pa.Table, numbers: np.ndarray) -> pa.Table:
    """Each user has the rows of one of the template's."""
    ids = pc.binary_join_element_wise("user", pa.array(numbers).cast(pa.string()), "-")
    table = template.take(numbers % len(template))
    return table.set_column(0, "user", pa.array(numbers, pa.int32())).set_column(1, "user_id", ids)


@dataclass(frozen=True)
class GeneratedIncrement(Increment):
    """Its users' rows are generated, so that only the saving is timed."""

    template: pa.Table

    def rows_before(self, users: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return generated(self.template, users[users < self.earlier.sizes.all_users])

    def rows_after(self, users: np.ndarray, columns: Sequence[str]) -> pa.Table:
        return generated(self.template, users)


def writer(bundle: Bundle, folder: Location) -> UserWriter:
    return UserWriter(folder, bundle.model(), WORLD, ["test"], "train")


def write_model(bundle: Bundle, template: pa.Table, users: int, folder: Location) -> None:
    draft = folder / "versions" / Base.of(folder).name
    copy_version(bundle.version, draft)
    (draft / "users").delete()
    blocks = np.array_split(np.arange(users), -(-users // BLOCK_USERS))
    writer(bundle, draft / "users").write((generated(template, numbers), {}) for numbers in blocks)
    arrays = bundle.manifest["arrays"] | {"users": StoredArrays.open(draft / "users").checksum}
    sizes = bundle.manifest["sizes"] | {"all_users": users}
    publish(folder, draft, bundle.manifest | {"arrays": arrays, "sizes": sizes})


def milliseconds_a_call(model: dist_rec.ItemRecommender, users: int, rng: np.random.Generator) -> float:
    asked = [f"user-{number}" for number in rng.integers(users, size=CALLS)]
    start = process_time()
    for user in asked:
        model.recommend(user, unknown="fail")
    return 1000 * (process_time() - start) / CALLS


def appending(model: Location, template: pa.Table, folder: Location, rng: np.random.Generator) -> list[float]:
    """Return the milliseconds and the new kilobytes of a change, a tenth of whose users are new."""
    bundle = Bundle.open(model)
    users = bundle.sizes.all_users
    changed = np.union1d(rng.choice(users, CHANGED * 9 // 10, False), users + np.arange(CHANGED // 10))
    saving = writer(bundle, folder)
    start = process_time()
    assert saving.append(GeneratedIncrement(bundle, None, None, changed, template))
    seconds = process_time() - start
    shared = {file for entry in bundle.stored("users").entries.values() for file in entry.files}
    return [1000 * seconds, sum(size for name, size in folder.sizes().items() if name not in shared) / 1e3]


def main(scratch: Location, most: int) -> None:
    keys = "model.dim=64", "model.user_text=false", "epochs=1", "refit=false", "device=cpu"
    quietly("train", "tafa_next", "data=demo", *keys, f"out={scratch}/run")
    bundle = Bundle.open(scratch / "run")
    dist_rec.load(f"{scratch}/run", device="cpu").recommend(bundle.users().ids[0])  # it loads the kernels
    template = pa.concat_tables(bundle.users().read(HISTORY_COLUMNS))
    rows = Ragged.from_arrow(template["items"])
    template = rows_where(template, rows.places.values - rows.offsets[rows.owners] < USER_ROWS)
    counts = most // 10, most
    models = {}
    for users in counts:
        start = process_time()
        write_model(bundle, template, users, scratch / str(users))
        written = process_time()
        models[users] = dist_rec.load(f"{scratch}/{users}", device="cpu")
        models[users].recommend("user-7", unknown="fail")
        loading = process_time() - written
        print(f"{users:>10,} users: written in {written - start:.1f} s, loaded and asked in {loading:.2f} s")

    rng = np.random.default_rng(0)

    def figures(users: int, turn: int) -> list[float]:
        saved = appending(scratch / str(users), template, scratch / f"{users}-{turn}", rng)
        return [milliseconds_a_call(models[users], users, rng), *saved]

    few, many = np.median([[figures(users, turn) for users in counts] for turn in range(ROUNDS)], axis=0)
    labels = "one recommend, ms", f"saving {CHANGED:,} changed users, ms", "its new files, kB"
    for label, one, other in zip(labels, few, many, strict=True):
        print(f"{label:<32}{one:10.2f}{other:10.2f}{other / one:8.2f} times")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Location.of(folder), int(sys.argv[1]) if sys.argv[1:] else 3_000_000)
