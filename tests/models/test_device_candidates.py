"""The second stage in torch, as a GPU runs it, against the kernel."""

import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from dist_rec.core.device_sparse import Sums
from dist_rec.core.ragged import Ragged
from dist_rec.models.tafa_next import candidates
from dist_rec.nn.reranker import on_host
from dist_rec.parallel.world import World
from dist_rec.recommend import reranking
from dist_rec.search.selection import best_scored
from dist_rec.training.reranker_fit import JudgedLists
from tests import event_logs, taproom
from tests.helpers import SMALL_NEXT, run, task_for

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
FEW = {"proposals": 3, "trending_items": 2, "hop_items": 4}  # so that lists are cut, also among ties


@pytest.fixture(scope="module", params=["reviews", "orders", "sessions"])
def prepared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "reviews":
        keys = *taproom.write(folder, 150), "split_by=time", "vectors=none"
    else:
        rows = (
            event_logs.orders(users=140, days=40) if request.param == "orders" else event_logs.sessions(300)
        )
        keys = (f"data={event_logs.write(folder / 'log.parquet', rows)}",)
    run("prepare", *keys, f"out={folder}/prepared")
    return folder / "prepared"


def counted_task(prepared, device):
    task = task_for("tafa_next", prepared, *SMALL_NEXT, world=World(torch.device(device)))
    task.model.eval()
    with torch.no_grad():
        task._count()
    torch.manual_seed(0)
    for network in filter(None, (task.model.reranker, task.model.count_network)):
        for weight in network.parameters():
            torch.nn.init.normal_(weight, std=0.3)
        network.scales.abs_()
    task.model.forget_generator()
    return task


def users_of(task):
    """The first has no row, and the second has one."""
    users = task.feed.data.histories(pa.concat_tables(task.everyone.in_order())).take(np.arange(140))
    return users.where((users.items.owners > 1) | (np.arange(len(users.liked)) == users.items.offsets[1]))


def assert_same(found, expected):
    order = np.lexsort((expected.items.values, expected.items.owners))
    again = np.lexsort((found.items.values, found.items.owners))
    assert found.items.offsets.tolist() == expected.items.offsets.tolist()
    assert found.items.values[again].tolist() == expected.items.values[order].tolist()
    np.testing.assert_allclose(on_host(found.features)[again], expected.features[order], atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(found.scores[again], expected.scores[order], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_torch_finds_the_kernels_candidates_ties_and_features(prepared, device, monkeypatch):
    task = counted_task(prepared, "cpu")
    store = task.model.feature_store
    monkeypatch.setattr(type(store), "constants", store.constants._replace(**FEW))
    generator = task.model.candidate_generator()
    users = users_of(task)
    items = task.model.sizes.items
    rng = np.random.default_rng(0)
    found = Ragged.from_lists([rng.choice(items, user % 4, replace=False) for user in range(len(users))])
    excluded = users.items.first(2).union(Ragged.singles(np.full(len(users), items + 7)))
    nothing = Ragged.empty(len(users))
    requests = [
        (users, found, excluded, rng.random(items + 9) < 0.7),
        (replace(users, times=np.full(len(users.liked), np.nan)), nothing, nothing, None),
        (users, found, None, None),
        (users.where(np.zeros(len(users.liked), bool)), nothing, None, None),
    ]

    def part_scores(listed):
        return np.outer(listed.values / items, np.ones(len(task.model.parts))).astype(np.float32)

    def generated():
        return [generator(asking, listed, part_scores, *rules) for asking, listed, *rules in requests]

    expected = generated()
    generator.on_device = twin = generator.twin_on(torch.device(device))
    terms = twin.terms(users.items.lengths, found.lengths + generator.most_proposed)
    for first, second in zip(generated(), expected, strict=True):
        assert first.features.device == torch.device(device)
        assert_same(first, second)
    # Blocks are now of a few users, and the longest histories are left to the kernel.
    monkeypatch.setattr(candidates, "_BLOCK_TERMS", int(terms.max()) - 1)
    assert_same(generator(users, found, part_scores, *requests[0][2:]), expected[0])


@pytest.mark.parametrize("device", DEVICES)
def test_equal_scores_go_to_the_lowest_columns_and_none_is_chosen_at_0(device):
    keys = torch.tensor([7, 3, 5, 3, 9, 1, 2**32 + 4, 2**32 + 2], device=device)
    terms = torch.tensor([2, 1, 2, 1, 3, 2, 0, -1], device=device).float()
    ranked = Sums.of(keys, terms[:, None]).ranked()
    assert ranked.keys[ranked.best(3, ranked.keys != 1)].tolist() == [9, 3, 5]


@pytest.mark.gpu
def test_a_gpu_gives_the_hosts_lists_and_leaves_few_users_and_large_tables_to_it(prepared, monkeypatch):
    task = counted_task(prepared, "cuda:0")
    model = task.model
    users = users_of(task)
    items = model.item_matrix().detach().cpu().numpy()
    queries = np.random.default_rng(0).standard_normal((len(users), items.shape[1]), np.float32)
    found = best_scored(queries @ items.T, 5, users.items).items
    second = reranking.SecondStage(model)
    few = np.arange(5)
    second.rank(users.take(few), queries[few], items, found.take(few), 10, users.items.take(few))
    assert "on_device" not in vars(second.candidates) and second._copied is None
    on_gpu = second.rank(users, queries, items, found, 10, users.items)
    assert second.candidates.on_device is not None and second._copied[1].is_cuda

    listed = second.candidates.by_counts(users, found, users.items, None, 0)
    judged = JudgedLists.wanting(listed, found, users.numbers)
    assert judged.features.is_cuda and isinstance(pickle.loads(pickle.dumps(judged)).features, np.ndarray)

    for module in candidates, reranking:
        monkeypatch.setattr(module, "has_room", lambda device, size: False)
    model.set_signals(model.signals)
    second = reranking.SecondStage(model)
    expected = second.rank(users, queries, items, found, 10, users.items)
    assert second.candidates.on_device is None
    assert on_gpu.scores == pytest.approx(expected.scores, abs=1e-3)
    assert (on_gpu.items.values == expected.items.values).mean() > 0.99  # rounding may swap two


def test_the_syncs_of_a_block_do_not_grow_with_its_users(prepared, counting):
    task = counted_task(prepared, "cuda:0")
    generator = task.model.candidate_generator()
    assert generator.on_device is not None
    syncs = []
    for copies in 1, 3:
        users = users_of(task).take(np.tile(np.arange(140), copies))
        with counting() as counts:
            generator.by_counts(users, users.items.first(1), users.items, None, 0)
        syncs.append(counts.syncs.total())
    assert syncs[0] == syncs[1] <= 14 + len(generator.spec.scores), str(counts)
