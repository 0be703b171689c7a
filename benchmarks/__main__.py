"""Every speed benchmark, each in a process of its own.

python -m benchmarks [FOLDER] [device=cuda]

FOLDER holds the data of docs/results.md: reviews/NAME.parquet, articles/hepth and a file in vectors/.
Without it, the generated demo data stands in, which is too small to show much.
"""

import subprocess
import sys
from pathlib import Path


def main(arguments: list[str]) -> None:
    device = [word for word in arguments if word.startswith("device=")]
    [folder] = [Path(word) for word in arguments if word not in device] or [None]
    instruments = ratebeer = music = hepth = vectors = list[str]()
    if folder:
        instruments, music = (
            [f"data={folder}/reviews/{name}.parquet"] for name in ("instruments", "digital_music")
        )
        ratebeer = [f"data={folder}/reviews/ratebeer.parquet", "positive_above=3.95"]
        hepth, vectors = (
            [f"data={folder}/articles/hepth"],
            [f"vectors={min((folder / 'vectors').glob('*.txt*'))}"],
        )
    runs = [
        ["tafa_epoch", *instruments, *vectors, *device],
        ["tafa_epoch", *ratebeer, *vectors, *device],
        ["polar_speed", *hepth, *device],
        ["top_k", *device],
        ["approximate", *device],
        ["latency", *ratebeer, *device],
        ["latency", "tafa_next", *ratebeer, *device],
        ["many_users"],
        ["catch_up", *ratebeer, *device],
        ["catch_up", *music, *device],
        ["tune_overhead", *instruments, *device],
        ["prepare_speed"],
        ["prepare_speed", "files"],
        ["workers", "tafa", *ratebeer, *vectors],
    ]
    if "device=cuda" in device:
        runs += [
            ["precision", name, *data, *device]
            for name, data in (("tafa", ratebeer), ("tafa_rank", ratebeer), ("polar", hepth))
        ]
    for name, *words in dict.fromkeys(map(tuple, runs)):
        print(f"\n$ python -m benchmarks.{name}", *words, flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *words], check=True)


main(sys.argv[1:])
