"""20 trials of `tune`, with Ray's start and no early stopping, beside the same 20 runs in a plain loop.

python -m benchmarks.tune_overhead data=reviews.parquet
"""

import sys
import tempfile

from benchmarks.timing import Silent, fresh_loop, quietly, seconds
from dist_rec.commands.tune.grid import Ledger
from dist_rec.config import shown
from dist_rec.storage.storage import Location


def main(words: list[str], folder: Location) -> None:
    words = ["epochs=20", "patience=null", *words]
    fresh_loop("tafa_rank", words)  # so that neither pays for `prepare`
    tuned = seconds(
        lambda: quietly("tune", "tafa_rank", *words, "trials=20", "scheduler=none", f"out={folder}/tuned")
    )

    def plain() -> None:
        for trial in Ledger(folder / "tuned").entries():
            loop = fresh_loop(
                "tafa_rank", words + [f"{key}={shown(value)}" for key, value in trial["values"].items()]
            )
            loop.checkpoints.folder = folder / str(trial["trial"])
            loop.observer = Silent()
            loop.run(loop.config.epochs, validate=True)

    looped = seconds(plain)
    print(f"20 runs of tafa_rank\n  {'a plain loop':<28}{looped:8.2f} s")
    print(f"  {'tune':<28}{tuned:8.2f} s  {tuned / looped - 1:+.0%} time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Location(scratch))
