"""The papers' models at full size, on generated data with planted topics.

python -m benchmarks.papers_scale FOLDER MODEL [STAGE ...] [size=1] [words=N] [judged=4000] [key=value ...]

MODEL is `tafa`, with the users, items and rows of the paper's largest set, or `polar` or `polar_hybrid`, with
a million articles, of which `judged` cite others. `size` multiplies those numbers, and `words` is the length
of a text. It runs the named stages, or else all: `prepare`, `train` (one epoch), `export` (for a sample),
`load` (calls in Python) and `tune` (two trials of one epoch, on Ray). A stage uses what earlier commands left
in FOLDER. Other keys go to `train` and `tune`, in place of those in `_KEYS`. Each stage is a command of its
own, and its processes are measured from outside, on Linux.
"""

import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import sleep

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import planted

STAGES = "prepare", "train", "export", "load", "tune"
_USERS = 75_258
_ITEMS = 64_443
_REVIEWS = 1_097_592
_ARTICLES = 1_000_000
_EXPORTED = {"tafa": 10_000, "polar": 2048, "polar_hybrid": 2048}
# What differs from the defaults, to fit the time. docs/speed.md gives the reasons.
_KEYS = {
    "tafa": ["batch_size=500", "lr=0.005", "valid_sample=4096"],
    "polar": [],
    "polar_hybrid": ["model.dim=64", "model.stand_ins=5"],
}
_GRIDS = {
    "tafa": {"model.encoder_dim": "50,100", "model.l2": "null", "model.lstm_dim": 32, "model.fusion_dim": 32},
    "polar": {"model.alpha": "1,2", "model.beta": 0.25},
    "polar_hybrid": {
        "lr": "0.003,0.01",
        "model.dim": 64,
        "model.temperature": 0.1,
        "model.word_dropout": 0.1,
        "model.near_negatives": 0.15,
    },
}
_ONE_CALL = """
import sys, time, dist_rec, dist_rec.api.entry
start = time.process_time()
model = dist_rec.load(sys.argv[1], device="cpu")
call = getattr(model, sys.argv[2])
call("1")
first = time.process_time()
for number in range(100):
    call(str(number))
print(f"loading and a first call: {first - start:.1f} s; a call: {10 * (time.process_time() - first):.1f} ms")
"""


def measured(*words: str) -> str:
    """Run Python, and describe its processes. Mapped files count as resident memory, and not as private."""
    command = psutil.Popen([sys.executable, *words])
    seconds: dict[psutil.Process, float] = {}
    resident = 0
    private = 0
    rounds = 0
    while command.poll() is None:
        with suppress(psutil.Error):
            if rounds % 10 == 0:
                seconds = dict.fromkeys([command, *command.children(recursive=True)], 0.0) | seconds
        for process in seconds:
            with suppress(psutil.Error, OSError, KeyError):
                seconds[process] = sum(process.cpu_times()[:2])
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                status = dict(line.split(":", 1) for line in lines)
                resident = max(resident, 1024 * int(status["VmHWM"].split()[0]))
                private = max(private, 1024 * int(status["RssAnon"].split()[0]))
        rounds += 1
        sleep(0.25)
    if command.returncode:
        raise SystemExit(f"{' '.join(words)} failed")
    return (
        f"{sum(seconds.values()):.0f} CPU s, {resident / 1e9:.2f} GB resident, {private / 1e9:.2f} GB private"
    )


@dataclass
class Benchmark:
    folder: Path
    model: str
    size: float
    words: int
    judged: int
    keys: list[str]

    @property
    def is_of_reviews(self) -> bool:
        return self.model == "tafa"

    @property
    def data(self) -> Path:
        return self.folder / ("reviews" if self.is_of_reviews else "articles")

    def command(self, *words: str) -> str:
        return measured("-m", "dist_rec", *words, "device=cpu", "cpus_per_worker=1")

    def prepare(self) -> str:
        raw = self.data / "raw"
        shutil.rmtree(self.data, ignore_errors=True)
        if self.is_of_reviews:
            planted.write_reviews(
                raw, *(round(self.size * n) for n in (_USERS, _ITEMS, _REVIEWS)), self.words
            )
        else:
            planted.write_articles(raw, round(self.size * _ARTICLES), self.judged, self.words)
        source = raw / ("reviews.parquet" if self.is_of_reviews else "articles")
        paths = f"data={source}", f"vectors={raw / 'vectors.bin'}", f"out={self.data / 'prepared'}"
        return self.command("prepare", *paths)

    def train(self) -> str:
        return self._fit("train", self.folder / self.model)

    def tune(self) -> str:
        grid = [f"search.{key}=[{values}]" for key, values in _GRIDS[self.model].items()]
        return self._fit("tune", self.folder / f"{self.model}_tuned", "trials=2", *grid)

    def _fit(self, verb: str, run: Path, *further: str) -> str:
        shutil.rmtree(run, ignore_errors=True)
        keys = {
            key.partition("=")[0]: key for key in ["epochs=1", "refit=false", *_KEYS[self.model], *self.keys]
        }
        figures = self.command(
            verb, self.model, f"data={self.data / 'prepared'}", f"out={run}", *keys.values(), *further
        )
        stored = sum(file.stat().st_size for file in (run / "model").rglob("*"))
        return f"{figures}; the model has {stored / 1e9:.2f} GB"

    def export(self) -> str:
        """Also count how much of the top 10 is of the user's or the query's topic."""
        if self.is_of_reviews:
            key, owner, entry = "users", "user_id", "item_id"
        else:
            key, owner, entry = "queries", "query_id", "article_id"
        count = round(self.size * (_USERS if self.is_of_reviews else _ARTICLES))
        topics = planted.REVIEW_TOPICS if self.is_of_reviews else planted.article_topics(count)
        asked = np.random.default_rng(2).permutation(count)[: _EXPORTED[self.model]]
        pq.write_table(pa.table({owner: asked}), file := self.folder / f"{key}.parquet")
        out = self.folder / f"{self.model}_lists.parquet"
        figures = self.command(
            "export", f"run={self.folder / self.model}", f"{key}={file}", f"out={out}", "k=10"
        )
        owners, entries = (
            ids.cast(pa.int64()).to_numpy() for ids in pq.read_table(out, columns=[owner, entry])
        )
        share = np.mean(owners % topics == entries % topics)
        return f"{figures}; {len(asked):,} lists, {share:.1%} on the topic, by chance {1 / topics:.2%}"

    def load(self) -> str:
        call = "recommend" if self.is_of_reviews else "related"
        return measured("-c", _ONE_CALL, str(self.folder / self.model), call)


def main(folder: str, model: str, *words: str) -> None:
    given = dict(word.split("=", 1) for word in words if "=" in word)
    size = float(given.pop("size", 1))
    length = int(given.pop("words", 8 if model == "tafa" else 16))
    judged = int(given.pop("judged", 4000))
    keys = [f"{key}={value}" for key, value in given.items()]
    benchmark = Benchmark(Path(folder), model, size, length, judged, keys)
    for stage in [word for word in words if "=" not in word] or STAGES:
        print(f"{model}, {stage}: {getattr(benchmark, stage)()}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
