"""The speed benchmarks, one after the other, each in a process of its own.

python -m benchmarks [FOLDER] [device=cuda]

FOLDER holds the data of docs/results.md: reviews/NAME.parquet, next/beer.parquet with beer_items.parquet,
articles/hepth and a file in vectors/. Without it, generated data stands in, which is too small to show much.
"""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

import pyarrow.parquet as pq

from dist_rec.data.demo.shop import shop_catalogue, shop_events

APART = """
Run apart, since they take hours or need more than this environment: cluster, projection, batch_size and
rectools_race (docs/speed.md). The benchmarks of accuracy are in docs/results.md."""


@dataclass
class Inputs:
    """The keys that name each data set. Without any, a command takes its demo data."""

    log: list[str]  # dated rows with a catalogue
    instruments: list[str] = field(default_factory=list)
    ratebeer: list[str] = field(default_factory=list)
    music: list[str] = field(default_factory=list)
    hepth: list[str] = field(default_factory=list)
    vectors: list[str] = field(default_factory=list)


def find_inputs(folder: Path | None, scratch: Path) -> Inputs:
    file = scratch / "log.parquet"
    if folder:
        rows = pq.read_table(folder / "next/beer.parquet").drop_columns("split")
        log = [f"items={folder}/next/beer_items.parquet", "positive_above=3.95"]
    else:
        rows, log = shop_events(), [f"items={scratch}/catalogue.parquet"]
        pq.write_table(shop_catalogue(), scratch / "catalogue.parquet")
    pq.write_table(rows, file)
    inputs = Inputs([f"data={file}", *log])
    if folder:
        inputs.instruments = [f"data={folder}/reviews/instruments.parquet"]
        inputs.ratebeer = [f"data={folder}/reviews/ratebeer.parquet", "positive_above=3.95"]
        inputs.music = [f"data={folder}/reviews/digital_music.parquet"]
        inputs.hepth = [f"data={folder}/articles/hepth"]
        inputs.vectors = [f"vectors={min((folder / 'vectors').glob('*.txt*'))}"]
    return inputs


def commands(data: Inputs, scratch: Path, device: list[str]) -> list[list[str]]:
    """Each is a benchmark's name and its arguments, or a `train` of a model that later ones serve."""
    rank, following, hybrid = (str(scratch / name) for name in ("tafa_rank", "tafa_next", "polar_hybrid"))
    slow_rounds = ["rounds=1"] if data.ratebeer else []  # an epoch of the plain TAFA takes two minutes there
    found = [
        ["tafa_epoch", *data.instruments, *data.vectors, *device],
        ["tafa_epoch", *slow_rounds, *data.ratebeer, *data.vectors, *device],
        ["polar_speed", *data.hepth, *data.vectors, *device],
        ["top_k", "tafa_rank", *data.music, "epochs=2", *device],
        ["shared_cores", "tafa_next", *data.log],
        ["approximate", *device],
        ["filters"],
        ["catch_up", *data.ratebeer, *device],
        ["catch_up", *data.music, *device],
        ["tune_overhead", *data.instruments, *device],
        ["prepare_speed"],
        ["prepare_speed", "files"],
        ["workers", "tafa", *data.ratebeer, *data.vectors],
        ["many_users"],
        ["loading"],
        # Serving costs the same however long a model has trained.
        ["train", "tafa_rank", *data.ratebeer, "epochs=1", "refit=false", f"out={rank}", *device],
        ["train", "tafa_next", *data.log, "epochs=1", f"out={following}", *device],
        [
            "train",
            "polar_hybrid",
            *data.hepth,
            *data.vectors,
            "epochs=1",
            "model.cnn_share=0",
            f"out={hybrid}",
            *device,
        ],
        ["latency", rank],
        ["latency", following],
        ["article_latency", hybrid],
        ["update_scale", *data.log],
    ]
    if shutil.which("wrk"):
        found.append(["server_load", following, "plain", "single", "ray", "swaps"])
    else:
        print("server_load is left out: it needs the load generator wrk on the PATH")
    if "device=cuda" in device:
        models = ("tafa", data.ratebeer), ("tafa_rank", data.ratebeer), ("polar", data.hepth)
        found += [["precision", name, *words, *device] for name, words in models]
    return [list(command) for command in dict.fromkeys(map(tuple, found))]


def succeeds(name: str, words: list[str]) -> bool:
    module = "dist_rec.train" if name == "train" else f"benchmarks.{name}"
    print(f"\n$ python -m {module}", *words, flush=True)
    start = monotonic()
    # What the product says of its progress is shown only if it fails.
    results = subprocess.DEVNULL if name == "train" else None
    ended = subprocess.run(
        [sys.executable, "-m", module, *words], stdout=results, stderr=subprocess.PIPE, text=True
    )
    print(ended.stderr if ended.returncode else f"({monotonic() - start:.0f} s in all)", flush=True)
    return not ended.returncode


def main(arguments: list[str], scratch: Path) -> None:
    device = [word for word in arguments if word.startswith("device=")]
    [folder] = [Path(word) for word in arguments if word not in device] or [None]
    planned = commands(find_inputs(folder, scratch), scratch, device)
    failed = [name for name, *words in planned if not succeeds(name, words)]
    print(APART)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary))
