"""The second stage of a saved `tafa_next` for a block of users, on the host and on a GPU.

python -m benchmarks.second_stage RUN [OUT.json]

It gives the microseconds that a user takes after the search, and the share of places where the lists agree.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import compare
from dist_rec.core.devices import local_device
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.searching import Searching
from dist_rec.storage.storage import Location

USERS = 4096
K = 50


def main(run: str, out: str | None = None) -> None:
    bundle = Bundle.open(Location.of(run))
    on_host, on_gpu = (
        SavedItems(bundle, Searching("torch", 1, K, device))
        for device in (torch.device("cpu"), local_device("cuda"))
    )
    rows = np.arange(min(USERS, bundle.sizes.all_users))
    engine = Engine.of(on_gpu).over(rows)
    queries = engine.users.vectors
    hidden = engine.hidden()
    found = on_gpu.index().search(queries, on_gpu.model.pool, hidden).items
    users = engine.users.read_by(on_gpu.model.reads_repeats, rows)
    ways = {
        name: partial(items.second_stage.rank, users, queries, items.vectors, found, K, hidden)
        for name, items in {"host": on_host, "gpu": on_gpu}.items()
    }
    expected, lists = (way().items.padded(K)[0] for way in ways.values())
    seconds = compare(f"the second stage for {len(rows):,} users", ways, rounds=3)
    figures = {f"{name}_us": round(1e6 * value / len(rows), 1) for name, value in seconds.items()}
    figures["same_places"] = round(float((lists == expected).mean()), 4)
    print(figures)
    if out:
        Path(out).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
