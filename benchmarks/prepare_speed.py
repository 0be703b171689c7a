"""`prepare` of a million generated reviews of 60 words, given vectors, beside pandas; and start-up times.

python -m benchmarks.prepare_speed [ROWS]
python -m benchmarks.prepare_speed files [ROWS]

pandas only reads the CSV file and cuts the text into lower-case words. Each way is a process of its own.
`files` compares one file with the same rows, 200,000 by default, in 2,000 files of each format.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.generated import write_reviews, write_word_vectors
from benchmarks.timing import compare, seconds

_SMALL_FILES = 2000
_PANDAS = "import sys, pandas; pandas.read_csv(sys.argv[1])['text'].str.lower().str.findall(r'\\w+')"


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def main(rows: int, folder: Path) -> None:
    raw = write_reviews(folder / "raw", rows, suffix="csv")
    write_word_vectors(folder / "vectors.txt")
    command = (
        "-m",
        "dist_rec.prepare",
        f"data={raw}",
        f"vectors={folder / 'vectors.txt'}",
        f"out={folder / 'out'}",
    )

    def prepare() -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)
        python(*command)

    ways = {"pandas": lambda: [python("-c", _PANDAS, file) for file in raw.glob("*.csv")], "prepare": prepare}
    compare(f"{rows:,} reviews", ways, rounds=2)
    for name, words in ("a cached prepare", command), ("train --help", ("-m", "dist_rec.train", "--help")):
        print(f"  {name:<28}{min(seconds(lambda: python(*words)) for _ in range(5)):8.2f} s")  # noqa: B023


def write_json_lines(table: pa.Table, path: Path) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))


def small_files(rows: int, folder: Path) -> None:
    table = pq.read_table(write_reviews(folder / "raw", rows))

    def prepare(data: Path) -> None:
        shutil.rmtree(folder / "out", ignore_errors=True)
        python("-m", "dist_rec.prepare", f"data={data}", "vectors=none", f"out={folder / 'out'}")

    writers = {"csv": pyarrow.csv.write_csv, "parquet": pq.write_table, "jsonl": write_json_lines}
    for suffix, write in writers.items():
        one, many = folder / f"one.{suffix}", folder / suffix
        write(table, one)
        many.mkdir()
        for number, part in enumerate(np.array_split(np.arange(rows), _SMALL_FILES)):
            write(table.slice(part[0], len(part)), many / f"{number}.{suffix}")
        ways = {f"{_SMALL_FILES:,} files": partial(prepare, many), "one file": partial(prepare, one)}
        compare(f"{rows:,} reviews as {suffix}", ways, rounds=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:2] == ["files"]:
            small_files(int(sys.argv[2]) if sys.argv[2:] else 200_000, Path(scratch))
        else:
            main(int(sys.argv[1]) if sys.argv[1:] else 10**6, Path(scratch))
