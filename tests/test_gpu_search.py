"""Indexes on a GPU: what they hold there, who may enter them, and what crosses to the host."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from dist_rec import load
from dist_rec.data.ragged import Ragged
from dist_rec.retrieval import faiss_gpu
from dist_rec.retrieval.torch_index import TorchIndex
from dist_rec.serving.searching import Searching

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

    def search(self, queries, k):
        assert k <= 2048
        with self.resources.used():
            self.searches += 1
            return self.index.search(queries, k)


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
    return Searching(kind, 0.9, 10, torch.device(device)).open(items, None, lambda: (queries, excluded))


def test_concurrent_calls_take_turns_in_faiss_and_get_their_own_lists(ranker, gpu_copies):
    models = {device: load(ranker, device=device, index="faiss") for device in ("cpu", "cuda")}
    items = models["cpu"].recommend("listener-0003", 40).table["item_id"].to_pylist()

    def lists(device, number):
        model, user = models[device], f"listener-{number:04d}"
        allow = items[number:] if number % 2 else None  # each allow list builds an index, and frees the last
        recommended = model.recommend(user, 5, allow=allow).table["item_id"]
        return recommended.to_pylist(), model.similar_users(user, 5).table["neighbour_id"].to_pylist()

    numbers = range(3, 27)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda number: lists("cuda", number), numbers))
    assert found == [lists("cpu", number) for number in numbers]
    [resources] = {copy.resources for copy in gpu_copies}
    assert resources.most_users == 1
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


@pytest.mark.parametrize("fits", [True, False])
def test_ivfpq_rescores_on_the_gpu_if_the_vectors_fit(fits, gpu_copies, counting, monkeypatch):
    items, queries, excluded = data = generated(1000, 60)
    if not fits:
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
def test_a_search_makes_one_copy_and_one_sync(kind, gpu_copies, counting):
    _, queries, excluded = data = generated(1000, 200)
    index = opened(kind, "cuda", *data)
    with counting() as counts:
        index.search(queries, 10, excluded)
    assert (counts.copies_to_device, counts.syncs.total()) == (1, 1), str(counts)
