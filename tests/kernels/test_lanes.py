"""Lanes give the same results on torch's threads as on plain ones."""

import sys

import pytest
import torch

from dist_rec.kernels import lanes


@pytest.fixture(params=["one thread", "torch's threads", "plain threads"], autouse=True)
def threads(request, monkeypatch):
    torch.set_num_threads(1 if request.param == "one thread" else 2)
    if request.param == "plain threads":
        monkeypatch.setattr(lanes, "_torchs_openmp", lambda: None)


def test_each_lane_runs_once_and_its_error_reaches_the_caller():
    assert lanes.in_lanes(lambda lane: 2 * lane, 5) == [0, 2, 4, 6, 8]
    with pytest.raises(ZeroDivisionError):
        lanes.in_lanes(lambda lane: 1 / (lane - 3), 5)


def test_lanes_treat_denormals_as_the_caller_does():
    def halves():
        return lanes.in_lanes(lambda lane: sys.float_info.min / 2 > 0, 8)

    if torch.set_flush_denormal(True):
        try:
            assert not any(halves())
        finally:
            torch.set_flush_denormal(False)
    assert all(halves())
