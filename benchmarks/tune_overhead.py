"""20 trials of `tune`, with no early stopping, beside the same 20 runs in a plain loop.

python -m benchmarks.tune_overhead [MODEL ...] data=reviews.parquet

The time of `tune` includes any start of Ray, and testing, refitting and saving the winner.
"""

import sys
import tempfile

from benchmarks.timing import Silent, fresh_task, quietly, seconds
from dist_rec.commands.train.worker import fit
from dist_rec.commands.tune.grid import Ledger
from dist_rec.config import shown
from dist_rec.storage.storage import Location

_MODELS = "rp3beta", "tafa_rank"  # one that is fitted in a single call, and one that trains


def main(model: str, words: list[str], folder: Location) -> None:
    if fresh_task(model, words).model.learns_by_gradient:  # after this, neither pays for `prepare`
        words = ["epochs=20", "patience=null", *words]
    tuned = seconds(
        lambda: quietly("tune", model, *words, "trials=20", "scheduler=none", f"out={folder}/tuned")
    )

    def plain() -> None:
        for trial in Ledger(folder / "tuned").entries():
            values = [f"{key}={shown(value)}" for key, value in trial["values"].items()]
            task = fresh_task(model, words + values)
            fit(task, folder / str(trial["trial"]), Silent(), task.config.epochs)

    looped = seconds(plain)
    print(f"20 runs of {model}\n  {'a plain loop':<28}{looped:8.2f} s")
    print(f"  {'tune':<28}{tuned:8.2f} s  {tuned / looped - 1:+.0%} time")


if __name__ == "__main__":
    keys = [word for word in sys.argv[1:] if "=" in word]
    for name in [word for word in sys.argv[1:] if word not in keys] or _MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            main(name, keys, Location(scratch))
