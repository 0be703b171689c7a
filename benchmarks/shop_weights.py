"""On the generated shop log, each model with the events' weights and with every like weighing 1.

python -m benchmarks.shop_weights [MODEL ...]

The figure is NDCG@10 on test purchases of products that the shopper had no earlier row of. Each side takes
the best of its model's settings below, by the same figure on validation purchases.
"""

import sys
import tempfile
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.timing import quietly
from dist_rec.data.demo.shop import shop_events

DATES = {"valid": "2024-10-01", "test": "2024-11-15"}
SIDES = {"flat": "events={view:1,cart:1,purchase:1}", "weighted": "events={view:1,cart:3,purchase:5}"}
_SETTINGS = {
    "popular": [""],
    "ease": [f"model.l2={l2}" for l2 in (100, 300, 1000, 3000)],
    "rp3beta": [f"model.alpha={alpha} model.beta=0" for alpha in (0.5, 1)],
    "wrmf": [f"model.dim=32 model.weight={w} model.l2={l2}" for w, l2 in ((3, 30), (10, 100), (30, 300))],
    "autorec": ["model.dim=32 lr=0.003 epochs=30"],
    "cdae": ["model.dim=32 lr=0.003 epochs=30"],
    "vaecf": ["model.dim=16 model.hidden_dim=64 lr=0.003 epochs=30"],
    "cml": ["model.dim=32 lr=0.003 epochs=30"],
    "tafa_rank": ["model.dim=32 epochs=20"],
}


def first_purchases(split: str) -> dict[str, set[str]]:
    """Of each shopper, the products that they bought in the split and had no row of before it."""
    moments = {
        name: datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp() for name, day in DATES.items()
    }
    start, end = moments[split], moments["test"] if split == "valid" else np.inf
    rows, bought = shop_events().to_pylist(), defaultdict(set)
    earlier = {(row["user_id"], row["item_id"]) for row in rows if row["timestamp"] < start}
    for row in rows:
        is_new = (row["user_id"], row["item_id"]) not in earlier
        if row["event"] == "purchase" and start <= row["timestamp"] < end and is_new:
            bought[row["user_id"]].add(row["item_id"])
    return bought


def ndcg_on_purchases(run: Path, split: str, bought: dict[str, set[str]]) -> np.ndarray:
    """One figure for each shopper of `bought`."""
    quietly("export", f"run={run}", f"split={split}", "k=10", f"out={run}-{split}.parquet", "device=cpu")
    gains, discounts = dict.fromkeys(bought, 0.0), 1 / np.log2(np.arange(10) + 2)
    for row in pq.read_table(f"{run}-{split}.parquet").to_pylist():
        if row["item_id"] in bought.get(row["user_id"], ()):
            gains[row["user_id"]] += discounts[row["rank"] - 1]
    return np.array([gain / discounts[: len(bought[user])].sum() for user, gain in gains.items()])


def train(model: str, settings: str, side: str, run: Path) -> Path:
    dates = [f"{split}_from={day}" for split, day in DATES.items()]
    quietly(
        "train", model, "data=demo_shop", *dates, SIDES[side], *settings.split(), "refit=false", f"out={run}"
    )
    return run


def main(models: list[str], folder: Path) -> None:
    bought = {split: first_purchases(split) for split in DATES}
    print(f"NDCG@10 on the test purchases of {len(bought['test']):,} shoppers: flat, weighted, the gain")
    for model in models:
        scores = []
        for side in SIDES:
            runs = [
                train(model, settings, side, folder / f"{model}-{side}-{number}")
                for number, settings in enumerate(_SETTINGS[model])
            ]
            best = max(runs, key=lambda run: ndcg_on_purchases(run, "valid", bought["valid"]).mean())
            scores.append(ndcg_on_purchases(best, "test", bought["test"]))
        gain = scores[1] - scores[0]
        interval = 1.96 * gain.std(ddof=1) / len(gain) ** 0.5
        means = f"{scores[0].mean():.4f}  {scores[1].mean():.4f}"
        print(f"  {model:<10}{means}  {gain.mean():+.4f} ± {interval:.4f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or list(_SETTINGS), Path(scratch))
