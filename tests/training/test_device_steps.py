"""Steps that are made on the device: what they hold, what they ask of a GPU, and the work beside them."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch

from dist_rec.commands.command import model_command_config
from dist_rec.config import TrainConfig
from dist_rec.core.devices import map_tensors
from dist_rec.core.errors import Interrupted
from dist_rec.models.tafa_next import step_batches as dealing
from dist_rec.models.tafa_next.step_batches import Dealer
from dist_rec.parallel.world import World
from dist_rec.search import sharded_index
from dist_rec.storage.storage import Location
from dist_rec.training import resident
from dist_rec.training.batch_size import batch_advice, batch_scale, scaled
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from dist_rec.training.schedules import learning_rate
from tests import event_logs
from tests.helpers import SMALL_RANK, Quiet, run, task_for

CPU = torch.device("cpu")


def loop_for(prepared, folder, *words, device=CPU, name="tafa_rank"):
    task = task_for(name, prepared, *SMALL_RANK, *words, world=World(device))
    return Loop(task, Checkpoints(Location.of(folder)), Quiet())


@pytest.mark.parametrize(("users", "steps"), [(0, 2), (3, 5), (40, 1), (41, 4), (200, 7)])
def test_an_epoch_deals_every_row_once_to_the_slot_of_its_user(users, steps):
    lengths = np.random.default_rng(users).geometric(0.2, users) - 1
    dealer, generator = Dealer(lengths, steps, CPU), torch.Generator().manual_seed(0)
    dealt, owners, seen = dealer.deal(generator), np.repeat(np.arange(users), lengths), []
    for step, chosen in enumerate(dealt):
        rows, real = dealer.rows_of(chosen, generator)
        assert owners[rows[real].numpy()].tolist() == chosen[dealer.slots][real].tolist()
        assert (dealer.step_of_each_row(dealt)[rows[real]] == step).all()
        seen += rows[real].tolist()
    assert sorted(seen) == list(range(lengths.sum()))


def test_a_bot_does_not_set_the_size_of_every_step_and_all_its_rows_get_a_turn(monkeypatch):
    monkeypatch.setattr(dealing, "MOST_ROWS", 10)
    dealer, generator = Dealer(np.array([2, 30, 2, 2]), 1, CPU), torch.Generator().manual_seed(0)
    draws = [dealer.rows_of(dealer.deal(generator)[0], generator)[0] for _ in range(200)]
    assert {len(rows) for rows in draws} == {16} and set(torch.cat(draws).tolist()) == set(range(36))


@pytest.fixture(scope="module")
def many_row_groups(tmp_path_factory, reviews_file):
    folder = tmp_path_factory.mktemp("small_shards")
    run("prepare", f"data={reviews_file}", f"out={folder}", "vectors=none", "shard_rows=200")
    return folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_share_that_does_not_fit_is_streamed_whole_and_resumes_at_any_step(
    many_row_groups, monkeypatch, device
):
    def epoch(start=0):
        words = *SMALL_RANK, "batch_size=10", "model.hidden=0"
        task = task_for("tafa_rank", many_row_groups, *words, world=World(torch.device(device)))
        return [step.users.entries.items[step.known].tolist() for step, _ in task.batches(1, start)]

    kept = epoch()
    monkeypatch.setattr(resident, "room_for_data", lambda device: 60_000)
    streamed = epoch()
    assert streamed != kept and len(streamed) == len(kept) == 15
    assert Counter(item for step in streamed for item in step) == Counter(
        item for step in kept for item in step
    )
    assert epoch(8) == streamed[8:]


@pytest.mark.parametrize(
    "words", [(), ("model.negatives=10", "model.nce=0.1", "clip_norm=1")], ids=["whole", "sampled"]
)
@pytest.mark.parametrize("name", ["tafa_rank", "tafa_next"])
def test_a_step_has_fixed_shapes_and_neither_copies_nor_syncs(catalogued, tmp_path, counting, words, name):
    loop = loop_for(catalogued, tmp_path, *words, device=torch.device("cuda", 0), name=name)
    check_steps(loop, counting)


@pytest.mark.parametrize("negatives", [0, 10])
def test_so_has_a_step_with_baskets_and_repeats(tmp_path, counting, negatives):
    log = event_logs.write(tmp_path / "log.parquet", event_logs.orders(users=60, days=70))
    run("prepare", f"data={log}", f"out={tmp_path}/data")
    words = f"model.negatives={negatives}", "model.sequence_dim=16", "batch_size=20"
    loop = loop_for(tmp_path / "data", tmp_path, *words, device=torch.device("cuda", 0), name="tafa_next")
    assert loop.model.reads_repeats and next(loop.task.batches(0))[0].users.baskets is not None
    check_steps(loop, counting)


def check_steps(loop, counting):
    loop.train_epoch()
    shapes = set()
    with counting() as counts:
        for batch, count in loop.task.batches(1):
            loop.step(batch, count)
            found = []
            map_tensors(
                lambda tensor, found=found: found.append(tensor.shape), [batch, batch.users.rows.numbers]
            )
            shapes.add(tuple(found))
    assert (counts.copies_to_device, counts.syncs.total(), len(shapes)) == (0, 0, 1), str(counts)


def test_validation_sends_only_the_blends_trials_to_the_device(prepared, tmp_path, counting):
    task = loop_for(prepared, tmp_path, "precision=fp32", device=torch.device("cuda", 0)).task
    task.validation()
    with counting() as counts:
        on_gpu = task.validation()
    assert counts.copies_to_device <= 64 and counts.bytes_to_device < 3000, str(counts)
    assert on_gpu["score"] == pytest.approx(loop_for(prepared, tmp_path).task.validation()["score"], abs=2e-3)


@pytest.mark.gpu
def test_a_padded_step_on_a_gpu_changes_the_rows_as_an_exact_one_on_a_cpu_does(prepared, tmp_path):
    words = "model.negatives=96", "model.hidden=0", "model.text_only=0", "batch_size=150", "precision=fp32"
    loops = [loop_for(prepared, tmp_path, *words, device=device) for device in (CPU, torch.device("cuda", 0))]
    for loop in loops:
        loop.train_epoch()
    torch.testing.assert_close(*(loop.model.free.weight.cpu() for loop in loops), atol=1e-4, rtol=0)


def test_items_searched_in_blocks_give_the_same_blend_and_metrics(prepared, tmp_path, monkeypatch):
    task = loop_for(prepared, tmp_path).task
    whole = task.validation()["score"], *task.model.blend.tolist()
    monkeypatch.setattr(sharded_index, "_BLOCK_CELLS", 1000)
    assert (task.validation()["score"], *task.model.blend.tolist()) == pytest.approx(whole, abs=1e-4)


def test_validation_comes_first_last_and_at_its_interval(prepared, tmp_path):
    loop = loop_for(prepared, tmp_path, "validate_every=3", "patience=null")
    loop.run(8, validate=True)
    scores = {record["epoch"]: record["score"] for record in loop.position.history if "score" in record}
    assert list(scores) == [1, 3, 6, 8] and loop.position.best_epoch == max(scores, key=scores.get)
    assert loop.task.validation()["score"] == pytest.approx(max(scores.values()))
    assert loop.task.validates_after(3)
    sampled = loop_for(prepared, tmp_path / "other", "model.negatives=2").task
    assert [epoch for epoch in range(1, 10) if sampled.validates_after(epoch)] == [4, 8]


def test_training_goes_on_while_a_checkpoint_is_written_and_that_holds_the_earlier_weights(
    prepared, tmp_path
):
    loop = loop_for(prepared, tmp_path)
    released, write = threading.Event(), loop.checkpoints.write
    loop.checkpoints.write = lambda *arguments: released.wait(60) and write(*arguments)
    before = loop.model.free.weight.detach().clone()
    loop._save()
    loop.train_epoch()
    assert loop.checkpoints.latest() is None and not loop.writer.is_worthwhile
    released.set()
    loop.writer.wait()
    assert torch.equal(loop.checkpoints.read("weights")["free.weight"], before)
    assert loop.checkpoints.position().step == 0 and not torch.equal(loop.model.free.weight, before)


def test_a_write_that_fails_in_the_background_ends_the_run(prepared, tmp_path):
    def fail(*_):
        raise Interrupted("no space left")

    loop = loop_for(prepared, tmp_path)
    loop.checkpoints.write = fail
    with pytest.raises(Interrupted, match="no space left"):
        loop.run(3, validate=True)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_rate_follows_torchs_schedulers(prepared, tmp_path, schedule):
    config = loop_for(prepared, tmp_path, f"lr_schedule={schedule}", "warmup_steps=4", "epochs=3").config
    optimizer, torchs = torch.optim.SGD([torch.zeros(1)], config.lr), torch.optim.lr_scheduler
    decay = (
        torchs.LinearLR(optimizer, 1, 0, 26)
        if schedule == "linear"
        else torchs.CosineAnnealingLR(optimizer, 26)
    )
    expected = [config.lr * step / 4 for step in range(1, 5)]
    for _ in range(26):
        expected += decay.get_last_lr()
        optimizer.step()
        decay.step()
    assert [learning_rate(config, step, 10) for step in range(30)] == pytest.approx(expected)


@pytest.mark.parametrize("negatives", [0, 10])
def test_clipping_bounds_the_norm_of_dense_and_sparse_gradients_together(prepared, tmp_path, negatives):
    def norm(*words):
        loop = loop_for(prepared, tmp_path, f"model.negatives={negatives}", *words)
        batch, count = next(loop.task.batches(0))
        loop.step(batch, count)
        gradients = [weight.grad for weight in loop.model.parameters() if weight.grad is not None]
        gradients += [gradient.values for gradient in loop.task.row_gradients(batch).values()]
        return torch.nn.utils.get_total_norm(gradients).item()

    assert (
        norm() > 1
        and norm("clip_norm=0.5") == pytest.approx(0.5, rel=1e-3)
        and norm("clip_norm=1e6") == norm()
    )


@pytest.mark.parametrize(
    ("users", "workers", "device", "batch", "useful"),
    [
        (1_400, 1, "cuda", 256, None),
        (24_000, 1, "cpu", 256, None),
        (24_000, 4, "cpu", 1024, None),
        (24_000, 1, "cuda", 2048, None),
        (24_000, 8, "cuda", 2048, 1),
        (10**6, 64, "cuda", 65_536, 32),
        (10**7, 8, "cuda", 65_536, None),
    ],
)
def test_the_batch_grows_with_the_data_and_the_workers(prepared, users, workers, device, batch, useful):
    task = task_for("tafa_rank", prepared, "model.dim=4", "model.text_dim=4")
    task.training.total, task.world = users, World(torch.device(device), 0, workers)
    scale = batch_scale(task)
    task.config = scaled(task.config, scale)
    assert (task.config.batch_size, task.config.lr) == (batch, 0.006 * min(4, (batch / 256) ** 0.5))
    waiting = [line for line in batch_advice(task, scale) if "busy" in line]
    assert [f"at most {useful} of the {workers} workers" in line for line in waiting] == [True] * bool(useful)


def test_a_given_batch_or_rate_is_kept_and_so_is_that_of_a_resumed_run(prepared, tmp_path):
    for words in ["tafa_rank", "lr=0.01"], ["tafa_rank", "batch_size=8"], ["tafa", "preset=tafa_paper"]:
        assert not model_command_config(TrainConfig, words).scale_batch
    first = loop_for(prepared, tmp_path, "batch_size=3", "scale_batch=true")
    first.run(1, validate=False)
    resumed = loop_for(prepared, tmp_path, "batch_size=3")
    assert [(loop.config.batch_size, loop.config.lr) for loop in (first, resumed)] == [(12, 0.04)] * 2
