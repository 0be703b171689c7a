"""Every back end equals brute force, and the metrics equal their definitions."""

import statistics
import subprocess
import sys

import numpy as np
import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.evaluation.articles import ndcgs
from dist_rec.evaluation.items import ITEM_METRICS, item_values
from dist_rec.evaluation.tally import Tally
from dist_rec.search import backends, host_index, selection, torch_index
from dist_rec.search.backends import build_index
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import Exclusions
from tests.helpers import plain_item_metrics


@pytest.fixture(params=["torch", "faiss", "tiles", "codes"])
def backend(request, monkeypatch):
    if request.param == "torch":
        for module in backends, torch_index:
            monkeypatch.setattr(module, "HAS_NUMBA", False)
    if request.param == "codes":
        monkeypatch.setattr(host_index, "_FEW_QUERIES", 100)
        return "torch"
    if request.param == "tiles":
        monkeypatch.setattr(torch_index, "_WORTH_COMPILING", 1)
        for name, value in ("_FEW_QUERIES", 0), ("_TILE_ITEMS", 150), ("_WORTH_THREADS", 1000):
            monkeypatch.setattr(host_index, name, value)
        torch.set_num_threads(3)
        return "torch"
    if request.param == "faiss":
        pytest.importorskip("faiss")
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def check_against_brute_force(backend, device, rng, items, excluded, k, allowed=None):
    # Small whole numbers make every product exact, and ties common.
    matrix = rng.integers(-9, 10, (items, 6)).astype(np.float32)
    queries = rng.integers(-9, 10, (len(excluded), 6)).astype(np.float32)
    found = build_index(torch.from_numpy(matrix), backend, device)[0].search(
        queries, k, Ragged.from_lists(excluded), allowed
    )
    assert len(found.items) == len(excluded)
    for user, scores in enumerate(queries @ matrix.T):
        listed = found.items[user]
        eligible = np.setdiff1d(np.arange(items), excluded[user])
        eligible = eligible if allowed is None else eligible[allowed[eligible]]
        assert len(set(listed)) == len(listed) and set(listed) <= set(eligible)
        best = sorted(scores[eligible], reverse=True)[:k]
        assert scores[listed].tolist() == best == found.items.with_values(found.scores)[user].tolist()
        # FAISS alone chooses for itself among the items that tie for the last place.
        among = np.sort(listed) if backend == "faiss" else eligible
        assert listed.tolist() == among[np.argsort(-scores[among], kind="stable")][:k].tolist()


@pytest.mark.parametrize("seed", range(15))
def test_search_equals_brute_force(backend, device, seed, monkeypatch):
    monkeypatch.setitem(torch_index._BLOCK_SCORES, device.type, 1500 if seed % 3 else 150)
    monkeypatch.setattr(torch_index, "_SCORES_PER_RESULT", 4)
    monkeypatch.setattr(torch_index, "_COPIED_QUERIES", 16)
    monkeypatch.setattr(selection, "_FEW_SCORES", 0)
    rng = np.random.default_rng(seed)
    items = int(rng.integers(1, 400))
    excluded = [rng.permutation(items)[: rng.integers(items + 1)] for _ in range(seed * 2)]
    check_against_brute_force(backend, device, rng, items, excluded, k=int(rng.integers(1, 80)))
    # Both rules go on past the index's last item.
    excluded = [rng.integers(items + 9, size=len(hidden) // 2) for hidden in excluded]
    allowed = rng.random(items + 9) < (0, 0.05, 0.5, 0.9, 1)[seed % 5]
    check_against_brute_force(backend, device, rng, items, excluded, int(rng.integers(1, 80)), allowed)


@pytest.mark.parametrize("k", [50, 2500, 9000])
def test_heavy_users_and_lists_longer_than_what_is_left(backend, device, k):
    rng = np.random.default_rng(0)
    excluded = [rng.permutation(3000)[:count] for count in (0, 5, 1998, 1999, 2049, 2990, 3000)]
    check_against_brute_force(backend, device, rng, 3000, excluded, k)


@pytest.mark.parametrize("backend", ["torch", "tiles"], indirect=True)
@pytest.mark.parametrize("k", [1, 7, 900])
def test_top_k_of_tensors_equals_a_stable_sort(backend, device, k):
    rng = np.random.default_rng(k)
    items = torch.from_numpy(rng.integers(-2, 3, (701, 3))).float()
    queries = torch.from_numpy(rng.integers(-2, 3, (20, 3))).float()
    queries[0] = 0  # all its scores tie, as 0.0 or -0.0
    padded = torch.from_numpy(rng.integers(-300, 701, (20, 400))).clamp(min=-1)
    excluded = Exclusions(torch.arange(20, device=device)[:, None], padded.to(device))
    with torch.autocast(device.type, torch.bfloat16):
        found = torch_index.TorchIndex(items.to(device)).top_k(queries.to(device), k, excluded)
    scores = queries @ items.T
    for row, hidden in zip(scores, padded, strict=True):
        row[hidden[hidden >= 0]] = -torch.inf
    best, order = (part[:, :k] for part in scores.sort(descending=True, stable=True))
    assert found.items.device.type == found.scores.device.type == device.type
    assert torch.equal(found.scores.cpu(), best)
    assert torch.equal(found.items.cpu(), order.masked_fill(best == -torch.inf, -1))


@pytest.mark.parametrize("seed", range(5))
def test_listed_and_dense_scores_equal_a_stable_sort(device, seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(-2, 3, (9, 150)).astype(np.float32)
    excluded = Ragged.from_lists([rng.permutation(160)[: 18 * row] for row in range(9)])
    allowed = rng.random(160) < 0.7
    expected = [
        [item for item in np.argsort(-row, kind="stable") if allowed[item] and item not in excluded[query]][
            :12
        ]
        for query, row in enumerate(scores)
    ]
    shuffled = Ragged.from_lists([rng.permutation(np.arange(-10, 150).clip(min=-1)) for _ in scores])
    for found in (
        selection.best_listed(shuffled, scores[shuffled.owners, shuffled.values], 12, excluded, allowed),
        selection.best_scored(scores.copy(), 12, excluded, allowed),
        selection.best_scored(torch.tensor(scores).to(device), 12, excluded, allowed),
    ):
        assert [found.items[row].tolist() for row in range(9)] == expected
        assert found.scores.tolist() == scores[found.items.owners, found.items.values].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_metrics_and_intervals_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    lists = [rng.permutation(120)[: rng.integers(51)].tolist() for _ in range(40)]
    wanted = [rng.permutation(120)[: rng.integers(1, 80)].tolist() for _ in lists]
    ranked = Ragged.from_lists(lists)
    values = item_values(Ranking(ranked, np.zeros(len(ranked.values))), Ragged.from_lists(wanted))
    tally = Tally(ITEM_METRICS)
    for users in slice(7), slice(7, 7), slice(7, None):
        tally.add({name: column[users] for name, column in values.items()})
    plain = [plain_item_metrics(listed, set(liked)) for listed, liked in zip(lists, wanted, strict=True)]
    assert tally.metrics().keys() == plain[0].keys()
    for name, estimate in tally.metrics().items():
        column = [row[name] for row in plain]
        interval = 1.96 * statistics.pstdev(column) / 40**0.5
        assert estimate == pytest.approx({"mean": statistics.fmean(column), "ci95": interval, "n": 40})


@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_are_scikit_learns(seed):
    """Its ideal list ends at the cutoff, and ours does not; they agree up to 50 positives."""
    library, rng = pytest.importorskip("sklearn.metrics"), np.random.default_rng(seed)
    scores, labels = rng.random((30, 90)), rng.integers(1, 4, (30, 90)) * (rng.random((30, 90)) < 0.15)
    labels[:, 0] = 1
    everything = Ragged.from_lists([range(90)] * 30)
    ranking = selection.best_listed(everything, scores.ravel(), 50)
    values = item_values(ranking, everything.where(labels.ravel() > 0))
    found = {name: column.mean() for name, column in values.items()}
    assert found["ndcg"] == pytest.approx(library.ndcg_score(labels > 0, scores, k=50))
    for k in 5, 20, 50:
        listed = scores >= np.sort(scores)[:, [-k]]
        assert found[f"recall@{k}"] == pytest.approx(
            library.recall_score(labels > 0, listed, average="samples")
        )
        assert found[f"precision@{k}"] == pytest.approx(
            library.precision_score(labels > 0, listed, average="samples")
        )
    graded = Lists(np.arange(30), everything, labels.ravel(), Ragged.empty(30), np.zeros(0))
    assert ndcgs(ranking, graded).mean(0) == pytest.approx(
        [library.ndcg_score(labels, scores, k=k) for k in (1, 3, 5, 10)]
    )


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_faiss_gets_the_processors_own_kernels_and_the_environment_stays_as_it_was(monkeypatch):
    pytest.importorskip("faiss")
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    script = (
        "import os, threadpoolctl; from dist_rec.search.faiss_index import faiss_library; faiss_library();"
        "print(os.getenv('OPENBLAS_CORETYPE'), threadpoolctl.threadpool_info())"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.startswith("None [") and "Prescott" not in said
