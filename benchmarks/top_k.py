"""A default `export` of every user's top 50, beside `implicit`'s `recommend` on the same vectors.

python -m benchmarks.top_k run=RUN [rounds=2] [device=cuda]
python -m benchmarks.top_k wrmf data=gowalla.parquet model.dim=256    # it trains first, with these keys

The model must have vectors and no second stage. Both leave out seen items and write ids to Parquet. `export`
also reads the model from disk, computes the users' vectors unless they are stored, and builds its index.
`implicit` has everything in memory, and gets the batch size and the threads that are fastest on a sample.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from scipy.sparse import csr_matrix

from benchmarks.timing import compare, device_of, quietly, seconds
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location

K = 50
SAMPLED_USERS = 2000
BATCH_SIZES = 99, 500, SAMPLED_USERS  # `implicit` splits a batch of 100 or more among its threads


class Vectors:
    def __init__(self, run: str) -> None:
        bundle = Bundle.open(Location.of(run))
        numbers = np.arange(bundle.sizes.all_users)
        self.users = bundle.user_vectors(numbers)
        self.items = np.array(bundle.vectors("items"))
        self.user_ids = bundle.ids("users")
        self.item_ids = bundle.ids("items")
        self.seen = csr_matrix(counts_matrix(bundle.users().histories(numbers).items, len(self.items)))


def by_implicit(vectors: Vectors, out: Path) -> Callable[[], None]:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        peer = AlternatingLeastSquares(vectors.items.shape[1])
    peer.user_factors = vectors.users
    peer.item_factors = vectors.items

    def lists(count: int, batch_size: int, threads: tuple[int, int]) -> list[np.ndarray]:
        peer.num_threads, blas_threads = threads
        batches = np.split(np.arange(count), range(batch_size, count, batch_size))
        with threadpool_limits(blas_threads, "blas"):
            found = [peer.recommend(users, vectors.seen[users], N=K) for users in batches]
        return [np.concatenate(parts).ravel() for parts in zip(*found, strict=True)]

    cores = torch.get_num_threads()
    sampled = min(SAMPLED_USERS, len(vectors.users))
    settings = product(BATCH_SIZES, {(cores, 1), (1, cores)})
    best = min(settings, key=lambda setting: seconds(partial(lists, sampled, *setting)))
    print(f"implicit is fastest with batches of {best[0]}, {best[1][0]} threads, and {best[1][1]} for BLAS")

    def recommend() -> None:
        items, scores = lists(len(vectors.users), *best)
        users = vectors.user_ids.take(np.arange(len(vectors.users)).repeat(K))
        pq.write_table(
            pa.table({"user_id": users, "item_id": vectors.item_ids.take(items), "score": scores}), out
        )

    return recommend


def recall(vectors: Vectors, out: Path) -> float:
    """Return the share of a sample's exact lists that the export holds. A tie for a place counts."""
    users = np.sort(np.random.default_rng(0).permutation(len(vectors.users))[:SAMPLED_USERS])
    exported = pq.read_table(out)
    owners = pc.index_in(exported["user_id"], vectors.user_ids.take(users)).fill_null(-1).to_numpy()
    items = pc.index_in(exported["item_id"], vectors.item_ids).to_numpy()[owners >= 0]
    lists = Ragged.from_lengths(items, np.bincount(owners[owners >= 0], minlength=len(users)))
    exact_items = vectors.items.astype(np.float64)
    hits = places = 0
    for block in np.array_split(np.arange(len(users)), 16):
        scores = vectors.users[users[block]] @ exact_items.T
        scores[vectors.seen[users[block]].nonzero()] = -np.inf
        best = np.partition(scores, -K)[:, -K:]
        listed = lists.take(block)
        hits += np.count_nonzero(scores[listed.owners, listed.values] >= best.min(1)[listed.owners])
        places += np.count_nonzero(best > -np.inf)
    return hits / places


def main(words: list[str], folder: Path) -> None:
    device = f"device={device_of(words).type}"
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    run = keys.get("run", str(folder / "run"))
    if "run" not in keys:
        training = [word for word in words if not word.startswith("rounds=")]
        quietly("train", *training, "refit=false", f"out={run}")
    vectors = Vectors(run)
    ways: dict[str, Callable[[], object]] = {}
    if find_spec("implicit"):
        ways["implicit"] = by_implicit(vectors, folder / "implicit.parquet")
    out = folder / "export.parquet"
    ways["export"] = partial(quietly, "export", f"run={run}", f"out={out}", f"k={K}", "seen=hide", device)
    count, width = vectors.items.shape
    title = f"top {K} of {count:,} items x {width} for {len(vectors.users):,} users"
    compare(title, ways, int(keys.get("rounds", 2)), 2 * count * width * len(vectors.users))
    print(f"  the export's recall against a search in float64 is {recall(vectors, out):.5f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
