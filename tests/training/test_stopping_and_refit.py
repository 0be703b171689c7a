"""When `tafa_next` stops, what it reuses on the way, and how its refit goes on from the tested weights."""

from itertools import count

import numpy as np
import pytest
import torch

from dist_rec.config import TrainConfig
from dist_rec.models.tafa_next import task as next_task
from dist_rec.nn.causal import Dropout
from dist_rec.training.checkpoints import Position
from dist_rec.training.reranker_fit import JudgedLists
from dist_rec.training.schedules import fewest_epochs, patience
from tests import taproom
from tests.helpers import SMALL_NEXT, metrics, run, run_until_killed, same_weights, weights


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return "train", "tafa_next", *taproom.write(tmp_path_factory.mktemp("taproom")), *SMALL_NEXT


@pytest.fixture(scope="module")
def trained(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    run(*words, "batch_size=10", f"out={out}")
    return out


@pytest.mark.parametrize(("steps", "checked"), [(500, [1, 2, 4, 8, 12, 18, 27]), (5, [1, 8, 15, 22, 33])])
def test_a_growing_patience_waits_for_enough_steps(steps, checked):
    waits = [patience(TrainConfig(patience=0), epoch, fewest_epochs(steps)) for epoch in checked[:-1]]
    assert waits == np.diff(checked).tolist()
    assert patience(TrainConfig(patience=3), 20, steps) == 3


def test_small_gains_add_up_to_one():
    def last_gain(*scores):
        history = [{"epoch": n} | ({"score": score} if score else {}) for n, score in enumerate(scores, 1)]
        return Position(history=history).last_gain(0.01)

    assert last_gain(1.0, 1.006, None, 0.9) == 1
    assert last_gain(1.0, 1.006, None, 1.012) == 4


def test_training_ends_at_the_first_score_that_gains_little_and_keeps_the_best(trained):
    results = metrics(trained)
    scores = {row["epoch"]: row["score"] for row in results["history"] if "score" in row}
    *gains, last = np.divide(list(scores.values())[1:], list(scores.values())[:-1])
    assert all(gain > 1.01 for gain in gains) and last <= 1.01
    assert results["epochs_run"] == max(scores) < 28
    assert results["best_epoch"] == max(scores, key=scores.get)


def test_a_model_without_a_transformer_waits_longer(words, tmp_path):
    run(*words, "model.sequence_dim=0", "epochs=10", "refit=false", f"out={tmp_path}")
    assert [row["epoch"] for row in metrics(tmp_path)["history"] if "score" in row][:2] == [1, 9]


def test_kept_candidates_score_as_fresh_ones(words, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(next_task, "_MOST_KEPT_BYTES", 0)
    run(*words, "batch_size=10", "refit=false", f"out={tmp_path}")
    fresh, kept = metrics(tmp_path), metrics(trained)
    assert [row.get("score") for row in fresh["history"]] == [row.get("score") for row in kept["history"]]
    assert fresh["valid"] == kept["valid"]


def test_a_refit_moves_on_from_the_tested_weights(trained):
    tested, served = weights(trained / "tested")["free.weight"], weights(trained)["free.weight"]
    cosines = torch.cosine_similarity(tested, served)
    was_cold = ~tested.any(1)
    assert 0.8 < cosines[~was_cold].mean() < 0.9999
    assert served[was_cold].any()  # some items have only held-out rows


def test_a_run_killed_in_its_refit_ends_like_an_unbroken_one(words, trained, tmp_path):
    keys = *words, "batch_size=10", "checkpoint_minutes=0", f"out={tmp_path}"
    in_refit = "args[0].task.data.is_refit and args[0].position.step == 22"
    run_until_killed("dist_rec.training.loop:Loop.step", in_refit, *keys)
    assert list(tmp_path.glob("checkpoints/refit/*/epoch-*"))
    run(*keys)
    assert same_weights(tmp_path, trained)


def test_another_best_epoch_begins_the_refit_anew(words, tmp_path, monkeypatch):
    validation, rising = next_task.TafaNextTask.validation, count(1)
    monkeypatch.setattr(
        next_task.TafaNextTask, "validation", lambda t: validation(t) | {"score": next(rising)}
    )
    for name, epochs in ("raised", 1), ("raised", 2), ("straight", 2):
        run(*words, f"epochs={epochs}", f"out={tmp_path / name}")
    assert metrics(tmp_path / "raised")["best_epoch"] == 2
    assert same_weights(tmp_path / "raised", tmp_path / "straight")
    assert len(list(tmp_path.glob("raised/checkpoints/refit/*"))) == 1


def test_many_hits_are_thinned_and_keep_their_weight():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=200 * 300).astype(np.float32)
    gains = (rng.random(len(scores)) < 0.5) * 1.0
    thinned = JudgedLists(np.full(200, 300), scores, scores[:, None], gains).thinned(rng, 12, 20)
    assert thinned.lengths.max() < 60
    assert thinned.gains.sum() == pytest.approx(gains.sum(), rel=0.05)
    assert np.exp(thinned.scores).sum() == pytest.approx(np.exp(scores).sum(), rel=0.05)


@pytest.mark.parametrize("share", [0.1, 0.4])
def test_the_quick_dropout_drops_its_share_and_keeps_the_mean(share):
    torch.manual_seed(0)
    dropped = Dropout(share)(torch.ones(20001, 7))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([share] * 7, abs=0.015)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
