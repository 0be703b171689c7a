"""One `recommend` on a model of a million users, against the same catalogue with 10,000, in CPU time.

python -m benchmarks.many_users

The model is `tafa_rank` on the demo data, whose small catalogue leaves the user's lookup most exposed. Its
table of users is then replaced by a generated one.
"""

import tempfile
from time import process_time

import numpy as np
import pyarrow as pa

import dist_rec
from benchmarks.timing import quietly
from dist_rec.data.prepared import vector_column
from dist_rec.models.bundle import Bundle
from dist_rec.storage.shards import write_part
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, publish

USER_COUNTS = 10_000, 1_000_000
SHARD_USERS, ROUNDS, CALLS = 32_768, 7, 200


def write_model(bundle: Bundle, users: int, folder: Location) -> None:
    """Each user has the rows of one of the bundle's, and a random vector."""
    rng = np.random.default_rng(0)
    draft = folder / "versions" / Base.of(folder).name
    parts = []
    template = pa.concat_tables(bundle.shards("users").read())
    for start in range(0, users, SHARD_USERS):
        numbers = np.arange(start, min(start + SHARD_USERS, users), dtype=np.int32)
        table = template.take(rng.integers(len(template), size=len(numbers)))
        vectors = rng.standard_normal((len(numbers), table["vector"].type.list_size), np.float32)
        ids = pa.array([f"user-{number}" for number in numbers], table["user_id"].type)
        for name, column in ("user", pa.array(numbers)), ("user_id", ids), ("vector", vector_column(vectors)):
            table = table.set_column(table.column_names.index(name), name, column)
        parts.append(write_part(draft / "users", f"part-00000-{len(parts):05d}.parquet", table))
    for name in bundle.manifest["arrays"]:
        bundle.stored(name).share_to(draft / name)
    (bundle.version.folder / "vocabulary.parquet").share_to(draft / "vocabulary.parquet")
    publish(folder, draft, bundle.manifest | {"shards": {"users": parts}})


def milliseconds_a_call(model: dist_rec.ItemRecommender, users: int, rng: np.random.Generator) -> float:
    asked = [f"user-{number}" for number in rng.integers(users, size=CALLS)]
    start = process_time()
    for user in asked:
        model.recommend(user, unknown="fail")
    return 1000 * (process_time() - start) / CALLS


def main(scratch: Location) -> None:
    quietly("train", "tafa_rank", "data=demo", "model.dim=64", "epochs=1", "device=cpu", f"out={scratch}/run")
    bundle, models = Bundle.open(scratch / "run"), {}
    print(f"one recommend of {bundle.sizes.items:,} items, in CPU time")
    for users in USER_COUNTS:
        write_model(bundle, users, scratch / str(users))
        start, held = process_time(), pa.total_allocated_bytes()
        models[users] = dist_rec.ItemRecommender(f"{scratch}/{users}", device="cpu")
        megabytes = (pa.total_allocated_bytes() - held) / 1e6
        print(
            f"  {users:>9,} users load in {process_time() - start:.2f} s, with {megabytes:,.0f} MB of tables"
        )
    rng = np.random.default_rng(0)
    rounds = [
        [milliseconds_a_call(models[users], users, rng) for users in USER_COUNTS] for _ in range(ROUNDS)
    ]
    few, many = np.median(rounds, axis=0)
    print(f"  {few:.2f} ms with {USER_COUNTS[0]:,} users and {many:.2f} ms with {USER_COUNTS[1]:,}")
    print(f"  {many / few:.2f} times the cost")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Location.of(folder))
