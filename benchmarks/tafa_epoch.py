"""A training epoch of TAFA beside the plain one, with the same batch size. Takes the keys of `train`.

python -m benchmarks.tafa_epoch data=reviews.parquet vectors=glove.6B.50d.txt [rounds=3] [release=CHECKOUT]
"""

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.apart import apart, plain_twin_apart
from benchmarks.plain_tafa import PlainTafa, plain_batch, plain_layout
from benchmarks.timing import compare, fresh_loop
from dist_rec.data.interactions.histories import Histories
from dist_rec.storage.storage import Location
from dist_rec.training.loop import Loop


def operations(loop: Loop) -> float:
    """Of the matrix products of an epoch, without padding. The backward pass has two for each forward one."""
    config, sizes, total = loop.model.config, loop.model.sizes, 0
    state, fused = 2 * config.lstm_dim, config.fusion_dim
    for batch, users in loop.task.host_batches(0):
        words, reviews = (len(part.values) for part in batch.reviews[:2]) if batch.reviews else (0, 0)
        distinct = len(batch.reviews.words.distinct) if batch.reviews else 0  # each is projected once
        total += distinct * state * 4 * sizes.vector_dim
        total += words * state * (4 * config.lstm_dim + state)
        total += reviews * state * (4 * (state + config.lstm_dim) + state)
        total += users * (
            config.encoder_dim * (state + fused) + fused * (state + 2 * fused + 2 * sizes.items)
        )
    return 2 * 3 * total


def plain_epoch(words: list[str]) -> Callable[[], None]:
    loop = fresh_loop("tafa", words)
    config, data, device = loop.config, loop.task.data, loop.world.device
    plain = PlainTafa(loop.model.config, data.sizes, loop.task.data.item_counts())
    plain.load_state_dict(plain_layout(loop.model.state_dict()))
    optimizer = torch.optim.Adam(plain.to(device).parameters(), lr=config.lr)

    def epoch() -> None:
        order = np.random.default_rng([config.seed, 0, 0])
        for rows, _ in loop.task.training.shuffled(config.batch_size, order):
            batch = plain_batch(Histories.from_table(rows).through("train"), plain.config, data.sizes)
            optimizer.zero_grad()
            plain(batch._replace(ratings=batch.ratings.to(device), words=batch.words.to(device))).backward()
            optimizer.step()

    return epoch


def main(words: list[str]) -> None:
    own = dict(word.split("=", 1) for word in words if word.startswith(("rounds=", "release=")))
    words = [word for word in words if word.partition("=")[0] not in own]
    loop = fresh_loop("tafa", words)

    def tuned_epoch() -> None:
        loop.position.step = 0
        loop.train_epoch()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as rivals:
        twin = rivals.enter_context(plain_twin_apart())
        twin(f"from benchmarks.tafa_epoch import plain_epoch; epoch = plain_epoch({words})")
        ways = {"plain TAFA": partial(twin, "epoch()"), "tafa": tuned_epoch}
        if "release" in own:
            release = rivals.enter_context(apart(Path(own["release"]), DIST_REC_STORAGE=f"{folder}/release"))
            release(f"from benchmarks.timing import fresh_loop; loop = fresh_loop('tafa', {words})")
            ways["the release"] = partial(release, "loop.position.step = 0; loop.train_epoch()")
        title = f"tafa epoch, {loop.model.sizes.users:,} users"
        best = compare(title, ways, rounds=int(own.get("rounds", 3)), operations=operations(loop))
        if "release" in own:
            print(f"  tafa is {best['the release'] / best['tafa']:.2f} times as fast as the release")

        loop.position.step = 0
        loop.checkpoints.folder = Location(f"{folder}/checkpoints")
        loop.observer.on_epoch = lambda record: True
        loop.run(epochs=4, validate=True)
    whole = min(np.diff([record["seconds"] for record in loop.position.history]))
    print(f"  {'with validation, checkpoint':<28}{whole:8.2f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
