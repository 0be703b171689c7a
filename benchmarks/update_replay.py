"""Regular updates against a full retraining and against no update, on the rows that come after them.

usage: python -m benchmarks.update_replay FOLDER MODEL ROWS.parquet [days=7] [key=value] [update.key=value]

The rows have times in seconds and a split column. The validation rows are replayed, so many `days` at a
time. FOLDER keeps the two trained runs, so that a second call only replays.
"""

import shutil
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dist_rec
from benchmarks.timing import quietly, seconds
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location

DAY = 86_400


def ndcg(run: Path, rows: pa.Table, positive_above: float) -> float:
    """Of the top 50. Unless users come back to items, it leaves out those of their earlier rows."""
    lists_repeats = Bundle.open(Location.of(run)).sizes.lists_repeats
    wanted, seen = defaultdict(set), defaultdict(set)
    for row in rows.to_pylist():
        if row["split"] != "test":
            seen[row["user_id"]].update(() if lists_repeats else [row["item_id"]])
        elif row.get("rating", np.inf) > positive_above and row.get("quantity", 1) > 0:
            wanted[row["user_id"]].add(row["item_id"])
    gains, totals = (
        1 / np.log2(np.arange(max(50, *map(len, wanted.values()))) + 2),
        defaultdict[str, float](float),
    )
    for row in dist_rec.ItemRecommender(run).recommend(list(wanted), 50, exclude=seen).to_list():
        totals[row["user_id"]] += gains[row["rank"] - 1] * (row["item_id"] in wanted[row["user_id"]])
    return float(np.mean([totals[user] / gains[: len(items)].sum() for user, items in wanted.items()]))


def trained(folder: Path, name: str, model: str, rows: pa.Table, words: list[str]) -> float:
    """Returns the seconds that preparing and training took."""
    if not (timed := folder / f"{name}.seconds").exists():
        pq.write_table(rows.drop_columns("split"), file := folder / f"{name}.parquet")
        taken = seconds(
            partial(quietly, "train", model, f"data={file}", f"out={folder / name}", "refit=true", *words)
        )
        timed.write_text(str(taken))
    return float(timed.read_text())


def main(folder: Path, model: str, file: str, words: list[str]) -> None:
    of_updates = [word.removeprefix("update.") for word in words if word.startswith("update.")]
    days = next((int(word.removeprefix("days=")) for word in words if word.startswith("days=")), 7)
    words = [word for word in words if not word.startswith(("update.", "days="))]
    rows, split = pq.read_table(file), pc.field("split")
    score = partial(
        ndcg, rows=rows, positive_above=float(dict(w.split("=") for w in words).get("positive_above", 3))
    )
    folder.mkdir(parents=True, exist_ok=True)
    trained(folder, "stale", model, rows.filter(split == "train"), words)
    print(f"no update          NDCG {score(folder / 'stale'):.4f}", flush=True)

    shutil.rmtree(run := folder / "updated", ignore_errors=True)
    shutil.copytree(folder / "stale", run, ignore=shutil.ignore_patterns("checkpoints"))
    valid = rows.filter(split == "valid").drop_columns("split")
    times = valid["timestamp"].to_numpy()
    periods = (times - times.min()) // (days * DAY)
    taken = []
    for period in np.unique(periods):
        pq.write_table(valid.filter(periods == period), new := folder / "new.parquet")
        taken.append(seconds(partial(quietly, "update", f"run={run}", f"data={new}", *of_updates)))
    print(
        f"{len(taken):>2} updates         NDCG {score(run):.4f}, a median of {np.median(taken):.1f} s each",
        flush=True,
    )

    whole = trained(folder, "retrained", model, rows.filter(split != "test"), words)
    print(f"retrained          NDCG {score(folder / 'retrained'):.4f}, in {whole:.0f} s")
    print(f"an update takes {np.median(taken) / whole:.1%} of that")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2], sys.argv[3], sys.argv[4:])
