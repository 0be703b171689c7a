"""Sizing workers against what a cluster can ever hold."""

import pytest

pytest.importorskip("ray")

from dist_rec.config import DeviceOptions
from dist_rec.distributed import executor as executor
from dist_rec.distributed.cluster import Nodes, Placement, launcher_nodes, place
from dist_rec.errors import DistRecError

SCALED_TO_ZERO = {
    "max_workers": 3,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 4}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 16, "GPU": 4}, "min_workers": 0, "max_workers": 8},
    },
}


def test_a_cpu_head_asks_for_the_gpus_that_the_autoscaler_can_start():
    nodes = launcher_nodes(SCALED_TO_ZERO)
    assert place(DeviceOptions(), 12, nodes) == Placement("cuda", cpus=4, gpus=1, slots=12)
    assert place(DeviceOptions(gpus_per_worker=0.5), 1, nodes) == Placement(
        "cuda", cpus=2, gpus=0.5, slots=24
    )
    assert place(DeviceOptions(device="cpu"), 3, nodes) == Placement("cpu", cpus=16, gpus=0, slots=3)
    with pytest.raises(DistRecError, match="holds at most 12"):
        place(DeviceOptions(), 13, nodes)


def test_cores_are_shared_out_among_the_workers_wanted():
    nodes = [Nodes(8, 0)]
    assert [place(DeviceOptions(), workers, nodes).cpus for workers in (1, 2, 3, 8)] == [8, 4, 2, 1]
    assert place(DeviceOptions(), 1, nodes, wanted=20) == Placement("cpu", cpus=1, gpus=0, slots=8)


@pytest.mark.parametrize(
    ("options", "workers"),
    [(DeviceOptions(), 7), (DeviceOptions(device="cuda"), 1), (DeviceOptions(cpus_per_worker=2), 3)],
)
def test_workers_that_fit_no_node_are_refused(options, workers):
    with pytest.raises(DistRecError, match="can never be placed"):
        place(options, workers, [Nodes(3, 0), Nodes(3, 0)])


def test_pieces_that_fit_the_head_start_no_gpu_node(monkeypatch):
    monkeypatch.setattr(executor, "cluster_nodes", lambda: launcher_nodes(SCALED_TO_ZERO))
    places = [
        executor.ClusterExecutor(DeviceOptions())._place(pieces, on_device=False) for pieces in (1, 2, 100)
    ]
    assert [(place.cpus, place.gpus) for place in places] == [(4, 0), (2, 0), (1, 0)]
