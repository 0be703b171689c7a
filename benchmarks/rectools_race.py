"""How soon `tafa_next` has the best validation NDCG@10 of RecTools' SASRec.

usage: python -m benchmarks.rectools_race PYTHON ROWS.parquet [key=value ...]

PYTHON is that of an environment with `rectools[torch]` and `pyarrow<18`, as it pins NumPy 1. The rows
have a split column, with one validation row for each user. RecTools is charged for its training alone, and
`tafa_next` for all that it does after `prepare`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.timing import fresh_loop, fresh_task
from dist_rec.storage.storage import Location


def main(python: str, file: str, words: list[str], folder: str) -> None:
    command = [python, "-I", str(Path(__file__).with_name("rectools_sasrec.py")), str(Path(file).resolve())]
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=folder).stdout
    best, their_seconds = map(float, said.split()[-2:])
    words = [f"data={file}", "validate_every=1", "valid_sample=null", *words]
    fresh_task("popular", [word for word in words if not word.startswith("model.")])  # prepares the data
    start, loop = perf_counter(), fresh_loop("tafa_next", [*words, "model.rerank=false"])
    loop.checkpoints.folder = Location(f"{folder}/checkpoints")
    loop.observer.on_epoch = lambda record: record["valid"]["ndcg@10"]["mean"] < best
    loop.run(loop.config.epochs, validate=True)
    taken, at = perf_counter() - start, loop.position
    print(f"to a validation NDCG@10 of {best:.4f}")
    print(f"  {'RecTools, SASRec':<28}{their_seconds:8.1f} s")
    print(
        f"  {'tafa_next, not re-ranked':<28}{taken:8.1f} s  {their_seconds / taken:5.1f} times as fast "
        f"({at.history[-1]['valid']['ndcg@10']['mean']:.4f} after {at.epoch} epochs)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2], sys.argv[3:], scratch)
