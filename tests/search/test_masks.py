"""Coded products lose no item, and an approximate index keeps its recall under any mask."""

import numpy as np
import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.kernels import top_k
from dist_rec.recommend.older import Older
from dist_rec.recommend.searching import Searching
from dist_rec.search.approximate import recalls
from dist_rec.search.byte_codes import ByteCodes
from dist_rec.search.host_index import HostIndex


def awkward_items(kind, rng):
    items = rng.normal(size=(500, 700 if kind == "wide" else 37))
    if kind == "scales":
        items *= 10.0 ** rng.integers(-8, 8, items.shape[1]) * 10.0 ** rng.integers(-3, 3, (len(items), 1))
    if kind == "alike":  # they differ by far less than one step of a code
        items = items[0] + 1e-4 * items
    if kind == "wide":  # the largest sum of codes
        items = np.sign(items) * (rng.random((len(items), 1)) < 0.5) + 1e-3
    if kind == "sparse":
        items *= rng.random(items.shape) < 0.03
    if kind == "broken":
        items[::7, 3] = np.nan
        items[5, 2] = np.inf
    return items.astype(np.float32)


@pytest.mark.parametrize("kind", ["plain", "scales", "alike", "wide", "sparse", "broken"])
@pytest.mark.parametrize("batch, adds", [(1, False), (30, True), (5, False), (30, False)])
@pytest.mark.parametrize("typical", ["these", "others"])
def test_the_first_pass_over_codes_changes_no_list_and_no_score(kind, batch, adds, typical):
    rng = np.random.default_rng(0)
    items = awkward_items(kind, rng)
    queries = np.vstack([rng.normal(size=items[:20].shape), items[:9], 0 * items[1:2]]).astype(np.float32)
    every = Ragged.repeated(np.arange(len(items)), len(queries))
    scores = top_k.part_products(queries, items, every.values, every.offsets, np.array([0, items.shape[1]]))
    added = rng.normal(size=(len(queries), len(items)) if adds else (0, 0)).astype(np.float32)
    scores = scores.reshape(len(queries), -1) + (added if adds else 0)
    allowed = rng.random(len(items)) < 0.9
    scores[:, ~allowed] = -np.inf
    hidden = np.argsort(-scores)[:, 1].copy()  # each query's second best
    scores[np.arange(len(queries)), hidden] = -np.inf

    codes = ByteCodes(items, queries if typical == "these" else 1 + 0 * items[1:2])
    best, found = top_k.empty_heaps(len(queries), 10)
    bounds = np.arange(len(queries) + 1)
    for start in range(0, len(queries), batch):
        rows = slice(start, start + batch)
        own = bounds[start : start + batch + 1]
        codes.offer(codes.places(allowed), queries[rows], hidden, own, added[rows], best[rows], found[rows])
    found, offsets, best = top_k.sorted_lists(best, found)
    for row, line in enumerate(scores):
        expected = [item for item in np.argsort(-line, kind="stable") if line[item] > -np.inf][:10]
        assert Ragged(found, offsets)[row].tolist() == expected
        assert Ragged(best, offsets)[row].tolist() == line[expected].tolist()


def test_a_large_catalogue_gives_the_same_lists_in_any_batch_and_on_two_threads():
    rng = np.random.default_rng(0)
    items, queries = (rng.integers(-9, 10, (count, 70)).astype(np.float32) for count in (9000, 600))
    expected = np.argsort(-queries @ items.T, kind="stable")[:, :5]
    torch.set_num_threads(2)
    index = HostIndex(items)
    for count in 1, 20, 600, 1:
        found = index.search(queries[:count], 5, Ragged.empty(count))
        assert found.items.values.tolist() == expected[:count].ravel().tolist()


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_added_scores_count_like_products(count, share):
    rng = np.random.default_rng(0)
    shapes = (2500, 4), (count, 4), (count, 2500)
    items, queries, added = (rng.integers(-9, 10, shape).astype(np.float32) for shape in shapes)
    allowed = rng.random(2500) < share
    found = HostIndex(items).search(queries, 9, Ragged.empty(count), allowed, added)
    scores = np.where(allowed, queries @ items.T + added, -np.inf)
    assert found.items.values.tolist() == np.argsort(-scores, kind="stable")[:, :9].ravel().tolist()


def test_a_mask_or_a_query_of_the_wrong_size_is_refused():
    index = HostIndex(np.ones((5, 3), np.float32))
    for width, allowed in (3, np.ones(4, bool)), (2, None):
        with pytest.raises(ValueError, match="do not fit an index of 5 x 3"):
            index.search(np.ones((1, width), np.float32), 2, Ragged.empty(1), allowed)


@pytest.mark.parametrize("kind", ["ivf", "ivfpq", "hnsw"])
def test_an_approximate_index_keeps_its_recall_under_masks(kind, monkeypatch):
    pytest.importorskip("faiss")
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(12, 8))
    clusters = rng.integers(12, size=4000)
    items = (centres[clusters] + 0.6 * rng.normal(size=(4000, 8))).astype(np.float32)
    queries = items[:200]
    excluded = Ragged.singles(np.arange(200))
    index = Searching(kind, 0.9, 10, torch.device("cpu")).open(items, lambda: (queries, excluded))
    masks = [rng.random(4000) < share for share in (0.95, 0.5, 0.2, 0.02, 0.001, 0)]
    masks += [clusters % 2 == 0, clusters == 3, np.linalg.norm(items, axis=1) < 3]
    for speedup in 0.05, 4:  # so small a catalogue would otherwise be searched exactly under most masks
        monkeypatch.setattr("dist_rec.search.approximate._EXACT_SPEEDUP", speedup)
        for allowed in masks:
            found = index.search(queries, 10, excluded, allowed)
            exact = HostIndex(items).search(queries, 10, excluded, allowed)
            assert allowed[found.items.values].all()
            assert (found.items.values != found.items.owners).all()
            assert found.items.lengths.tolist() == exact.items.lengths.tolist()
            assert recalls(found, exact).mean() >= 0.9


def test_queries_of_many_dates_get_only_older_items_that_the_mask_allows():
    rng = np.random.default_rng(0)
    items = rng.integers(-9, 10, (1500, 4)).astype(np.float32)
    dates = np.where(rng.random(1500) < 0.1, np.nan, rng.integers(400, size=1500))
    allowed = rng.random(1500) < 0.5
    queries = np.arange(60)
    older = Older.than(dates, queries)
    found = older.search(HostIndex(items), items[queries], 7, Ragged.singles(queries), allowed)
    for query in queries:
        order = np.argsort(-items @ items[query], kind="stable")
        eligible = allowed[order] & (dates[order] < older.limits[query])
        assert found[query].tolist() == order[eligible][:7].tolist()


def test_a_large_column_that_no_query_reads_costs_an_approximate_index_nothing():
    pytest.importorskip("faiss")
    rng = np.random.default_rng(0)
    items = (rng.normal(size=(30, 8))[rng.integers(30, size=3000)] + 0.2 * rng.normal(size=(3000, 8))).astype(
        "f"
    )
    queries = items[:200] * np.float32([1] * 7 + [0])
    efforts = []
    for scale in 0, 1000:
        items[:, -1] = scale * rng.normal(size=3000)
        searching = Searching("ivf", 0.9, 10, torch.device("cpu"))
        searching.open(items, lambda: (queries, Ragged.empty(200)))
        efforts.append(searching.facts["effort"])
    assert efforts[1] <= 2 * efforts[0]
