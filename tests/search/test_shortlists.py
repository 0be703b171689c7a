"""Sign codes against their plain twin, and the recall of the search that is made of them."""

import numpy as np
import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.kernels.sign_scan import BITS, listed_products
from dist_rec.parallel.world import World
from dist_rec.recommend.searching import Searching, described
from dist_rec.search.approximate import recalls
from dist_rec.search.calibration import EXACT, Calibration
from dist_rec.search.host_index import HostIndex
from dist_rec.search.shortlist_index import ShortlistIndex, index_arrays
from dist_rec.search.sign_codes import Axes, SignCodes

CPU = torch.device("cpu")
ALONE = World(CPU)
COUNT = 9001


def small_tastes(width=96):
    """Items in tastes of 30, with a last column of popularity, and users who have one taste each."""
    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(COUNT // 30 + 1, width))
    items = tastes[np.arange(COUNT) // 30] + 1.5 * rng.normal(size=(COUNT, width))
    queries = tastes[rng.integers(len(tastes), size=800)] + rng.normal(size=(800, width))
    items[:, -1] = 10 * rng.exponential(size=COUNT)
    queries[:, -1] = 1
    excluded = Ragged.from_lists([rng.permutation(COUNT)[: row % 7] for row in range(800)])
    return items.astype(np.float32), queries.astype(np.float32), excluded


ITEMS, QUERIES, EXCLUDED = small_tastes()
SAMPLE = np.arange(500)
OTHERS = np.arange(500, 800)


def coded(items, queries=QUERIES):
    pieces = [(np.arange(len(items)), torch.from_numpy(items))]
    axes = Axes.fitted(pieces, len(items), queries, items.shape[1] - 1, ALONE)
    return SignCodes.of(pieces, len(items), axes, ALONE)


@pytest.fixture(scope="module")
def arrays():
    return index_arrays(ITEMS, QUERIES[SAMPLE], EXCLUDED.take(SAMPLE), 20, ALONE)


def plain_estimates(codes, queries):
    turned = codes.turned(queries).astype(float)
    step = 0.586 * np.sqrt(np.square(turned).mean(1, keepdims=True))
    levels = np.floor(turned / step).clip(-4, 3) + 0.5
    levels *= np.square(turned).sum(1, keepdims=True) / (turned * levels).sum(1, keepdims=True)
    return np.column_stack([levels, codes.shifts(queries), np.ones(len(queries))]) @ codes.decoded().numpy().T


@pytest.mark.parametrize("share", [1, 0.3, 0.002])
@pytest.mark.parametrize("count", [1, 70])
def test_a_shortlist_has_the_eligible_items_with_the_best_estimates(share, count):
    codes = coded(ITEMS)
    queries = QUERIES[:count].copy()
    queries[1::2, -1] = -0.5  # another weight of popularity
    allowed = np.random.default_rng(1).random(COUNT) < share
    estimates = np.where(allowed, plain_estimates(codes, queries), -np.inf)
    excluded = Ragged.from_lists(np.argsort(-estimates)[:, 2:9:2])
    estimates[excluded.owners, excluded.values] = -np.inf
    listed, estimated = codes.shortlists(queries, 40, excluded, None if share == 1 else allowed)
    for found, values, row in zip(listed, estimated, estimates, strict=True):
        best = np.sort(row[row > -np.inf])[-40:]
        assert (found[len(best) :] == -1).all() and (np.diff(found[: len(best)]) > 0).all()
        assert np.sort(row[found[: len(best)]]) == pytest.approx(best, abs=1e-3)
        assert values[: len(best)] == pytest.approx(row[found[: len(best)]], abs=1e-3)


def test_of_equal_estimates_the_first_items_win_and_nothing_varies_without_harm():
    codes = coded(np.ones((100, 3), np.float32), np.ones((10, 3), np.float32))
    listed, _ = codes.shortlists(np.ones((1, 3), np.float32), 5, Ragged.from_lists([[1]]))
    assert listed.tolist() == [[0, 2, 3, 4, 5]]
    with pytest.raises(ValueError, match="do not fit an index of 100 items"):
        codes.shortlists(np.ones((1, 3), np.float32), 5, Ragged.empty(1), np.ones(99, bool))


def test_estimates_follow_the_scores():
    codes = coded(ITEMS)
    scores = QUERIES[:20] @ ITEMS.T
    assert codes.blocks.nbytes + codes.popularity.nbytes < (BITS / 8 + 9) * COUNT
    for estimates, exact in zip(plain_estimates(codes, QUERIES[:20]), scores, strict=True):
        assert np.corrcoef(estimates, exact)[0, 1] > 0.85


def test_listed_products_of_floats_and_of_bfloat16():
    items = torch.from_numpy(ITEMS).bfloat16()
    listed = np.random.default_rng(0).integers(-1, 9, (5, 7)).astype(np.int32)
    products = QUERIES[:5, None] * items.float().numpy()[listed] * (listed >= 0)[:, :, None]
    for rows in items.float().numpy(), items.view(torch.int16).numpy():
        found = listed_products(QUERIES[:5], rows, listed, np.array([0, 90, 96]))
        assert found == pytest.approx(np.add.reduceat(products, [0, 90], axis=2), abs=1e-3)


@pytest.mark.parametrize("target", [0.8, 0.95])
def test_the_search_has_the_recall_that_it_states_with_exact_scores_and_under_masks(arrays, target):
    searching = Searching("auto", target, 20, CPU)
    index = searching.open(ITEMS, None, arrays)
    queries = QUERIES[OTHERS]
    excluded = EXCLUDED.take(OTHERS)
    numbers = np.arange(COUNT)
    masks = [None, numbers > 9, numbers // 30 % 2 == 0, ITEMS[:, -1] < 2, numbers < 7, numbers < 0]
    for allowed in masks:
        found = index.search(queries, 20, excluded, allowed)
        exact = HostIndex(ITEMS).search(queries, 20, excluded, allowed)
        assert found.items.lengths.tolist() == exact.items.lengths.tolist()
        assert allowed is None or allowed[found.items.values].all()
        assert not excluded.contains(found.items.owners, found.items.values).any()
        scores = (queries[found.items.owners] * ITEMS[found.items.values]).sum(1)
        assert found.scores == pytest.approx(scores, abs=1e-3)
        assert recalls(found, exact).mean() >= target
        if allowed is None:
            assert searching.facts["recall"] == pytest.approx(recalls(found, exact).mean(), abs=0.02)
    assert "sign codes (shortlist=" in described(searching.facts)


def test_the_recall_is_not_measured_on_the_queries_that_shaped_the_axes():
    """With more columns than signs, those would flatter it."""
    items, queries, _ = small_tastes(width=600)
    index = ShortlistIndex(index_arrays(items, queries[SAMPLE], Ragged.empty(500), 20, ALONE), items, 0.8)
    found, exact = (one.search(queries[OTHERS], 20, Ragged.empty(300)) for one in (index, HostIndex(items)))
    assert index.length != EXACT and index.recall == pytest.approx(recalls(found, exact).mean(), abs=0.03)


def test_a_mask_that_leaves_out_all_of_a_querys_taste_keeps_the_recall(monkeypatch):
    """What is left scores alike, so the calibrated length is far too short."""
    monkeypatch.setattr("dist_rec.search.calibration._ITEMS_PER_PLACE", 2)
    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(300, 600)).astype(np.float32)
    items = tastes.repeat(30, axis=0) + rng.normal(size=(9000, 600)).astype(np.float32) / 2
    items[4500:] = rng.normal(size=(4500, 600))
    stored = index_arrays(items, tastes[:150].repeat(4, axis=0), Ragged.empty(600), 20, ALONE)
    index = ShortlistIndex(stored, items)
    search = tastes[:100], 20, Ragged.empty(100), np.arange(9000) >= 4500
    exact = HostIndex(items).search(*search)
    assert recalls(index.from_shortlists(*search, 4 * index.length), exact).mean() < 0.95
    assert recalls(index.search(*search), exact).mean() >= 0.95


def test_one_query_gets_the_list_that_it_gets_among_many_and_a_short_list_begins_a_long_one(arrays):
    index = ShortlistIndex(arrays, ITEMS, 0.8)
    together = index.search(QUERIES[:70], 20, Ragged.empty(70))
    for row in 0, 69:
        alone = index.search(QUERIES[row : row + 1], 5, Ragged.empty(1))
        assert alone.items.values.tolist() == together.items[row][:5].tolist()


def test_a_target_that_no_shortlist_reaches_or_a_very_long_list_is_searched_exactly(arrays):
    weak = arrays | {"recalls": np.array([[40, 0.5, 0.6]])}
    for stored, k in (weak, 20), (arrays, 3000):
        searching = Searching("auto", 0.95, 20, CPU)
        found = searching.open(ITEMS, None, stored).search(QUERIES[:30], k, Ragged.empty(30))
        exact = HostIndex(ITEMS).search(QUERIES[:30], k, Ragged.empty(30))
        assert found.items.values.tolist() == exact.items.values.tolist()
        assert described(searching.facts).endswith("exactly") == (stored is weak)
    assert Calibration(np.array([[40, 0.96, 0.9], [64, 0.97, 0.98]])).chosen(0.95) == (64, 0.98)
    assert Calibration(np.zeros((0, 3))).chosen(0.5) == (EXACT, 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("room", ["for the vectors", "for the codes", "none"])
def test_a_gpu_searches_exactly_or_else_the_codes_or_else_leaves_them_to_the_host(room, monkeypatch):
    items, queries, excluded = small_tastes(width=600)
    stored = index_arrays(items, queries[:400], excluded.take(np.arange(400)), 20, ALONE)
    free = {"for the vectors": 2**32, "for the codes": items.nbytes, "none": 0}[room]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 2**33))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    searching = Searching("auto", 0.9, 20, torch.device("cuda"))
    found = searching.open(items, None, stored).search(queries[400:], 20, Ragged.empty(400))
    assert recalls(found, HostIndex(items).search(queries[400:], 20, Ragged.empty(400))).mean() >= 0.9
    said = searching.facts["searched_by"]
    assert ("sign codes" in said, "cuda" in said) == (room != "for the vectors", room != "none")
