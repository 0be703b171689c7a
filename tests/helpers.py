"""What several test files use."""

import csv
import gc
import json
import math
import socket
import subprocess
import sys
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from dist_rec.commands.command import model_command_config
from dist_rec.commands.main import main
from dist_rec.commands.train.worker import new_task
from dist_rec.config import TrainConfig
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.prepared import Prepared, vector_column
from dist_rec.models.bundle import Bundle
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import as_tensor
from dist_rec.storage.storage import Location

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
# A refit doubles the time of a test, and most tests set served lists beside the run's own metrics.
SMALL_TAFA = [
    "model.encoder_dim=24",
    "model.lstm_dim=6",
    "model.fusion_dim=16",
    "lr=0.01",
    "batch_size=40",
    "refit=false",
    "device=cpu",
]
SMALL_RANK = ["model.dim=16", "model.text_dim=12", "batch_size=40", "lr=0.02", "refit=false", "device=cpu"]
SMALL_NEXT = [
    *SMALL_RANK,
    "model.sequence_dim=16",
    "model.catalogue_dim=8",
    "model.dropout=0.1",
    "refit=true",
]
SMALL_POLAR = ["epochs=3", "patience=null", "refit=false", "device=cpu"]


class Quiet:
    """An observer that only keeps the epochs."""

    def __init__(self):
        self.records = []

    def on_message(self, message):
        pass

    def on_progress(self, label, done, total):
        pass

    def on_epoch(self, record):
        self.records.append(record)
        return True


def run(*words):
    assert main([str(word) for word in words]) == 0


def run_process(verb, *words, **options):
    command = [sys.executable, "-m", f"dist_rec.{verb}", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def run_until_killed(target, condition, *words):
    """Run a command that gets SIGKILL just after a call of `target` whose `args` meet `condition`."""
    module, _, name = target.partition(":")
    code = f"""
import os, sys, {module} as module
from dist_rec.commands.main import main
def killing(*args, real=module.{name}, **options):
    result = real(*args, **options)
    if {condition}:
        os.kill(os.getpid(), 9)
    return result
module.{name} = killing
main(sys.argv[1:])
"""
    result = subprocess.run([sys.executable, "-c", code, *map(str, words)], capture_output=True, timeout=400)
    assert result.returncode == -9, result.stderr.decode()


def leave_process_group():
    """gloo's threads need Python to free the last collective's tensors, and abort if it is shutting down."""
    torch.distributed.barrier()
    gc.collect()  # a model in a cycle would keep the group and its threads alive
    torch.distributed.destroy_process_group()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def task_for(name, folder, *words, world=None):
    config = model_command_config(TrainConfig, [name, *words])
    return new_task(config, Prepared.open(Location.of(folder)), world or World(torch.device("cpu")))


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def manifest(folder):
    return json.loads((folder / "_manifest.json").read_text())


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def model_files(folder):
    """The folder of the current version of a RUN's model, or of a model folder."""
    files = Bundle.open(Location.of(str(folder))).version.folder
    return Path(files.uri) if files.is_local else files


def weights(folder):
    stored = Bundle.open(Location.of(str(folder))).stored("weights")
    return {name: as_tensor(array) for name, array in stored.items()}


def saved_items(folder):
    """The current version's items, with their `vector` if it has any."""
    bundle = Bundle.open(Location.of(str(folder)))
    vectors = bundle.stored("items").get("vectors")
    items = bundle.table("items")
    return items if vectors is None else items.append_column("vector", vector_column(vectors))


def saved_users(folder):
    """The current version's users, with their `vector` if it has any."""
    bundle = Bundle.open(Location.of(str(folder)))
    users = pa.concat_tables(bundle.users().read(HISTORY_COLUMNS))
    if not bundle.model_class.has_vectors:
        return users
    return users.append_column("vector", vector_column(bundle.vectors("users")))


def same_weights(one, other):
    first, second = weights(one), weights(other)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def snapshot(folder):
    folder = Location.of(folder)
    return {file.uri.removeprefix(f"{folder}/"): file.read_bytes() for file in folder.files()}


def prepared_users(folder):
    return pa.concat_tables(Prepared.open(Location.of(folder)).shards("users").read())


def prepared_rows(folder):
    """A prepared review folder as one dict for each user and item."""
    items = pq.read_table(folder / "items.parquet")["item_id"].to_pylist()
    words = [None, *pq.read_table(folder / "vocabulary.parquet")["word"].to_pylist()]
    return [
        {
            "user_id": user["user_id"],
            "item_id": items[item],
            "liked": liked,
            "split": ("train", "valid", "test")[split],
            "words": [words[token] for token in tokens],
        }
        for user in prepared_users(folder).to_pylist()
        for item, liked, split, tokens in zip(
            user["items"], user["liked"], user["splits"], user["tokens"], strict=True
        )
    ]


def exported_lists(path, key="user_id", column="item_id"):
    """Each owner's list, after checking that ranks count from 1 and scores descend."""
    lists = defaultdict(list)
    for row in pq.read_table(path).to_pylist():
        lists[row[key]].append(row)
    for rows in lists.values():
        assert [row["rank"] for row in rows] == list(range(1, len(rows) + 1))
        assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    return {owner: [row[column] for row in rows] for owner, rows in lists.items()}


def plain_item_metrics(listed, wanted):
    hits = [item in wanted for item in listed[:50]]
    ideal = sum(1 / math.log2(place + 2) for place in range(len(wanted)))
    values = {
        "ndcg": sum(hit / math.log2(place + 2) for place, hit in enumerate(hits)) / ideal,
        "r_precision": sum(hits[: len(wanted)]) / len(wanted),
    }
    for k in (5, 20, 50):
        values |= {f"precision@{k}": sum(hits[:k]) / k, f"recall@{k}": sum(hits[:k]) / len(wanted)}
    for k in (10, 20):
        best = sum(1 / math.log2(place + 2) for place in range(min(k, len(wanted))))
        values[f"ndcg@{k}"] = sum(hit / math.log2(place + 2) for place, hit in enumerate(hits[:k])) / best
    values["mrr@20"] = 1 / (hits.index(True) + 1) if any(hits[:20]) else 0
    return values | {"recall@10": sum(hits[:10]) / len(wanted)}


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [
            value for name, value in attributes if name in ("src", "href") or name.startswith("on")
        ]

    def handle_data(self, data):
        self.text += data


def reported(folder, tmp_path, *words):
    """The page, and its figures by their keys."""
    run("report", f"run={folder}", f"out={tmp_path / 'report.html'}", *words)
    figures = json.loads((tmp_path / "report.json").read_text())["figures"]
    return Page(tmp_path / "report.html"), {figure["key"]: figure for figure in figures}
