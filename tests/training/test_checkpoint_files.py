"""Checkpoints of large tables: in files of few rows, from a copy on the GPU, or with no copy at all."""

import pytest
import torch

from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location
from dist_rec.training import checkpoint_writer, checkpoints, loop
from tests.helpers import SMALL_RANK, Quiet, task_for

KEYS = *SMALL_RANK, "model.negatives=10", "averaging=0.9", "validate_every=1", "patience=null"


def loop_for(prepared, folder, device="cpu"):
    task = task_for("tafa_rank", prepared, *KEYS, world=World(torch.device(device)))
    return loop.Loop(task, checkpoints.Checkpoints(Location.of(folder)), Quiet())


def trained(prepared, folder, epochs, device="cpu"):
    training = loop_for(prepared, folder, device)
    training.run(epochs, validate=True)
    return training


def test_large_tables_are_written_and_read_a_few_rows_at_a_time(prepared, tmp_path, monkeypatch):
    expected = trained(prepared, tmp_path / "whole", 3).model.state_dict()
    for module in checkpoints, checkpoint_writer, loop:
        monkeypatch.setattr(module, "FILE_ROWS", 13)
    monkeypatch.setattr(checkpoint_writer, "_MOST_COPIED_BYTES", 0)
    trained(prepared, tmp_path / "cut", 2)
    resumed = trained(prepared, tmp_path / "cut", 3)
    assert resumed.writer.best is None
    torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)
    files = -(-resumed.model.sizes.items // 13)
    assert len(list(tmp_path.glob("cut/best-*.rows-*"))) == files > 2
    assert len(list(tmp_path.glob("cut/epoch-*/average.rows-*"))) == files


@pytest.mark.gpu
@pytest.mark.parametrize("has_room", [True, False])
def test_the_best_weights_wait_on_the_gpu_if_it_has_room(prepared, tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(checkpoint_writer, "has_room", lambda device, size: has_room)
    first = trained(prepared, tmp_path, 2, "cuda:0")
    assert first.writer.best["free.weight"].is_cuda == has_room
    from_files = trained(prepared, tmp_path, 2, "cuda:0")
    assert from_files.writer.best is None
    torch.testing.assert_close(from_files.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_does_not_make_the_gpu_wait(prepared, tmp_path, counting):
    training = loop_for(prepared, tmp_path, "cuda:0")
    training.train_epoch()
    training.writer._start = lambda work: None
    with counting() as counts:
        with training.average.applied():
            training.writer.keep_best(1, training.model.state_dict() | training.average.tables)
        training._save()
    assert not counts.syncs, str(counts)
