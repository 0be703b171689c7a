"""The steps that `tafa_rank` needs for one validation NDCG, by batch size. Takes the keys of `train`.

python -m benchmarks.batch_size 1,8 data=video_games.parquet epochs=16

The first argument lists multiples of the default batch. Each has the rate that `scale_batch` would give it.
The mark is 98% of the best NDCG that the first multiple reaches.
"""

import sys
import tempfile

from benchmarks.timing import fresh_loop
from dist_rec.commands.command import model_command_config
from dist_rec.config import TrainConfig
from dist_rec.storage.storage import Location
from dist_rec.training.batch_size import scaled

_SHARE = 0.98


def curve(words: list[str], scale: int) -> list[tuple[int, float]]:
    """The steps done and the NDCG, at each validation."""
    config = scaled(model_command_config(TrainConfig, ["tafa_rank", *words]), scale)
    loop = fresh_loop("tafa_rank", [*words, f"batch_size={config.batch_size}", f"lr={config.lr}"])
    with tempfile.TemporaryDirectory() as folder:
        loop.checkpoints.folder = Location(folder)
        loop.run(config.epochs, validate=True)
    validated = [record for record in loop.position.history if "score" in record]
    return [(record["epoch"] * loop.task.steps, record["score"]) for record in validated]


def main(scales: str, *words: str) -> None:
    mark = 0.0
    for scale in map(int, scales.split(",")):
        points = curve(list(words), scale)
        best_steps, best = max(points, key=lambda point: point[1])
        mark = mark or _SHARE * best
        needed = next((f"{steps:,} steps" for steps, score in points if score >= mark), "not reached")
        print(f"{scale:>3} times the batch: {mark:.4f} {needed}; best {best:.4f} after {best_steps:,} steps")
        print("   ", "  ".join(f"{steps}: {score:.4f}" for steps, score in points), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
