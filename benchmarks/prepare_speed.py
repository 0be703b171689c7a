"""`prepare` of a million generated reviews of 60 words, given vectors, beside pandas; and start-up times.

python -m benchmarks.prepare_speed [ROWS]
python -m benchmarks.prepare_speed files [ROWS [FILES]]

pandas only reads the CSV file and cuts the text into lower-case words. Each way is a process of its own.
`files` compares one file with the same events, 30,000 by default, in 600 files of each format. It prints CPU
times within one process, so without the start of Python, which is the same for both.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.generated import write_reviews, write_word_vectors
from benchmarks.timing import compare, quietly, seconds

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


def write_gzipped_csv(table: pa.Table, path: Path) -> None:
    with pa.output_stream(path) as stream:
        pyarrow.csv.write_csv(table, stream)


_WRITERS = {
    "csv": pyarrow.csv.write_csv,
    "csv.gz": write_gzipped_csv,
    "parquet": pq.write_table,
    "jsonl": write_json_lines,
}


def small_files(folder: Path, rows: int = 30_000, files: int = 600) -> None:
    rng = np.random.default_rng(0)
    ids = {"user_id": rng.integers(rows // 10, size=rows), "item_id": rng.integers(500, size=rows)}
    table = pa.table(ids | {"timestamp": 1_700_000_000 + 60 * np.arange(rows)})

    def cpu_seconds(data: Path) -> float:
        shutil.rmtree(folder / "out", ignore_errors=True)
        start = process_time()
        quietly("prepare", f"data={data}", "vectors=none", f"out={folder / 'out'}")
        return process_time() - start

    def report(name: str, one: Path, many: Path) -> None:
        alone, split = np.min([[cpu_seconds(one), cpu_seconds(many)] for _ in range(2)], axis=0)
        print(f"  {name:<10}{alone:6.2f} s{split:6.2f} s{split / alone:6.1f} times", flush=True)

    print(f"{rows:,} events in one file and in {files:,}")
    for suffix, write in _WRITERS.items():
        one = folder / f"one.{suffix}"
        many = folder / f"many_{suffix}"
        write(table, one)
        many.mkdir()
        for number, part in enumerate(np.array_split(np.arange(rows), files)):
            write(table.slice(part[0], len(part)), many / f"{number}.{suffix}")
        report(suffix, one, many)
    one_zip = shutil.make_archive(str(folder / "one"), "zip", folder, "one.csv")
    many_zip = shutil.make_archive(str(folder / "many"), "zip", folder / "many_csv")
    report("zip", Path(one_zip), Path(many_zip))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:2] == ["files"]:
            small_files(Path(scratch), *map(int, sys.argv[2:]))
        else:
            main(int(sys.argv[1]) if sys.argv[1:] else 10**6, Path(scratch))
