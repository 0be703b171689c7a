"""`complete` against co-occurrence within baskets, on the later orders of a log that is split by date.

python -m benchmarks.baskets data=FILE [items=FILE] [key=value ...]

Three random lines of each test basket are given, and the figure is precision@10 on its other lines. Both
sides count the training and the validation rows. Co-occurrence first takes the best of its settings on the
validation baskets. Ours has no setting to choose. The times are of the processor, on one thread.
"""

import sys
import tempfile
from dataclasses import replace
from itertools import islice, product
from time import process_time
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array

from benchmarks.timing import quietly
from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.worker import new_task
from dist_rec.config import TrainConfig
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.basket_table import basket_unit, read_baskets
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.prepared import Prepared
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.carts import CartCase, K, cart_cases, precision
from dist_rec.models.basket_model import NO_BASKETS, BasketModel
from dist_rec.parallel.world import World
from dist_rec.search.selection import best_listed
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location
from dist_rec.training.basket_fit import save_baskets

_TUNING_BASKETS = 1000
_NOTHING = np.zeros(0, np.int64)


class Settings(NamedTuple):
    """A pair's count is divided by the basket's size and by each item's count, each to a power."""

    half_life: float  # as a share of the baskets
    size_power: float
    cart_power: float
    candidate_power: float


PLAIN = Settings(np.inf, 0, 0, 0)
COSINE = Settings(np.inf, 0, 0.5, 0.5)
GRID = [
    Settings(*values)
    for values in product((0.125, 0.25, 0.5), (0, 0.5), (0.25, 0.5, 1), (0, 0.125, 0.25, 0.375))
]


def cooccurrence(data: TrainingData, cases: list[CartCase], grid: list[Settings]) -> list[np.ndarray]:
    """Return every case's precision under each of the settings. No pair is pruned."""
    table = read_baskets(data, data.shards("users").read(HISTORY_COLUMNS))
    oldest_first = table.items.take(table.times.argsort(kind="stable"))
    baskets = counts_matrix(oldest_first, data.sizes.items)
    by_item = baskets.T.tocsr()
    carts = Ragged.from_arrays([case.cart for case in cases])
    wanted = Ragged.from_arrays([case.wanted for case in cases])
    ages = np.linspace(1, 0, len(table.times))
    precisions = []
    summed_for = None
    for settings in grid:
        if settings[:3] != summed_for:
            summed_for = settings[:3]
            weights = 0.5 ** (ages / settings.half_life) / oldest_first.lengths**settings.size_power
            counts = by_item @ weights + 0.3
            given = counts_matrix(carts, data.sizes.items, counts[carts.values] ** -settings.cart_power)
            sums: csr_array = given @ by_item @ diags_array(weights.astype(np.float32)) @ baskets
        scores = sums.data * (counts**-settings.candidate_power)[sums.indices]
        found = best_listed(Ragged(sums.indices, sums.indptr), scores, K, carts).items
        precisions.append(
            np.bincount(found.owners, wanted.contains(found.owners, found.values), len(cases)) / K
        )
    return precisions


def main(prepared: Prepared) -> None:
    task = new_task(model_command_config(TrainConfig, ["popular"]), prepared, World(torch.device("cpu")))
    training = task.data
    data = task.data = replace(training, last_split="valid")
    unit = basket_unit(data)
    tuning = list(islice(cart_cases(training, unit, "valid"), _TUNING_BASKETS))
    best = GRID[int(np.argmax([one.mean() for one in cooccurrence(training, tuning, GRID)]))]
    cases = list(cart_cases(data, unit, "test"))
    names = "co-occurrence, plain counts", "co-occurrence, cosine", "co-occurrence, tuned"
    rows = dict(zip(names, cooccurrence(data, cases, [PLAIN, COSINE, best]), strict=True))

    start = process_time()
    folder = task.scratch / "baskets"
    save_baskets(task, folder)
    model = BasketModel.stored_in(StoredArrays.open(folder), StoredArrays.open(folder / "catalogue"), unit)
    fitted = process_time()
    rows["complete"] = np.array([precision(model, case, case.cart, NO_BASKETS, _NOTHING) for case in cases])
    rows["complete, customer named"] = np.array(
        [
            precision(model, case, case.cart, model.own_baskets(case.log, data.targets), case.hidden)
            for case in cases
        ]
    )
    each = (process_time() - fitted) / (2 * len(cases))
    print(f"{len(cases):,} test baskets; tuned to {best}")
    print(f"fitting took {fitted - start:.1f} s, and a list {1000 * each:.2f} ms")
    tuned = rows[names[-1]]
    for name, values in rows.items():
        gain = (values - tuned) / tuned.mean()
        interval = 1.96 * gain.std(ddof=1) / len(gain) ** 0.5
        print(f"  {name:<30}{values.mean():.4f}  {gain.mean():+.1%} ± {interval:.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        quietly("prepare", *sys.argv[1:], "vectors=none", f"out={scratch}/prepared")
        main(Prepared.open(Location.of(f"{scratch}/prepared")))
