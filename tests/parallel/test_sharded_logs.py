"""`tafa_next` on generated orders and sessions: sharded over two ranks, and resumed."""

import pytest
import torch
import torch.distributed as dist

from dist_rec import load
from dist_rec.parallel.world import World
from tests import event_logs
from tests.helpers import SMALL_NEXT, Quiet, leave_process_group, run, same_weights
from tests.parallel.test_sharding import ALONE, results, train

pytestmark = pytest.mark.slow

WORDS = [*SMALL_NEXT, "model.negatives=20", "refit=false", "epochs=1"]
ORDERS = event_logs.orders(users=80, days=70)
LOGS = {
    "orders": ORDERS,
    # Whichever rank lacks this customer has nobody to validate.
    "one validated": [
        row | {"split": "valid" if row["user_id"] == "u1" and row in ORDERS[-400:] else "train"}
        for row in ORDERS
    ],
    "sessions": event_logs.sessions(300),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for name, rows in LOGS.items():
        run("prepare", f"data={event_logs.write(folder / 'log.parquet', rows)}", f"out={folder / name}")
    return folder


def two_ranks_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=2)
    world = World.current(torch.device("cpu"))
    for name in "one validated", "sessions":
        train(folder / name, folder / f"sharded {name}", WORDS, world, name="tafa_next")
    leave_process_group()


def test_two_ranks_score_every_case_once_and_serve_what_the_log_shows(folder):
    torch.multiprocessing.spawn(two_ranks_main, (folder,), nprocs=2)
    assert results(folder / "sharded one validated")["valid"]["ndcg"]["n"] == 1
    listed = load(folder / "sharded one validated/model").recommend("u2", 4).table["item_id"].to_pylist()
    assert set(listed) == set(event_logs.habits("u2"))

    train(folder / "sessions", folder / "alone", WORDS, ALONE, name="tafa_next")
    sharded, alone = (results(folder / name)["test"]["ndcg"] for name in ("sharded sessions", "alone"))
    assert sharded["n"] == alone["n"] and sharded["mean"] == pytest.approx(alone["mean"], abs=0.1)


class Interrupting(Quiet):
    def on_progress(self, label, done, total):
        if label == "epoch 2":
            raise KeyboardInterrupt


def test_an_interrupted_run_resumes_to_the_same_networks_and_counts(folder):
    def train_into(name, observer=None):
        words = [*WORDS, "epochs=2", "checkpoint_minutes=0"]
        train(folder / "orders", folder / name, words, ALONE, observer, name="tafa_next")

    train_into("unbroken")
    with pytest.raises(KeyboardInterrupt):
        train_into("resumed", Interrupting())
    train_into("resumed")
    assert "held_out_loss" in results(folder / "resumed")["reranker"]["count_network"]
    assert same_weights(folder / "unbroken/model", folder / "resumed/model")
