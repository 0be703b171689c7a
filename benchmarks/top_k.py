"""`export` of an exact top 50 without seen items, beside `implicit`'s `recommend` on the same vectors.

python -m benchmarks.top_k [device=cuda]

Both write ids to Parquet. `export` also reads its model from disk; `implicit` has it in memory.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.timing import compare, device_of, quietly
from dist_rec.data.matrices import counts_matrix
from dist_rec.data.ragged import Ragged
from dist_rec.io.storage import Location
from dist_rec.serving.bundle import Bundle

ITEMS, WIDTH, USERS, K = 64_443, 256, 16_384, 50


def main(words: list[str], folder: Path) -> None:
    rng, rows = np.random.default_rng(0), np.arange(USERS * 12)
    items = np.where(rows < ITEMS, rows, rng.integers(ITEMS, size=len(rows)))
    pq.write_table(
        pa.table({"user_id": rows % USERS, "item_id": items, "split": ["train"] * len(rows)}),
        folder / "a.parquet",
    )
    settings = f"model.dim={WIDTH - 1}", "model.iterations=1", "model.l2=0.1"
    quietly("train", "wrmf", f"data={folder / 'a.parquet'}", f"out={folder / 'run'}", *settings)
    bundle = Bundle.open(Location.of(folder / "run"))
    with threadpool_limits(1, "blas"):
        peer = AlternatingLeastSquares(WIDTH)
    peer.user_factors, peer.item_factors = bundle.vectors("users"), bundle.vectors("items")
    user_ids, item_ids = bundle.ids("users"), bundle.ids("items")
    seen = Ragged.from_arrow(pa.concat_tables(bundle.shards("users").read(["items"]))["items"])
    matrix = csr_matrix(counts_matrix(seen, ITEMS))

    def by_implicit() -> None:
        with threadpool_limits(1, "blas"):  # as it asks, since it has threads of its own
            found, scores = peer.recommend(np.arange(USERS), matrix, N=K)
        lists = {
            "user_id": user_ids.take(np.arange(USERS).repeat(K)),
            "item_id": item_ids.take(found.ravel()),
        }
        pq.write_table(pa.table(lists | {"score": scores.ravel()}), folder / "implicit.parquet")

    def export(index: str) -> None:
        quietly(
            "export",
            f"run={folder / 'run'}",
            f"out={folder / index}.parquet",
            f"index={index}",
            f"device={device_of(words).type}",
        )

    ways = {
        "implicit": by_implicit,
        "export index=torch": lambda: export("torch"),
        "export index=faiss": lambda: export("faiss"),
    }
    compare(f"top {K} of {ITEMS:,} items x {WIDTH} for {USERS:,} users", ways, 2, 2 * ITEMS * WIDTH * USERS)
    lists = [
        pq.read_table(folder / f"{name}.parquet")["item_id"].to_numpy() for name in ("implicit", "torch")
    ]
    print(f"  {(lists[0] == lists[1]).mean():.2%} of the entries are the same")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
