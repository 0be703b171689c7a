"""Sizing workers against what a cluster can ever hold."""

from types import SimpleNamespace

import pytest

pytest.importorskip("ray")

from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.tracking import Tracker
from dist_rec.commands.tune import run as tuning
from dist_rec.commands.tune import trial_hardware
from dist_rec.commands.tune.grid import Grid, ranked
from dist_rec.commands.tune.search import Search
from dist_rec.commands.tune.trial_hardware import place_trials
from dist_rec.config import DeviceOptions, EvaluateConfig, TuneConfig
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepared import Prepared, Sizes
from dist_rec.distributed import executor
from dist_rec.distributed.cluster import Nodes, Placement, launcher_nodes, place
from dist_rec.models import MODELS
from dist_rec.storage.storage import Location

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


def test_a_share_of_a_gpu_never_straddles_two():
    assert place(DeviceOptions(gpus_per_worker=0.3), 1, [Nodes(64, 4)]).slots == 12


AWS = [Nodes(8, 0, 1, replaced=True), Nodes(48, 4, 8, replaced=True)]
SMALL = Sizes(users=600, items=300, rows=9000, words=100, vector_dim=8)
LARGE = Sizes(users=10**6, items=10**6, rows=10**7, words=100, vector_dim=8)


def trials_on(nodes, sizes, *words):
    """The placement of a search's trials, and how many run at once."""
    config = model_command_config(TuneConfig, list(words))
    wanted = Grid(config, sizes).most_at_once
    placement = place_trials(config, sizes, nodes, wanted, may_share=True)
    return placement, min(wanted, placement.slots // config.workers)


@pytest.mark.parametrize("sampler", ["climb", "random"])
def test_the_first_check_on_small_data_fits_one_gpu_node(sampler):
    placement, at_once = trials_on(AWS, SMALL, "tafa", f"sampler={sampler}")
    assert placement.gpus and 4 <= at_once <= Nodes(48, 4).hold(placement.cpus, placement.gpus)


@pytest.mark.parametrize(
    ("nodes", "sizes", "keys", "gpus"),
    [
        ([Nodes(16, 1)], SMALL, {}, 0.25),
        ([Nodes(16, 2)], SMALL, {}, 0.5),
        ([Nodes(2, 1)], SMALL, {}, 0.5),  # no cores for more
        ([Nodes(64, 8)], SMALL, {}, 1),  # sharing would leave GPUs idle
        ([Nodes(16, 1)], LARGE, {}, 1),
        ([Nodes(16, 1)], SMALL, {"gpus_per_worker": 1}, 1),
        ([Nodes(16, 2)], SMALL, {"workers": 2}, 1),
        ([Nodes(16, 1)], SMALL, {"device": "cpu"}, 0),
        ([Nodes(16, 0)], SMALL, {}, 0),
    ],
)
def test_small_trials_share_a_gpu_where_that_runs_more_of_them(nodes, sizes, keys, gpus):
    assert place_trials(TuneConfig(name="tafa", **keys), sizes, nodes, 4, may_share=True).gpus == gpus


@pytest.mark.parametrize("keys", [{}, {"device": "cuda"}, {"gpus_per_worker": 0.5}])
def test_a_model_that_is_fitted_on_the_cpu_reserves_no_gpu_and_starts_few_nodes(keys, monkeypatch):
    config = TuneConfig(name="wrmf", **keys)
    for sizes, node in (SMALL, Nodes(8, 0)), (LARGE, Nodes(48, 4)):
        placement = place_trials(config, sizes, AWS, 4, may_share=True)
        assert (placement.gpus, placement.cpus * 4) == (0, node.cpus)
    assert place_trials(config, LARGE, [*AWS, Nodes(32, 0, 4, replaced=True)], 4, may_share=True).cpus == 32
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr(trial_hardware, "cluster_nodes", lambda: AWS)
    options = EvaluateConfig(**keys)
    gpus = {name: place(trial_hardware.hardware_for(options, name, SMALL, 1), 1, AWS).gpus for name in MODELS}
    on_cpu = {name for name in gpus if not gpus[name]}
    assert on_cpu >= {"popular", "wrmf", "ease", "rp3beta", "tfidf", "bm25", "doc2vec", "wmd"}
    assert not on_cpu & {"tafa", "polar", "autorec", "sentence_encoder"}


def test_trials_that_run_out_of_a_shared_gpu_go_on_with_a_whole_one(prepared, tmp_path, monkeypatch):
    shares = []

    def run_round(config, data, search, placement):
        shares.append(placement.gpus)
        return [RuntimeError("CUDA out of memory")] if placement.gpus < 1 else []

    monkeypatch.setattr(tuning, "_run_round", run_round)
    monkeypatch.setattr(tuning, "cluster_nodes", lambda: [Nodes(16, 1)])
    config, data = (
        model_command_config(TuneConfig, ["tafa", "restarts=0"]),
        Prepared.open(Location.of(prepared)),
    )
    grid = Grid(config, data.sizes)
    tuning._search_on_ray(config, data, Search(config, Location.of(tmp_path), grid, Tracker()))
    assert shares == [0.25, 1]


def test_asha_cuts_weak_trials_but_never_the_defaults(tmp_path):
    from dist_rec.distributed.tune import _AdvisoryAsha

    asha = _AdvisoryAsha(Location.of(tmp_path), epochs=9, grace=1)
    for number, score in (1, 0.9), (0, 0.1), (2, 0.2):
        trial = SimpleNamespace(trial_id=str(number), config={"number": number})
        asha.on_trial_add(None, trial)
        asha.on_trial_result(None, trial, {"epoch": 1, "score": score})
    assert [note.name for note in tmp_path.iterdir()] == ["2"]


def test_climb_first_tries_the_values_that_no_trial_has_had():
    words = "popular", "search.lr=[1,2,3]", "search.batch_size=[1,2,3]"
    tried = [{"batch_size": size, "lr": lr} for size, lr in [(1, 1), (2, 1), (1, 2)]]
    finished = [{"trial": number, "values": point, "score": number} for number, point in enumerate(tried)]
    grid = Grid(model_command_config(TuneConfig, list(words)), SMALL)
    for grid.seed in range(10):
        assert grid.next_point(tried, finished) == {"batch_size": 1, "lr": 3}


def test_climb_climbs_on_a_cluster_that_could_run_every_trial_at_once():
    words = "popular", "search.lr=[1,2,3,4,5,6,7,8]", "search.batch_size=[1,2,3,4,5,6,7,8]", "trials=12"
    cluster = [Nodes(1000, 0)]
    grid = Grid(model_command_config(TuneConfig, list(words)), SMALL)
    _, at_once = trials_on(cluster, SMALL, *words)
    tried, finished = [], []
    while len(tried) < grid.budget:
        for _ in range(at_once):
            tried.append(grid.next_point(tried, finished))
        finished = [{"trial": n, "values": one, "score": sum(one.values())} for n, one in enumerate(tried)]
    leaders = [ranked(finished[:start])[0]["values"] for start in range(at_once, 12, at_once)]
    assert len(leaders) == 2
    for leader, after in zip(leaders, tried[at_once::at_once], strict=True):
        assert sum(abs(after[key] - leader[key]) for key in leader) == 1
    # With nothing to learn from earlier trials, all run at once.
    assert trials_on(cluster, SMALL, *words, "sampler=random")[1] == 12
    assert trials_on(cluster, SMALL, *words[:-1], "trials=null")[1] == 64
