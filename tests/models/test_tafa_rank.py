"""`tafa_rank`: each fast path against a plain twin, what it may not see, its switches, and its dials."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.sparse import csr_array

from dist_rec import load
from dist_rec.core.devices import moved_to
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.tafa_next import text
from dist_rec.models.tafa_next.batch import Step, Users
from dist_rec.models.tafa_next.neighbours import fit_neighbours
from dist_rec.models.tafa_next.softmax import ranking_loss, unit
from dist_rec.models.tafa_next.text import Reviews
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.softmax import Negatives
from dist_rec.nn.spectrum import SparseRows, leading_axes
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import LocalRows
from tests.helpers import (
    SMALL_RANK,
    exported_lists,
    metrics,
    run,
    saved_items,
    task_for,
    weights,
    write_csv,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_ranking_loss_is_a_masked_softmax(seed, sampled, device):
    rng = np.random.default_rng(seed)
    roles = rng.choice(4, (7, 11))  # no row, visible, a target, or padding that names the item
    roles[0], roles[1] = 1, 0  # one user sees every item, and one has nothing
    inputs = [torch.tensor(rng.normal(0, 2, (n, 5))).float().to(device).requires_grad_() for n in roles.shape]
    entries, role = (
        ItemBags.of(Ragged.from_lists(list(map(np.flatnonzero, roles)))),
        torch.tensor(roles[roles > 0]),
    )
    targets = torch.tensor(rng.random(len(role))).float() * (role == 2)
    biases, chances = torch.tensor(rng.random((2, 11))).float()
    drawn = torch.tensor([0, 3, 4, 8]) if sampled else torch.arange(11)
    negatives = Negatives(drawn, chances[drawn]) if sampled else None
    step = Step(Users(LocalRows(slice(None)), entries, None, None), targets, role < 3, None, None, negatives)
    fast = ranking_loss(*inputs, biases.to(device), moved_to(device, step))

    corrections = torch.full((11,), -1e9).index_copy(0, drawn, -chances[drawn].log() * sampled)
    cells, weights = torch.from_numpy(roles), targets[role == 2]
    logits = (inputs[0] @ inputs[1].T).cpu() + biases + corrections * (cells != 2)
    plain = -(logits.masked_fill(cells == 1, -1e9).log_softmax(1)[cells == 2] * weights).sum()
    found, expected = ([loss.cpu(), *torch.autograd.grad(3 * loss, inputs)] for loss in (fast, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_unit_rows_have_the_gradient_of_a_plain_division():
    rows = (
        torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
        * torch.tensor([0, 1e-3, 0.1, 1, 1, 9])[:, None]
    )
    pulls = torch.arange(30.0).view(6, 5)
    both = (
        unit(rows.requires_grad_()),
        rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=0.01),
    )
    found, expected = ([units, *torch.autograd.grad(units, rows, pulls)] for units in both)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(300, 90), (4, 90), (300, 3), (0, 9)])
def test_the_leading_axes_are_those_of_a_full_decomposition(shape):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=shape) * 0.8 ** np.arange(shape[1])
    values, axes = leading_axes(SparseRows.of(csr_array(rows), CPU), 6)
    exact, vectors = (part[..., -6:] for part in np.linalg.eigh(rows.T @ rows))
    assert axes.shape == (shape[1], 6)
    assert (axes * values @ axes.T).numpy() == pytest.approx(vectors * exact @ vectors.T, abs=1e-2)


def test_at_full_rank_the_neighbour_score_is_a_ridge_regression():
    cells = (np.random.default_rng(0).random((200, 30)) < 0.2).astype(np.float32)
    inputs, shrinkage, scales, *_ = fit_neighbours(SparseRows.of(csr_array(cells), CPU), 30, Partition(30))
    items = inputs * shrinkage * scales
    assert items.square().sum(1).mean().item() == pytest.approx(1)
    by_item = np.maximum(cells.sum(0), 1) ** -0.25
    damped = cells * by_item * np.maximum(cells.sum(1, keepdims=True), 1) ** -0.25
    gram = damped.T @ damped
    ridge = np.linalg.solve(gram + np.linalg.eigvalsh(gram)[-21] * np.eye(30), gram)
    found, expected = (inputs @ items.T).numpy(), by_item[:, None] * ridge / by_item
    expected /= np.linalg.norm(ridge / by_item, axis=0) ** 0.5
    assert found / found.std() == pytest.approx(expected / expected.std(), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_hidden_item_and_its_review_leave_the_input(prepared, seed):
    task = task_for("tafa_rank", prepared, *SMALL_RANK)
    table = pa.concat_tables(task.training.in_order())
    users, step = Histories.from_table(table).through("train"), task.batch(table, np.random.default_rng(seed))
    entries, visible = step.users.entries, step.users.weights > 0
    assert not (visible & (step.targets > 0)).any() and torch.equal(step.known, visible | (step.targets > 0))
    assert 0.4 < visible.float().mean() < 0.6

    # In a single step there is no padding, and users come by falling length.
    rows = users.items.with_values(np.arange(len(visible))).take(
        np.argsort(-users.items.lengths, kind="stable")
    )
    assert entries.items.tolist() == users.items.values[rows.values].tolist()
    shown = users.rearranged(rows.where(visible.numpy()))
    assert step.users.weights[visible].tolist() == [1 if liked else 0.5 for liked in shown.liked]
    vectors = task.model.text.of_reviews(Reviews.of(shown))
    written = torch.stack([part.sum(0) for part in vectors.split(shown.items.lengths.tolist())])
    torch.testing.assert_close(step.users.written, written, atol=5e-3, rtol=2e-3)


def test_held_out_rows_reach_no_weight_and_test_rows_no_blend(reviews_file, tmp_path):
    def trained(name, *scrambled):
        rows = pq.read_table(reviews_file).to_pylist()
        for row in rows:
            if row["split"] in scrambled:
                row["text"], row["rating"] = "guitar piano drums", 6 - row["rating"]
                row["timestamp"] += 10**8
        pq.write_table(pa.Table.from_pylist(rows), data := tmp_path / f"{name}.parquet")
        run(
            "train",
            "tafa_rank",
            f"data={data}",
            f"out={tmp_path / name}",
            "vector_dim=8",
            "epochs=1",
            *SMALL_RANK,
        )
        return weights(tmp_path / name)

    plain, other_test, other_valid = trained("a"), trained("b", "test"), trained("c", "valid", "test")
    assert {name for name in plain if not torch.equal(plain[name], other_test[name])} == set()
    assert {name for name in plain if not torch.equal(plain[name], other_valid[name])} == {"blend"}


SWITCHES = [
    "hidden=0",
    "tied=false",
    "item_text=false",
    "user_text=false",
    "item_text=false user_text=false",
    "neighbour_dim=0",
    "trend=false",
    "popularity=0 blend=false",
    "disliked_input=0 disliked_target=0",
    "nce=0.01",
    "lstm=true lstm_dim=4",
    "lstm=true lstm_dim=4 fusion=false user_text=false",
]


@pytest.mark.parametrize("switch", SWITCHES)
def test_every_part_can_be_switched_and_all_that_remain_learn(prepared, switch):
    task = task_for("tafa_rank", prepared, *SMALL_RANK, *(f"model.{word}" for word in switch.split()))
    learned = {name: weight for name, weight in task.model.named_parameters() if weight.requires_grad}
    before, optimizer = (
        {n: w.detach().clone() for n, w in learned.items()},
        torch.optim.Adam(learned.values(), 0.03),
    )
    for batch, count in (step for epoch in range(5) for step in task.batches(epoch)):
        optimizer.zero_grad()
        (task.model(batch) / count).backward()
        optimizer.step()
    # A softmax is blind to a bias that all its entries share.
    assert all("score" in name for name in learned if torch.equal(learned[name], before[name]))
    assert task.validation()["score"] > 0.25  # a random order scores about 0.17


def test_the_served_vectors_give_the_scores_that_training_uses(prepared):
    untrained_parts = "model.neighbour_dim=0", "model.user_text=false", "model.trend=false"
    task = task_for("tafa_rank", prepared, *SMALL_RANK, *untrained_parts)
    model = task.model.eval()
    step = task.batch(next(task.training.in_order()), np.random.default_rng(0))
    served = ranking_loss(model.queries(step.users), model.item_matrix(), torch.zeros(96), step)
    assert served.item() == pytest.approx(model(step).item(), rel=1e-5)


@pytest.mark.parametrize("name", ["tafa_rank", "tafa_next"])
def test_stored_vectors_are_continued_as_if_all_reviews_were_read_again(prepared, name):
    task = task_for(name, prepared, *SMALL_RANK)
    model = task.model.eval()
    torch.nn.init.normal_(model.from_user_text, std=0.1)
    users = Histories.from_table(next(task.training.in_order())).through("train")
    is_added = np.arange(len(users.liked)) >= users.items.offsets[users.items.owners + 1] - 2
    before = users.where(~is_added)
    stored = model.user_vectors(before)

    def with_reviews(users, is_kept):
        return replace(users, tokens=users.tokens.where(is_kept[users.tokens.owners]))

    continued = model.continued_vectors(stored, before, with_reviews(users, is_added))
    assert len(users) > 10 and continued == pytest.approx(model.user_vectors(users), abs=1e-3)


def test_split_by_time_the_model_follows_what_is_rising(tmp_path):
    rng = np.random.default_rng(0)
    # The items that are in fashion change twice, the second time shortly before the training rows end.
    rows = [
        {"user_id": rng.integers(300), "item_id": 10 * era + rng.integers(10), "timestamp": 10**9 + time}
        for time, era in enumerate(np.repeat([0, 1, 2], [400, 320, 280]))
    ]
    words = "train", "tafa_rank", f"data={write_csv(tmp_path / 'r.csv', rows)}", "split_by=time", "epochs=2"
    for trend in "true", "false":
        run(*words, f"model.trend={trend}", f"out={tmp_path / trend}")
    with_it, without = (metrics(tmp_path / trend)["test"]["ndcg"]["mean"] for trend in ("true", "false"))
    assert with_it > 1.3 * without


def train_one_epoch(rows, folder):
    data = write_csv(folder / "r.csv", rows)
    run("train", "tafa_rank", f"data={data}", f"out={folder / 'run'}", "epochs=1")


@pytest.mark.parametrize("time", [None, 10**9])
def test_without_differing_times_no_item_has_a_trend(time, tmp_path):
    rows = [{"user_id": n % 9, "item_id": n * n % 7, "timestamp": time} for n in range(40)]
    train_one_epoch(rows, tmp_path)
    assert not weights(tmp_path / "run")["statistics.trend"].any()


def test_a_refit_keeps_the_blend(prepared, ranker, tmp_path):
    out = shutil.copytree(ranker, tmp_path / "run")
    run("train", "tafa_rank", f"data={prepared}", f"out={out}", "epochs=8", "refit=true", *SMALL_RANK)
    blend = metrics(ranker)["blend"]
    assert (
        list(blend) == ["learned", "neighbours", "text", "trend", "popularity"] and blend["neighbours"] != 1.5
    )
    assert weights(out)["blend"].tolist() == list(blend.values())


def test_the_popularity_weight_is_a_dial_at_export(ranker, tmp_path):
    items = saved_items(ranker).to_pydict()
    counts = dict(zip(items["item_id"], items["train_positives"], strict=True))

    def lists(*words):
        run("export", f"run={ranker}", f"out={tmp_path / 'top.parquet'}", "k=5", *words)
        return exported_lists(tmp_path / "top.parquet")

    assert lists(f"popularity={metrics(ranker)['blend']['popularity']}") == lists()
    means = [
        np.mean([counts[i] for top in lists(f"popularity={w}").values() for i in top]) for w in (-2, 0, 5)
    ]
    assert means[0] < means[1] < means[2]


def test_a_weight_of_popularity_adds_to_every_kind_of_score_alike(ranker):
    items = saved_items(ranker).to_pydict()
    logs = dict(zip(items["item_id"], np.log1p(items["train_positives"]), strict=True))
    without = load(ranker, popularity=0)
    model = load(ranker, popularity=2)
    for row in model.recommend("listener-0007").to_list():
        asked = "listener-0007", row["item_id"]
        [plain] = without.rank(*asked).to_list()
        assert row["score"] == pytest.approx(plain["score"] + 2 * logs[row["item_id"]], abs=1e-4)
        assert row["score"] == pytest.approx(model.explain(*asked).score, abs=1e-4)
    assert np.shares_memory(model._saved.vectors, model._bundle.vectors("items"))


def test_a_model_without_popularity_may_be_given_some(prepared, tmp_path):
    settings = "epochs=1", "refit=false", "model.popularity=0", "model.blend=false", *SMALL_RANK
    run("train", "tafa_rank", f"data={prepared}", f"out={tmp_path}", *settings)
    model = load(tmp_path)
    bundle = model._bundle
    user = bundle.user_vectors(np.array([bundle.ids("users").to_pylist().index("listener-0007")]))[0]
    items = saved_items(tmp_path).to_pydict()
    plain = dict(zip(items["item_id"], bundle.vectors("items") @ user, strict=True))
    logs = dict(zip(items["item_id"], np.log1p(items["train_positives"]), strict=True))
    for weight in 2, None, 0, 1:
        rows = model.recommend("listener-0007", popularity=weight).to_list()
        expected = [plain[row["item_id"]] + (weight or 0) * logs[row["item_id"]] for row in rows]
        assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-4) and rows


@pytest.mark.parametrize("sentences", [False, True])
def test_an_item_with_only_text_goes_to_those_who_like_its_kind(reviews_file, request, tmp_path, sentences):
    rows = pq.read_table(reviews_file).to_pylist()
    arrival = min(row["item_id"] for row in rows)
    genre = arrival.rpartition("-")[0]
    pq.write_table(
        pa.Table.from_pylist([r for r in rows if r["item_id"] != arrival]), tmp_path / "old.parquet"
    )
    entries = [
        {"item_id": item, "description": " ".join(r["text"] or "" for r in rows if r["item_id"] == item)}
        for item in sorted({row["item_id"] for row in rows})
    ]
    words = [f"data={tmp_path / 'old.parquet'}", f"items={write_csv(tmp_path / 'items.csv', entries)}"]
    if sentences:
        words.append(f"encoder={request.getfixturevalue('word_encoder')}")
    out = tmp_path / "run"
    run("train", "tafa_rank", f"out={out}", "epochs=8", *SMALL_RANK, *words)
    assert weights(out)["text.items"].shape == (95, 12 + 256 * sentences)

    model = load(out)
    users = sorted({row["user_id"] for row in rows})
    twelfth = {row["user_id"]: row["score"] for row in model.recommend(users, 12).to_list()}
    scored = model.recommend(users, 1, allow=[arrival]).to_list()
    offered = {row["user_id"]: row["score"] > twelfth[row["user_id"]] for row in scored}
    liked = Counter(r["user_id"] for r in rows if r["item_id"].startswith(genre) and r["rating"] > 3)
    assert np.mean([offered[user] for user in offered if liked[user] >= 4]) > 0.6  # seeds: 0.66 to 0.88
    assert np.mean([offered[user] for user in offered if not liked[user]]) < 0.1  # and at most 0.02


def test_the_dials_are_refused_where_they_cannot_work(trained, refused, tmp_path):
    out = f"out={tmp_path / 'top.parquet'}"
    assert "tafa_next or tafa_rank model" in refused("export", f"run={trained}", out, "popularity=1")
    pairs = write_csv(tmp_path / "pairs.csv", [{"user_id": n % 5, "item_id": n % 7} for n in range(30)])
    assert "needs review text" in refused("prepare", f"data={pairs}", f"encoder={tmp_path}")


@pytest.mark.parametrize(
    "pairs",
    [
        [("u", "i")],
        [("u", "i"), ("u", "j")],
        [("u", "i"), ("v", "i")],
        [(u, i) for u in "uvw" for i in "ijk"],
    ],
)
def test_tiny_data_gives_finite_scores(pairs, tmp_path):
    rows = [{"user_id": user, "item_id": item, "text": "warm tone"} for user, item in pairs]
    run(
        "train",
        "tafa_rank",
        f"data={write_csv(tmp_path / 'r.csv', rows)}",
        f"out={tmp_path / 'run'}",
        "epochs=2",
    )
    assert all(value.isfinite().all() for value in weights(tmp_path / "run").values())


def test_a_user_without_history_gets_popular_items_even_if_validation_prefers_unknown_ones(tmp_path):
    rows = [
        {"user_id": u, "item_id": f"old-{i}", "split": "train"} for u in range(40) for i in range(u % 8 + 1)
    ]
    rows += [{"user_id": u, "item_id": f"new-{u % 5}", "split": "valid"} for u in range(41)]
    train_one_epoch(rows, tmp_path)
    run("export", f"run={tmp_path / 'run'}", f"out={tmp_path / 'top.parquet'}", "k=3", "split=valid")
    assert exported_lists(tmp_path / "top.parquet")["40"] == ["old-0", "old-1", "old-2"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("at_once", "words"), [(3, 6), (100, 6), (100, 2**29)])
def test_words_counted_for_a_few_items_at_a_time_equal_a_plain_count(monkeypatch, device, at_once, words):
    monkeypatch.setattr(text, "_COUNTED_ITEMS", at_once)
    rng = np.random.default_rng(0)
    about = rng.integers(10, size=30)
    written = [rng.integers(words - 5, words, rng.integers(4)).tolist() for _ in about]
    parts = [
        Reviews(torch.tensor(part.values).int(), torch.tensor(part.offsets).int(), None)
        for part in map(Ragged.from_lists, (written[:7], [], written[7:]))
    ]
    reviews, owners = moved_to(torch.device(device), (Reviews.joined(parts), torch.tensor(about)))
    counts = reviews.counts(owners, 11, words)
    cells = zip(counts.rows.tolist(), counts.columns.tolist(), strict=True)
    plain = Counter((item, word) for item, review in zip(about, written, strict=True) for word in review)
    assert counts.height == 11 and dict(zip(cells, counts.values.tolist(), strict=True)) == plain
