"""How soon `tafa_rank` has the validation NDCG that a grid search of WRMF finds. Takes the keys of `train`.

python -m benchmarks.catch_up data=reviews.parquet

The search is charged only for `implicit`'s fitting. `tafa_rank` is charged for all it does after `prepare`.
"""

import sys
import tempfile
from itertools import product
from time import perf_counter

from benchmarks.timing import fresh_loop, seconds
from dist_rec.commands.command import model_command_config
from dist_rec.commands.hardware import this_process
from dist_rec.commands.train.worker import new_task
from dist_rec.config import TrainConfig
from dist_rec.data.prepare.sources import locate, prepare
from dist_rec.storage.storage import Location


def main(words: list[str], folder: str) -> None:
    searching, best = 0.0, 0.0
    for dim, l2, weight in product((64, 256), (30, 100, 300), (10, 30, 100, 300)):
        config = model_command_config(
            TrainConfig, ["wrmf", *words, f"model.dim={dim}", f"model.l2={l2}", f"model.weight={weight}"]
        )
        if not searching:
            data = prepare(locate(config, "reviews", word_vectors=False))
        task = new_task(config, data, this_process(config))
        searching += seconds(lambda: task.model.fit(task.data, seed=0))  # noqa: B023
        task.model.to(task.world.device)
        best = max(best, task.validation()["score"])
    start, loop = perf_counter(), fresh_loop("tafa_rank", words)
    loop.checkpoints.folder = Location(folder)
    loop.observer.on_epoch = lambda record: record.get("score", 0) < best
    loop.run(loop.config.epochs, validate=True)
    taken, at = perf_counter() - start, loop.position
    print(f"to a validation NDCG of {best:.4f}, {data.sizes.users:,} users")
    print(f"  {'implicit, 24 points':<28}{searching:8.2f} s")
    print(
        f"  {'tafa_rank':<28}{taken:8.2f} s  {searching / taken:5.2f} times as fast "
        f"({at.best['score']:.4f} after {at.epoch} epochs)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], scratch)
