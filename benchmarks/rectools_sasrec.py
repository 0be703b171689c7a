"""RecTools' SASRec until its validation NDCG@10 levels off. `rectools_race` runs this.

The last line printed has its best score, and the seconds of training that led to it.
"""

import sys
from time import perf_counter

import numpy as np
import pandas as pd
from rectools.dataset import Dataset
from rectools.models import SASRecModel

EPOCHS_BETWEEN_SCORES, PATIENCE = 3, 2


def main(file: str) -> None:
    rows = pd.read_parquet(file)
    train, valid = (rows[rows["split"] == split] for split in ("train", "valid"))
    dataset = Dataset.construct(
        train.assign(weight=1.0, datetime=pd.to_datetime(train["timestamp"], unit="s"))
    )
    model = SASRecModel(
        n_factors=64,
        session_max_len=20,
        dropout_rate=0.3,
        lr=0.003,
        n_heads=2,
        loss="sampled_softmax",
        n_negatives=64,
    )
    best, best_seconds, seconds, waited = 0.0, 0.0, 0.0, 0
    while waited < PATIENCE:
        start = perf_counter()
        model.fit_partial(dataset, min_epochs=EPOCHS_BETWEEN_SCORES, max_epochs=EPOCHS_BETWEEN_SCORES)
        seconds += perf_counter() - start
        lists = model.recommend(valid["user_id"].unique(), dataset, k=10, filter_viewed=True)
        ranks = lists.merge(valid, on=["user_id", "item_id"])["rank"]
        score = (1 / np.log2(ranks + 1)).sum() / len(valid)
        print(f"RecTools: {score:.4f} after {seconds:.0f} s", file=sys.stderr, flush=True)
        best, best_seconds, waited = (score, seconds, 0) if score > best else (best, best_seconds, waited + 1)
    print(best, best_seconds)


if __name__ == "__main__":
    main(sys.argv[1])
