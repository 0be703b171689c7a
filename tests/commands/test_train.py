"""The loop, in one process."""

import json
import threading

import pyarrow.parquet as pq
import pytest
import torch

from dist_rec.commands.observers import ConsoleObserver
from dist_rec.core.threads import ahead
from dist_rec.data.demo.reviews_and_articles import demo_reviews
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from dist_rec.training.adam import DenseAdam
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from tests.helpers import (
    SMALL_TAFA,
    Quiet,
    manifest,
    metrics,
    model_files,
    run,
    same_weights,
    snapshot,
    task_for,
    write_csv,
)


@pytest.fixture
def train(prepared, tmp_path):
    def call(name, *words, data=prepared):
        run("train", "tafa", f"data={data}", f"out={tmp_path / name}", *SMALL_TAFA, *words)
        return tmp_path / name

    return call


def test_training_learns_the_planted_tastes_and_leaves_a_whole_run(trained):
    results = metrics(trained)
    assert results["valid"]["ndcg"]["mean"] > 1.2 * results["history"][0]["score"]
    assert (results["world_size"], results["epochs_run"]) == (1, 12)
    assert "lr: 0.01" in (trained / "config.yaml").read_text()
    assert [path.name[:4] for path in sorted((trained / "checkpoints").iterdir())] == ["best", "epoc"]
    assert {path.suffix for path in (trained / "model").rglob("*.*")} == {".json", ".parquet", ".safetensors"}


def test_tensorboard_reads_the_learning_curve(trained):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("valid/ndcg")
    assert [event.value for event in events] == pytest.approx(
        [row["score"] for row in metrics(trained)["history"]]
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_the_seed_decides_the_result(train, threads):
    torch.set_num_threads(threads)
    first = train("first", "epochs=2")
    assert same_weights(first, train("again", "epochs=2"))
    assert not same_weights(first, train("other", "epochs=2", "seed=1"))


def test_early_stopping_keeps_the_best_epoch(train):
    stopped = train("stopped", "patience=2")
    results = metrics(stopped)
    assert results["epochs_run"] == results["best_epoch"] + 2 < 100
    assert results["valid"]["ndcg"]["mean"] == max(row["score"] for row in results["history"])
    assert same_weights(stopped, train("short", f"epochs={results['best_epoch']}"))
    longer = results["epochs_run"] + 2
    assert metrics(train("stopped", "patience=null", f"epochs={longer}"))["epochs_run"] == longer


def test_a_run_interrupted_inside_an_epoch_ends_like_an_unbroken_one(train, monkeypatch, capsys):
    words = "epochs=3", "batch_size=6", "checkpoint_minutes=0"

    def interrupt(self, label, done, total):
        if (label, done) == ("epoch 2", 20):
            raise RuntimeError("power cut")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power cut"):
        patch.setattr(ConsoleObserver, "on_progress", interrupt)
        train("broken", *words)
    resumed = train("broken", *words)
    assert "resuming after epoch 1, step 10" in capsys.readouterr().err
    unbroken = train("unbroken", *words)
    assert same_weights(resumed, unbroken)
    assert [row["loss"] for row in metrics(resumed)["history"]] == [
        r["loss"] for r in metrics(unbroken)["history"]
    ]


def test_a_half_written_checkpoint_is_passed_over(train):
    out = train("run", "epochs=2")
    torn = out / "checkpoints" / "epoch-000003-step-000000000"
    torn.mkdir(), (torn / "weights.safetensors").write_bytes(b"torn")
    assert same_weights(train("run", "epochs=4"), train("unbroken", "epochs=4"))


def test_a_finished_run_is_left_as_it_is(train):
    before = snapshot(train("run", "epochs=1"))
    assert snapshot(train("run", "epochs=1")) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tafa", "lr=0.02"], "holds a run with lr=0.01, not 0.02"),
        (["tafa_base"], "holds a run with MODEL=tafa, not tafa_base"),
        (["tafa", "data=demo"], "holds a run with other data"),
        (["tafa", "epochs=3"], "has trained 12 epochs"),
        (["tafa", "data=absent.csv"], "absent.csv: no such file"),
        (["tafa", "model.fusion_dims=3"], "the nearest is 'model.fusion_dim'"),
    ],
)
def test_a_changed_command_is_refused_and_damages_nothing(prepared, trained, refused, words, message):
    before = snapshot(trained)
    assert message in refused(
        "train", words[0], f"data={prepared}", f"out={trained}", *SMALL_TAFA, *words[1:]
    )
    assert snapshot(trained) == before


def test_a_diverging_run_stops_and_its_folder_can_be_used_again(prepared, train, refused, tmp_path):
    words = "train", "tafa_base", f"data={prepared}", f"out={tmp_path / 'run'}", *SMALL_TAFA, "lr=1e30"
    assert "NaN or infinite in epoch 1; try less than lr=1e+30" in refused(*words)
    assert not (tmp_path / "run" / "model").exists()
    assert metrics(train("run", "epochs=1"))["epochs_run"] == 1


def test_refit_trains_on_every_row_and_keeps_the_earlier_metrics(train, refused):
    plain, refitted = train("plain", "epochs=3"), train("refitted", "epochs=3", "refit=true")
    assert metrics(refitted)["test"] == metrics(plain)["test"]
    assert manifest(model_files(refitted))["refitted"] and not same_weights(plain, refitted)
    assert same_weights(refitted / "tested", plain)
    assert same_weights(train("plain", "epochs=3", "refit=true"), refitted)
    Location.of(refitted / "tested").delete()
    assert "refitted on all rows" in refused("export", f"run={refitted}", "split=test")
    assert "refitted on all rows" in refused("evaluate", f"run={refitted}")


def test_held_out_rows_do_not_touch_the_weights_or_the_scored_vectors(train, reviews_file, tmp_path):
    rows = pq.read_table(reviews_file).to_pylist()
    changed = [
        {**row, "text": "swing riffs", "rating": 5} if row["split"] != "train" else row for row in rows
    ]
    changed.append({**rows[0], "user_id": "only in test", "split": "test"})
    runs = [
        train(name, "epochs=1", "vector_dim=8", data=write_csv(tmp_path / f"{name}.csv", content))
        for name, content in (("one", rows), ("other", changed))
    ]
    assert same_weights(*runs)
    vectors = [torch.tensor(Bundle.open(Location.of(out)).users("valid").vectors) for out in runs]
    torch.testing.assert_close(vectors[0], vectors[1][:-1])


@pytest.mark.parametrize("text", [{}, {"text": ""}], ids=["no column", "all empty"])
def test_data_without_text_trains(train, tmp_path, text):
    rows = demo_reviews(users=60, albums_per_genre=6).select(["user_id", "item_id"]).to_pylist()
    results = metrics(
        train("run", "epochs=8", data=write_csv(tmp_path / "pairs.csv", [r | text for r in rows]))
    )
    assert results["history"][-1]["loss"] < results["history"][0]["loss"]


def test_data_too_small_to_hold_out_trains_without_metrics(train, tmp_path):
    results = metrics(
        train("run", "epochs=2", data=write_csv(tmp_path / "a.csv", [{"user_id": 1, "item_id": 2}]))
    )
    assert (results["epochs_run"], results["valid"], results["test"]) == (2, {}, {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_learns_as_full_precision_does(train, trained, device):
    mixed = metrics(train("run", "epochs=12", "precision=bf16", f"device={device}"))
    assert mixed["history"][-1]["loss"] == pytest.approx(metrics(trained)["history"][-1]["loss"], rel=0.1)
    assert mixed["valid"]["ndcg"]["mean"] > 1.2 * mixed["history"][0]["score"]


def test_prefetching_keeps_the_order_uses_another_thread_and_passes_errors_on():
    def numbers():
        yield from ((number, threading.get_ident()) for number in range(10))
        raise KeyError("from the thread")

    seen = []
    with pytest.raises(KeyError, match="from the thread"):
        for item in ahead(numbers(), 3):
            seen.append(item)
    assert [number for number, _ in seen] == list(range(10))
    assert threading.get_ident() not in {thread for _, thread in seen}
    assert list(ahead(iter("ab"), 3)) == ["a", "b"]


@pytest.mark.gpu
def test_a_gpu_step_does_not_wait_for_the_host(prepared, tmp_path):
    from dist_rec.core.devices import local_device
    from dist_rec.parallel.world import World

    task = task_for("tafa", prepared, *SMALL_TAFA, world=World(local_device("cuda")))
    loop = Loop(task, Checkpoints(Location.of(tmp_path)), Quiet())
    loop.train_epoch()
    batch, count = next(task.batches(0))
    assert batch.positives.items.is_cuda
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.backward(batch, count)
        loop.optimizer.step(0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_gpu_run_resumes_and_exports_on_a_cpu(train, tmp_path):
    train("run", "epochs=2", "device=cuda")
    out = train("run", "epochs=3")
    assert metrics(out)["epochs_run"] == 3
    run("export", f"run={out}", f"out={tmp_path / 'top.parquet'}", "k=1", "device=cpu")
    assert pq.read_table(tmp_path / "top.parquet").num_rows == 150


def test_a_run_from_before_a_key_existed_resumes_with_that_key_at_its_default(prepared, refused, tmp_path):
    words = "train", "tafa_base", f"data={prepared}", f"out={tmp_path}", *SMALL_TAFA
    run(*words, "epochs=1")
    earlier = json.loads((tmp_path / "_manifest.json").read_text())
    del earlier["identity"]["valid_sample"]
    (tmp_path / "_manifest.json").write_text(json.dumps(earlier))
    assert "valid_sample=None, not 50" in refused(*words, "epochs=2", "valid_sample=50")
    run(*words, "epochs=2")
    assert metrics(tmp_path)["epochs_run"] == 2


def test_a_validation_sample_scores_the_epochs_and_everyone_the_result(prepared, tmp_path):
    run(
        "train",
        "tafa_base",
        f"data={prepared}",
        f"out={tmp_path}",
        *SMALL_TAFA,
        "epochs=1",
        "valid_sample=30",
    )
    results = metrics(tmp_path)
    assert results["history"][0]["valid"]["ndcg"]["n"] == 30 < results["valid"]["ndcg"]["n"]


@pytest.mark.parametrize("name", ["tafa", "tafa_rank"])
def test_a_users_vector_does_not_depend_on_the_batch_that_it_is_scored_in(prepared, name):
    task = task_for(name, prepared)
    users, model = next(task.everyone.in_order()), task.model.eval().requires_grad_(False)
    whole = model.queries(task.batch(users, None))
    for size in 1, 7:
        parts = [model.queries(task.batch(users.slice(start, size), None)) for start in range(0, 21, size)]
        torch.testing.assert_close(torch.cat(parts), whole[:21], atol=1e-5, rtol=1e-4)


def test_our_adam_steps_as_torchs_does(prepared):
    ours, theirs = (task_for("tafa", prepared, *SMALL_TAFA, "model.dropout=0") for _ in range(2))
    steps = (
        DenseAdam(ours.model, {}, ours.model.parameter_groups()),
        torch.optim.Adam(theirs.model.parameter_groups(), 0.01, fused=True),
    )
    for batch, _ in ours.batches(0):
        for task in ours, theirs:
            task.model.zero_grad()
            task.model(batch).backward()
        steps[0].step(0.01)
        steps[1].step()
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=0, rtol=0)
