"""Fitting blend weights, on generated lists whose true weights are known."""

import numpy as np
import pytest

from dist_rec.core.ragged import Ragged
from dist_rec.training.blending import Judged, fit_blend


def judged(truth, lists, seed=0, scales=1.0):
    """Lists of ten, each with one relevant entry drawn by the softmax of the true blend."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(lists, 10, len(truth)))
    chosen = (scores @ truth + rng.gumbel(size=(lists, 10))).argmax(1)
    entries = Ragged.from_lengths(np.zeros(lists * 10), np.full(lists, 10))
    return Judged.of(entries, (scores * scales).reshape(-1, len(truth)), np.eye(10)[chosen].ravel())


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_true_weights_whatever_the_scores_units(seed):
    truth, scales = np.array([1, 2, 0, -0.5]), np.array([1, 100, 0.01, 3])
    parts = [judged(truth, 1500, [seed, part], scales) for part in range(2)]
    found = fit_blend(parts, np.ones(4), np.array([False, False, False, True]))
    assert found * scales == pytest.approx(truth, abs=0.2)


def test_a_similarity_never_counts_against_and_a_constant_keeps_its_weight():
    part = judged(np.array([1, -1, 0]), 500, scales=np.array([1, 1, 0]))
    assert fit_blend([part], np.array([2, 0.5, 0.7]), np.zeros(3, bool))[1:].tolist() == [0, 0.7]


def test_few_lists_move_the_weights_less_than_many_and_none_not_at_all():
    start, signed = np.array([1.0, 1.0]), np.zeros(2, bool)
    fits = (fit_blend([judged(np.array([2, 0]), n)], start, signed) for n in (0, 2, 500))
    none, few, many = (useless / useful for useful, useless in fits)
    assert none == 1 and few > 0.3 and many < 0.1


def test_an_entry_is_compared_only_with_lower_labels():
    found = Judged.of(Ragged.from_lists([[0] * 4, [0]]), np.arange(5.0)[:, None], np.array([2, 1, 1, 0, 0]))
    assert found.margins.ravel().tolist() == [1, 2, 3, 2, 1]
    assert (found.rivals.tolist(), found.shares.tolist()) == ([3, 1, 1], [0.5, 0.25, 0.25])


def test_a_long_list_makes_a_bounded_number_of_comparisons():
    found = Judged.of(Ragged.from_lists([range(1000)]), np.ones((1000, 1)), (np.arange(1000) % 10 == 0) * 1.0)
    assert found.rivals.tolist() == [128] * 16 and found.shares.sum() == 1
