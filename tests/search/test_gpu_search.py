"""Indexes on a GPU: what they hold there, who may enter them, and what crosses to the host."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from dist_rec import load
from dist_rec.core.ragged import Ragged
from dist_rec.recommend.searching import Searching
from dist_rec.search import faiss_gpu, sharded_index
from dist_rec.search.approximate import recalls
from dist_rec.search.torch_index import TorchIndex
from tests.helpers import run

faiss = pytest.importorskip("faiss")
pytestmark = pytest.mark.gpu


class Resources:
    """Stands in for `StandardGpuResources`, which only one thread may use at a time."""

    def __init__(self):
        self.users = []
        self.most_users = 0

    @contextmanager
    def used(self):
        self.users.append(None)
        time.sleep(0.002)  # lets any other thread in
        self.most_users = max(self.most_users, len(self.users))
        yield
        self.users.pop()


class GpuCopy:
    """Stands in for an index on a GPU. A real copy on the CPU does the searching."""

    def __init__(self, resources, gpu, index):
        self.resources, self.gpu, self.searches = resources, gpu, 0
        with resources.used():
            self.index = faiss.deserialize_index(faiss.serialize_index(index))

    def search(self, queries, k, params=None):
        assert k <= 2048 and (params is None or (params.sel is None and params.nprobe <= 2048))
        with self.resources.used():
            self.searches += 1
            return self.index.search(queries, k, params=params)


@pytest.fixture
def gpu_copies(monkeypatch):
    """FAISS claims two GPUs. The list holds each index that is copied to one."""
    copies = []

    def copy(*args):
        copies.append(made := GpuCopy(*args))
        return made

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 2)
    monkeypatch.setattr(faiss, "StandardGpuResources", Resources, raising=False)
    monkeypatch.setattr(faiss, "index_cpu_to_gpu", copy, raising=False)
    monkeypatch.setattr(faiss_gpu, "_resources", {})
    return copies


def generated(items, queries):
    rng = np.random.default_rng(0)
    vectors = [rng.normal(size=(count, 8)).astype(np.float32) for count in (items, queries)]
    return *vectors, Ragged.from_lists([rng.permutation(items)[:5] for _ in range(queries)])


def opened(kind, device, items, queries, excluded):
    return Searching(kind, 0.9, 10, torch.device(device)).open(items, lambda: (queries, excluded))


def test_concurrent_calls_take_turns_in_faiss_and_get_their_own_lists(ranker, gpu_copies):
    models = {device: load(ranker, device=device, index="faiss") for device in ("cpu", "cuda")}
    items = models["cpu"].recommend("listener-0003", 40).table["item_id"].to_pylist()

    def lists(device, number):
        model, user = models[device], f"listener-{number:04d}"
        allow = items[number:] if number % 2 else None
        recommended = model.recommend(user, 5, allow=allow).table["item_id"]
        return recommended.to_pylist(), model.similar_users(user, 5).table["neighbour_id"].to_pylist()

    numbers = range(3, 27)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda number: lists("cuda", number), numbers))
    assert found == [lists("cpu", number) for number in numbers]
    [resources] = {copy.resources for copy in gpu_copies}
    assert resources.most_users == 1
    assert len(gpu_copies) == 2  # of the items and of the users: no allow list makes one
    assert sum(copy.searches for copy in gpu_copies) == 2 * len(numbers)


def test_an_index_takes_only_its_own_gpu_and_shares_that_ones_resources(gpu_copies):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    data = generated(1000, 40)
    for kind, device in ("auto", "cuda:1"), ("faiss", "cuda"), ("ivf", "cuda:1"), ("hnsw", "cuda:0"):
        opened(kind, device, *data)
    assert [copy.gpu for copy in gpu_copies] == [1, 0, 1]
    assert Counter(copy.resources for copy in gpu_copies) == {
        gpu_copies[0].resources: 2,
        gpu_copies[1].resources: 1,
    }


def test_a_query_too_deep_for_the_gpu_goes_to_the_cpu_index(gpu_copies):
    items, queries, _ = generated(3000, 2)
    excluded = Ragged.from_lists([[7], range(2500)])
    found = opened("faiss", "cuda", items, queries, excluded).search(queries, 10, excluded)
    exact = TorchIndex(torch.from_numpy(items)).search(queries, 10, excluded)
    assert found.items.values.tolist() == exact.items.values.tolist()
    assert gpu_copies[0].searches == 1


@pytest.mark.parametrize("kind", ["faiss", "ivf", "ivfpq"])
def test_a_gpu_index_keeps_to_a_mask_without_a_selector(kind, gpu_copies, monkeypatch):
    monkeypatch.setattr("dist_rec.search.approximate._EXACT_SPEEDUP", 0.05)
    items, queries, excluded = data = generated(2000, 300)
    index = opened(kind, "cuda", *data)
    numbers = np.arange(2000)
    # The third allows half of the items, and none that are near some queries. The last is searched exactly.
    for allowed, in_faiss in (
        (numbers % 3 == 0, True),
        (numbers > 9, True),
        (items[:, 0] > 0, True),
        (numbers < 4, False),
    ):
        searches = gpu_copies[0].searches
        found = index.search(queries, 10, excluded, allowed)
        exact = TorchIndex(torch.from_numpy(items)).search(queries, 10, excluded, allowed)
        assert allowed[found.items.values].all()
        assert found.items.lengths.tolist() == exact.items.lengths.tolist()
        assert recalls(found, exact).mean() >= (1 if kind == "faiss" else 0.88)
        assert (gpu_copies[0].searches > searches, len(gpu_copies)) == (in_faiss, 1)


@pytest.mark.parametrize("fits", [True, False])
def test_ivfpq_rescores_on_the_gpu_if_the_vectors_fit(fits, gpu_copies, counting, monkeypatch):
    items, queries, excluded = data = generated(1000, 60)
    if not fits:
        monkeypatch.setitem(faiss_gpu._resources, 0, Resources())
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (items.nbytes, 2**30))
    index = opened("ivfpq", "cuda", *data)
    with counting() as counts:
        found = index.search(queries, 10, excluded)
    on_cpu = opened("ivfpq", "cpu", *data).search(queries, 10, excluded)
    assert found.items.values.tolist() == on_cpu.items.values.tolist()
    assert found.scores == pytest.approx(
        (queries[found.items.owners] * items[found.items.values]).sum(1), 1e-4
    )
    assert gpu_copies[0].searches == 1
    assert (counts.flops >= 2 * found.scores.size * items.shape[1]) == fits
    assert (counts.copies_to_device, counts.syncs.total()) == ((1, 1) if fits else (0, 0)), str(counts)


@pytest.mark.parametrize("kind", ["torch", "faiss", "ivf"])
def test_a_search_makes_at_most_one_copy_and_one_sync(kind, gpu_copies, counting):
    _, queries, excluded = data = generated(1000, 200)
    index = opened(kind, "cuda", *data)
    with counting() as counts:
        index.search(queries, 10, excluded)
    assert (counts.copies_to_device, counts.syncs.total()) == ((1, 1) if kind == "torch" else (0, 0)), str(
        counts
    )


@pytest.mark.parametrize("kind", ["auto", "ivf", "ivfpq"])
@pytest.mark.parametrize("can_return", [True, False])
def test_faiss_gets_only_the_cached_memory_that_torch_returns(kind, can_return, gpu_copies, monkeypatch):
    memory = {"free": faiss_gpu._RESOURCE_BYTES, "cached": 2**33}

    def empty_cache():
        if can_return:
            memory.update(free=memory["free"] + memory["cached"], cached=0)

    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (memory["free"], 2**34))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: memory["cached"])
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    _, queries, excluded = data = generated(1000, 40)
    found = opened(kind, "cuda", *data).search(queries, 10, excluded)
    assert (len(gpu_copies), len(found.scores)) == (can_return, 400)


def shrink_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(sharded_index, "_BLOCK_CELLS", 1000)


@pytest.mark.parametrize("kind", ["auto", "faiss", "torch"])
@pytest.mark.parametrize("k", [10, 2000])
def test_vectors_that_do_not_fit_are_searched_shard_by_shard(kind, k, gpu_copies, counting, monkeypatch):
    items, queries, excluded = generated(1001, 30)
    items, queries = items.round(), queries.round()  # exact products, and many ties across shards
    whole = TorchIndex(torch.from_numpy(items)).search(queries, k, excluded)
    shrink_the_gpu(monkeypatch)
    with counting() as opening:
        index = opened(kind, "cuda", items, queries, excluded)
    with counting() as searching:
        found = index.search(queries, k, excluded)
    assert (opening.bytes_to_device, gpu_copies) == (0, [])
    assert searching.copies_to_device == 1 + 9  # the queries, and shards of 125 items
    assert found.items.offsets.tolist() == whole.items.offsets.tolist()
    assert found.items.values.tolist() == whole.items.values.tolist()
    assert found.scores.tolist() == whole.scores.tolist()
    allowed = np.arange(1001) % 5 == 0
    with counting() as searching:
        found = index.search(queries, k, excluded, allowed)
    whole = TorchIndex(torch.from_numpy(items)).search(queries, k, excluded, allowed)
    assert searching.copies_to_device == 1 + 2
    assert found.items.values.tolist() == whole.items.values.tolist()


def test_an_ivf_index_that_does_not_fit_stays_on_the_host(gpu_copies, monkeypatch):
    _, queries, excluded = data = generated(1000, 40)
    shrink_the_gpu(monkeypatch)
    found, on_cpu = (opened("ivf", device, *data).search(queries, 10, excluded) for device in ("cuda", "cpu"))
    assert found.items.values.tolist() == on_cpu.items.values.tolist() and not gpu_copies


def test_export_and_the_api_give_the_same_lists_from_shards(ranker, tmp_path, monkeypatch, capsys):
    def lists(name):
        run("export", f"run={ranker}", f"out={tmp_path / name}.parquet", "device=cuda", "k=5")
        model = load(ranker, device="cuda")
        known = model.recommend(["listener-0003", "listener-0004"], 40).table
        items = known["item_id"].to_pylist()
        tables = [
            pq.read_table(f"{tmp_path / name}.parquet"),
            known,
            model.recommend("listener-0003", 5, deny=items[:3]).table,
            model.recommend_new(items[:3], 5).table,
        ]
        return [table["item_id"].to_pylist() for table in tables], model._saved.model.device.type

    whole, device = lists("whole")
    assert device == "cuda" and "shard by shard" not in "".join(capsys.readouterr())
    shrink_the_gpu(monkeypatch)
    assert lists("sharded") == (whole, "cpu")
    assert "shard by shard" in "".join(capsys.readouterr())
