"""A training epoch of TAFA beside the plain one, on the same batches. Takes the keys of `train`.

python -m benchmarks.tafa_epoch data=reviews.parquet vectors=glove.6B.50d.txt
"""

import sys

import numpy as np
import torch

from benchmarks.plain_tafa import PlainTafa, plain_batch, plain_layout
from benchmarks.timing import compare, fresh_loop
from dist_rec.data.histories import Histories


def main(words: list[str]) -> None:
    loop = fresh_loop("tafa", words)
    config, data, device = loop.config, loop.task.data, loop.world.device
    plain = PlainTafa(loop.model.config, data.sizes, data.item_counts(all_rows=False))
    plain.load_state_dict(plain_layout(loop.model.state_dict()))
    optimizer = torch.optim.Adam(plain.to(device).parameters(), lr=config.lr)

    def plain_epoch() -> None:
        order = np.random.default_rng([config.seed, 0, 0])
        for rows, _ in loop.task.training.shuffled(config.batch_size, order):
            batch = plain_batch(Histories.from_table(rows).visible(False), plain.config, data.sizes)
            optimizer.zero_grad()
            plain(batch._replace(ratings=batch.ratings.to(device), words=batch.words.to(device))).backward()
            optimizer.step()

    def tuned_epoch() -> None:
        loop.position.step = 0
        loop.train_epoch()

    compare(f"tafa epoch, {data.sizes.users:,} users", plain_epoch, tuned_epoch)


if __name__ == "__main__":
    main(sys.argv[1:])
