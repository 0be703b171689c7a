"""What each part of `tafa_rank` is worth: validation NDCG with one switch changed, over a few seeds.

usage: python -m benchmarks.rank_ablation SEEDS data=SOURCE [key=value ...]
"""

import sys
import tempfile
from statistics import mean

import torch

from benchmarks.timing import Silent
from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.worker import fit, new_task
from dist_rec.config import TrainConfig
from dist_rec.data.prepare.sources import locate, prepare
from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location

SWITCHES = [
    "",
    "hidden=0",
    "tied=false",
    "item_text=false",
    "user_text=false",
    "item_text=false user_text=false",
    "neighbour_dim=0",
    "trend=false",
    "disliked_input=0 disliked_target=0",
    "blend=false",
    "popularity=0 blend=false",
    "nce=0.01",
    "lstm=true",
]


def main(seeds: int, words: list[str]) -> None:
    data = prepare(locate(model_command_config(TrainConfig, ["tafa_rank", *words]), "reviews"))
    for switch in SWITCHES:
        changed, ends = [f"model.{word}" for word in switch.split()], []
        for seed in range(seeds):
            config = model_command_config(TrainConfig, ["tafa_rank", *words, *changed, f"seed={seed}"])
            with tempfile.TemporaryDirectory() as folder:
                task = new_task(config, data, World(torch.device("cpu")))
                ends.append(fit(task, Location.of(folder), Silent(), config.epochs))
        score, seconds = (
            mean(end.best["score"] for end in ends),
            mean(end.seconds / end.epoch for end in ends),
        )
        print(f"{switch or 'defaults':36} {score:.4f}  {seconds:.2f} s an epoch", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
