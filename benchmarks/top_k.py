"""`export` of an exact top 50 without seen items, beside `implicit`'s `recommend` on the same vectors.

python -m benchmarks.top_k [device=cuda]

Both write ids to Parquet. `export` also reads its model from disk; `implicit` has it in memory. `implicit`
and FAISS are left out where they are not installed.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_matrix

from benchmarks.timing import compare, device_of, quietly
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location

ITEMS, WIDTH, USERS, K = 64_443, 256, 16_384, 50


def trained(folder: Path, device: str) -> Path:
    """Any model with vectors of this width would do, and `cml` needs no further package."""
    rows = np.arange(USERS * 12)
    items = np.where(rows < ITEMS, rows, np.random.default_rng(0).integers(ITEMS, size=len(rows)))
    table = pa.table({"user_id": rows % USERS, "item_id": items, "split": ["train"] * len(rows)})
    pq.write_table(table, folder / "a.parquet")
    settings = f"model.dim={WIDTH - 1}", "epochs=1", "refit=false", device
    quietly("train", "cml", f"data={folder / 'a.parquet'}", f"out={folder / 'run'}", *settings)
    return folder / "run"


def by_implicit(run: Path, out: Path) -> Callable[[], None]:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    bundle = Bundle.open(Location.of(run))
    with threadpool_limits(1, "blas"):
        peer = AlternatingLeastSquares(WIDTH)
    peer.user_factors = bundle.vectors("users")
    peer.item_factors = bundle.vectors("items")
    user_ids = bundle.ids("users")
    item_ids = bundle.ids("items")
    seen = Ragged.from_arrow(pa.concat_tables(bundle.shards("users").read(["items"]))["items"])
    matrix = csr_matrix(counts_matrix(seen, ITEMS))

    def recommend() -> None:
        with threadpool_limits(1, "blas"):  # as it asks, since it has threads of its own
            found, scores = peer.recommend(np.arange(USERS), matrix, N=K)
        lists = {
            "user_id": user_ids.take(np.arange(USERS).repeat(K)),
            "item_id": item_ids.take(found.ravel()),
        }
        pq.write_table(pa.table(lists | {"score": scores.ravel()}), out)

    return recommend


def main(words: list[str], folder: Path) -> None:
    device = f"device={device_of(words).type}"
    run = trained(folder, device)
    ways: dict[str, Callable[[], object]] = {}
    if find_spec("implicit"):
        ways["implicit"] = by_implicit(run, folder / "implicit.parquet")
    for index in ("torch", "faiss") if find_spec("faiss") else ("torch",):
        keys = f"run={run}", f"out={folder / index}.parquet", f"index={index}", device
        ways[f"export index={index}"] = partial(quietly, "export", *keys)
    compare(f"top {K} of {ITEMS:,} items x {WIDTH} for {USERS:,} users", ways, 2, 2 * ITEMS * WIDTH * USERS)
    if "implicit" in ways:
        theirs = pq.read_table(folder / "implicit.parquet")["item_id"].to_numpy()
        ours = pq.read_table(folder / "torch.parquet")["item_id"].to_numpy()
        print(f"  {(theirs == ours).mean():.2%} of the entries are the same")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
