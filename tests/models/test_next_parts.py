"""The fast paths of `tafa_next` and `sasrec` against plain twins, and the re-ranker's fitting."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array

from dist_rec.core.errors import Diverged
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import rows_of
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import ages_by_marks
from dist_rec.kernels.sparse_scores import best_scores
from dist_rec.models.tafa_next import sequence
from dist_rec.models.tafa_next.rows import RatingScale
from dist_rec.nn import softmax
from dist_rec.nn.causal import CausalBlock, causal_mask, last_rows
from dist_rec.nn.reranker import Reranker
from dist_rec.nn.softmax import Negatives
from dist_rec.recommend import reranking
from dist_rec.search.part_scores import part_scores
from dist_rec.search.selection import best_scored
from dist_rec.training.reranker_fit import Effort, JudgedLists, fit_reranker
from tests import taproom
from tests.helpers import SMALL_NEXT, run, task_for


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("next_parts")
    run("prepare", *taproom.write(folder, 150), "split_by=time", "vectors=none", f"out={folder}/prepared")
    task = task_for("tafa_next", folder / "prepared", *SMALL_NEXT)
    task.model.eval()
    task.finish()
    return task


@pytest.fixture(scope="module")
def users(task):
    return Histories.from_table(pa.concat_tables(task.everyone.in_order())).through("train")


@pytest.mark.parametrize("sampled", [False, True])
def test_the_blockwise_softmax_has_the_loss_and_gradients_of_a_plain_one(sampled, monkeypatch):
    monkeypatch.setitem(softmax._LOGITS_AT_ONCE, "cpu", 50)
    torch.manual_seed(0)
    queries, items = torch.randn(23, 5, requires_grad=True), torch.randn(12, 5, requires_grad=True)
    biases, targets, weights = torch.randn(12), torch.randint(12, (23,)), torch.rand(23).round(decimals=1)
    negatives, corrections = None, torch.zeros(12)
    if sampled:
        negatives = Negatives(torch.tensor([1, 2, 5, 7, 11]), torch.rand(5))
        corrections = torch.full((12,), -torch.inf).index_copy(0, negatives.places, -negatives.chances.log())
    logits = queries @ items.T + biases + torch.where(F.one_hot(targets, 12) > 0, 0, corrections)
    plain = (F.cross_entropy(logits, targets, reduction="none") * weights).sum()
    fast = softmax.one_target_loss(queries, items, biases, targets, weights, negatives)
    found, expected = ((loss, torch.autograd.grad(3 * loss, [queries, items])) for loss in (fast, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [1, 3, 8])
def test_attention_in_chunks_equals_that_over_each_rows_own_window(window):
    torch.manual_seed(window)
    block, owners = CausalBlock(8, 2, 16, 0), torch.repeat_interleave(torch.tensor([1, 11, 0, 4, 8]))
    rows = torch.randn(len(owners), 8)
    for place, found in enumerate(block(rows, causal_mask(owners, window))):
        seen = rows[[n for n in range(place + 1) if owners[n] == owners[place]][-window:]]
        query, keys, values = block.to_attention(seen).view(-1, 3, 2, 4).permute(1, 2, 0, 3)
        attended = F.scaled_dot_product_attention(query[:, -1:], keys, values).flatten()
        expected = rows[place] + block.from_attention(attended)
        torch.testing.assert_close(found, expected + block.feed_forward(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("count", [0, 3, 300])
def test_the_scores_of_parts_are_their_products(count):
    torch.manual_seed(count)
    queries, items, listed = torch.randn(count, 41), torch.randn(9, 41), torch.randint(-1, 9, (count, 6))
    products = (queries[:, None] * items[listed] * (listed >= 0)[:, :, None]).split([37, 3, 1], dim=2)
    expected = torch.stack([part.sum(2) for part in products], dim=2)
    torch.testing.assert_close(part_scores(queries, items, listed, [37, 3, 1]), expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_sparse_scores_are_those_of_a_dense_product_with_ties(seed):
    rng = np.random.default_rng(seed)
    queries, table = (rng.integers(-1, 3, shape) * (rng.random(shape) < 0.2) for shape in ((9, 20), (20, 30)))
    is_allowed, hidden = rng.random(30) < 0.8, csr_array(rng.random((9, 30)) < 0.2)
    matrices, excluded = (
        (rows_of(csr_array(m)) for m in (queries, table)),
        Ragged(hidden.indices, hidden.indptr),
    )
    offsets, found, scores = best_scores(*matrices, seed + 1, is_allowed, excluded)
    for query, row in enumerate(queries @ table * is_allowed * ~hidden.toarray()):
        expected = [column for column in np.argsort(-row, kind="stable")[: seed + 1] if row[column] > 0]
        own = slice(offsets[query], offsets[query + 1])
        assert found[own].tolist() == expected and scores[own].tolist() == row[expected].tolist()


def test_transitions_are_those_of_a_plain_count(task, users):
    counts, rows = np.zeros([task.data.sizes.items] * 2), defaultdict(list)
    for owner, *row in zip(users.items.owners, users.items.values, users.times, users.liked, strict=True):
        rows[owner].append(row)
    for own in rows.values():
        for place, (item, time, liked) in enumerate(own):
            for between, (later, then, also_liked) in enumerate(own[place + 1 : place + 11]):
                nearness = 0.3 + 0.7 * np.exp((time - then) / (7 * taproom.DAY))
                counts[item, later] += 0.8**between * nearness * 0.5 ** (1 - liked / 2 - also_liked / 2)
    sources = np.bincount(users.items.values, minlength=len(counts)).clip(min=1)
    expected = (counts + 0.3 * counts.T) / sources[:, None] ** 0.7
    table = task.model.feature_store.table("transitions")
    assert table.matrix().toarray() / table.arrays["unit"] == pytest.approx(expected, rel=1e-3)


def best(scores, count):
    return {item for item in np.argsort(-scores, kind="stable")[:count].tolist() if scores[item] > 0}


def plain_candidates(model, rows, weights, times, is_eligible):
    """One user's proposals, and the features of every item, from dense products."""
    store, spec = model.feature_store, model.feature_spec
    dense = {name: store.table(name).matrix().toarray().astype(float) for name in spec.tables}
    items = np.arange(len(is_eligible))
    dense["column_0"] = store.attributes.rows(items, 0).toarray().astype(float)
    item_features = store.items.derived(items)[:, : spec.item_width]
    later = np.arange(len(rows))[::-1]
    by_time = np.exp(np.nan_to_num(times - times[-1:]) / (30 * taproom.DAY)).clip(0.3, 1)
    factors = {
        "all": 1 / max(len(rows), 1) ** 0.5,
        "recent": 0.6**later * by_time * (later < 20),
        "last": later == 0,
    }
    history = {name: np.bincount(rows, weights * own, len(is_eligible)) for name, own in factors.items()}
    scores = {(table, name): history[name] @ dense[table] for table, name in spec.scores}
    is_cold = np.expm1(item_features[:, 0]) < 4.5
    sources = [*scores.values(), scores["likeness", "all"] * is_cold]
    trending = np.argsort(-item_features[:, -1], kind="stable")[:25]
    # Rounding may order nearly equal scores either way.
    surely = set(trending[is_eligible[trending]].tolist())
    perhaps = surely.copy()
    for source in sources:
        ranked = np.sort(source * is_eligible)[::-1]
        surely |= set(np.flatnonzero(source * is_eligible > max(ranked[25], 0) + 1e-4).tolist())
        perhaps |= set(np.flatnonzero(is_eligible & (source != 0) & (source > ranked[24] - 1e-4)).tolist())

    graph = dense["cooccurrence"]
    hop = list(best(scores["cooccurrence", "all"], 100))
    before, last = np.append([np.nan, np.nan], times)[-2:]
    since = ages_by_marks(store.time_marks, last)
    own = [np.log1p(len(rows)), np.log1p(np.nan_to_num(last - before) / 3600), since**0.5]
    styles = dense["column_0"] @ dense["column_0"].T
    cosines = [vector @ styles / max(np.abs(vector).sum(), 1e-12) for vector in history.values()]
    columns = [
        *item_features.T,
        *(np.full(len(graph), value) for value in own),
        *np.log1p([graph.sum(1), graph.sum(0)]),
        *(np.arcsinh(4 * score) for score in scores.values()),
        np.arcsinh(0.1 * scores["cooccurrence", "all"][hop] @ graph[hop]),
        np.arcsinh(4 * history["all"] @ graph**0.25),
        *(np.sign(cosine) * np.abs(cosine) ** 0.5 for cosine in cosines),
    ]
    return surely, perhaps, np.stack(columns, axis=1)


def test_candidates_and_features_are_those_of_dense_products(task, users):
    model = task.model
    rng = np.random.default_rng(0)
    users = users.where((users.items.owners > 1) | (np.arange(len(users.liked)) == 0))  # one row, and none
    users = replace(users, times=np.where(users.items.owners == 2, np.nan, users.times))
    is_allowed = rng.random(model.sizes.items) < 0.7
    excluded = users.items.union(Ragged.singles(np.full(len(users), model.sizes.items + 7)))
    unseen = [np.setdiff1d(np.flatnonzero(is_allowed), users.items[user]) for user in range(len(users))]
    found = Ragged.from_lists([rng.choice(items, 3, replace=False) for items in unseen])

    def part_scores(items):
        return np.outer(items.values, np.ones(len(model.parts))).astype(np.float32)

    listed, scores, features = model.candidate_generator()(users, found, part_scores, excluded, is_allowed)
    assert features.shape[1] == len(model.reranker.means)
    assert scores.tolist() == (len(model.parts) * listed.values).tolist()
    assert (features[:, len(model.parts) - 1] == model.statistics.on_host("popularity")[listed.values]).all()
    weights, times = map(users.items.with_values, (model.input_weights(users), users.times))
    assert weights.values.min() < 0
    for user in range(40):
        is_eligible = np.isin(np.arange(model.sizes.items), unseen[user])
        history = users.items[user], weights[user], times[user]
        surely, perhaps, plain = plain_candidates(model, *history, is_eligible)
        own = listed[user].tolist()
        assert len(set(own)) == len(own)
        assert surely | set(found[user]) <= set(own) <= perhaps | set(found[user])
        rows = listed.with_values(features)[user][:, len(model.parts) :]
        np.testing.assert_allclose(rows, plain[own], atol=1e-3)


def test_threads_and_blocks_change_no_list_of_the_second_stage(task, users, monkeypatch):
    model = task.model
    queries = model.user_vectors(replace(users, tokens=Ragged.empty(len(users.liked))))
    items = model.item_matrix().detach().numpy()
    found = best_scored(queries @ items.T, model.pool, users.items).items
    second = reranking.SecondStage(model)
    expected = second.rank(users, queries, items, found, 10, users.items)
    monkeypatch.setattr(reranking, "_BLOCK_USERS", 7)
    with ThreadPoolExecutor(3) as pool:
        rankings = [pool.submit(second.rank, users, queries, items, found, 10, users.items) for _ in range(3)]
    for ranking in rankings:
        assert ranking.result().items.values.tolist() == expected.items.values.tolist()
        assert ranking.result().scores == pytest.approx(expected.scores, abs=1e-4)


def test_a_stored_model_keeps_its_own_constants(task, users):
    signals = task.model.signals
    assert signals["items"]["constants.proposals"].item() == 25
    changed = {"constants.proposals": np.array([1]), "trending": signals["items"]["trending"][:2]}
    model = type(task.model)(task.model.config, task.model.sizes)
    model.restore(task.model.tensors())
    model.set_signals(signals | {"items": dict(signals["items"]) | changed})

    def part_scores(items):
        return np.zeros((len(items.values), len(model.parts)), np.float32)

    nothing = Ragged.empty(len(users))
    proposed = model.candidate_generator()(users, nothing, part_scores, nothing).items
    assert 2 < proposed.lengths.max() <= 2 + len(model.feature_spec.scores) + 1


def test_the_folded_reranker_gives_the_scores_of_its_members():
    torch.manual_seed(0)
    reranker = Reranker(5)
    for weight in reranker.members.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    reranker.means.copy_(torch.tensor([0, 9, -3, 1, 2]))
    reranker.scales.copy_(torch.tensor([1, 1e4, 0.1, 0, 5]))
    scores = torch.randn(2500)
    features = reranker.means + 4 * torch.randn(2500, 5) / reranker.scales.clamp(min=0.01)
    folded = reranker.folded()
    expected = reranker(scores, features).numpy()
    assert folded(scores.numpy(), features.numpy()) == pytest.approx(expected, abs=2e-5)
    with pytest.raises(Diverged):
        folded(scores.numpy(), features.numpy() * np.nan)


@pytest.mark.parametrize(
    ("scale", "ratings", "grades"),
    [((1, 3, 5), [1, 2, 3, 4, 5], [-1, -0.5, 0, 0.5, 1]), ((0, 0, 1), [0, 1], [-1, 1])],
)
def test_grades_run_from_the_lowest_rating_to_the_highest(scale, ratings, grades):
    class Rows:
        def __init__(self):
            self.ratings = np.array([*ratings, np.nan, np.nan])
            self.liked = np.append(np.array(ratings) > scale[1], [True, False])

    assert RatingScale(*scale).grades(Rows()).tolist() == [*grades, 0, -1]


def judged(rng, lists, worth):
    """The relevant entry of each list of 20 is drawn by the scores and `worth` of the features."""
    scores, features = rng.normal(size=lists * 20), rng.normal(size=(lists * 20, 3))
    utility = (scores + worth(features) + rng.gumbel(size=len(scores))).reshape(lists, 20)
    gains = (utility == utility.max(1, keepdims=True)).ravel().astype(float)
    entries = Ragged.from_lengths(np.arange(len(scores)), np.full(lists, 20))
    return JudgedLists.of(entries, scores.astype(np.float32), features.astype(np.float32), gains)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_reranker_learns_an_interaction(device):
    def worth(features):
        return 2 * features[:, 0] * features[:, 1]

    torch.manual_seed(0)
    reranker, rng = Reranker(3).to(device), np.random.default_rng(0)
    fit_reranker(reranker, [judged(rng, 800, worth), judged(rng, 400, worth)], 0)
    features = torch.randn(500, 3)
    assert np.corrcoef(reranker.cpu()(torch.zeros(500), features), worth(features))[0, 1] > 0.8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_reranker_measures_the_features_of_uneven_lists_in_many_parts(device):
    rng = np.random.default_rng(0)
    parts = []
    for lists in 700, 0, 1, 300:
        lengths = rng.integers(1, 9, lists)
        features = rng.normal([1000, 0, 7], [0.5, 3, 0], (lengths.sum(), 3)).astype(np.float32)
        parts.append(JudgedLists(lengths, features[:, 1], features, np.ones(len(features))))
    reranker = Reranker(3).to(device)
    fit_reranker(reranker, parts, 0, effort=Effort(members=1, most_steps=10))
    features = np.concatenate([part.features for part in parts]).astype(float)
    assert reranker.means.tolist() == pytest.approx(features.mean(0))
    assert reranker.scales.tolist() == pytest.approx([*1 / features[:, :2].std(0, ddof=1), 0])


@pytest.mark.parametrize("lists", [0, 59, 300])
def test_the_reranker_changes_little_where_it_has_nothing_to_learn(lists):
    torch.manual_seed(0)
    reranker = Reranker(3)
    fit_reranker(reranker, [judged(np.random.default_rng(0), lists, lambda features: 0)], 0)
    assert reranker(torch.zeros(500), torch.randn(500, 3)).std() <= (0.15 if lists > 60 else 0)


@pytest.mark.parametrize("lengths", [[0], [0, 1, 4, 0, 5, 13, 3, 0], [9]])
def test_the_latest_states_are_the_last_of_all_states(lengths):
    torch.manual_seed(0)
    encoder = sequence.SequenceEncoder(dim=8, window=4, events=2, dropout=0.3).eval()
    for weight in encoder.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    lengths = torch.tensor(lengths)
    users, starts = torch.repeat_interleave(lengths), lengths.cumsum(0) - lengths
    items, details = torch.randn(len(users), 8), torch.rand(len(users), sequence.DETAILS)
    details[:, sequence.MINUTES] = (10 ** (4 * torch.rand(len(users)))).flip(0).cumsum(0).flip(0)
    details[:, sequence.EVENT] = torch.randint(3, (len(users),))
    expected = last_rows(encoder(items, users, details), starts)
    torch.testing.assert_close(encoder.latest(items, users, details, starts), expected)
