"""The steps of `tafa`, `polar` and `polar_hybrid`, against plain twins and on a GPU."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

from dist_rec.core.devices import map_tensors
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.models.polar_hybrid.embedding import Bags
from dist_rec.models.polar_hybrid.task.episodes import EpisodeLists
from dist_rec.models.tafa.feed import UserBlock
from dist_rec.nn.review_encoder import PaddedReviews
from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location
from dist_rec.training import resident
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from dist_rec.training.triples import PopularitySampler, TrainingLists
from tests.helpers import SMALL_TAFA, Quiet, task_for

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SMALL = {
    "tafa": SMALL_TAFA,
    "tafa_base": SMALL_TAFA,
    "polar": ["model.terms=8", "batch_size=100"],
    "polar_hybrid": ["model.terms=8", "model.dim=16", "model.negatives=16", "batch_size=100"],
    "matchpyramid": ["model.terms=8", "batch_size=100"],
}
OURS = "tafa", "polar", "polar_hybrid"


@pytest.fixture
def new_task(prepared, prepared_articles):
    def make(name, *words, world=None):
        data = prepared if name.startswith("tafa") else prepared_articles
        return task_for(name, data, *SMALL[name], "precision=fp32", *words, world=world)

    return make


def new_loop(task, folder):
    return Loop(task, Checkpoints(Location.of(folder)), Quiet())


def tensors_of(batch):
    found = []
    map_tensors(found.append, batch)
    return found


def loss_and_gradients(model, batch):
    model.zero_grad()
    loss = model(batch)
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same_step(model, batch, plain_batch):
    found, expected = (loss_and_gradients(model, one) for one in (batch, plain_batch))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tafa", []),
        ("tafa", ["preset=tafa_paper", "model.max_reviews=3", "model.max_words=2"]),
        ("tafa", ["model.fusion=false"]),
        ("tafa_base", []),
    ],
)
def test_an_epoch_of_padded_users_holds_each_once_and_gives_the_gradients_of_packed_ones(
    new_task, name, words, monkeypatch
):
    task = new_task(name, *words, "model.dropout=0")
    with torch.no_grad():  # at their initial scale, the attention scores hardly differ
        for weight in task.model.parameters():
            weight.normal_(0, 0.4)
    table = pa.concat_tables(task.training.in_order())
    block = UserBlock(task.model, map(task.data.histories, (table[:70], table[70:])), steps=4)
    dealt = block.strata.deal(torch.Generator().manual_seed(0))
    assert sorted(dealt.flatten().tolist()) == list(range(152)) and len(table) == 150
    for users in dealt:
        exact = task.batch(table.take(users[users < 150].numpy()), None)
        assert_same_step(task.model, block.batch(users), exact)
        with monkeypatch.context() as as_on_a_gpu:
            as_on_a_gpu.setattr(PaddedReviews, "packed", lambda padded: padded)
            assert_same_step(task.model, block.batch(users), exact)


def graded_lists():
    """Of 12 articles. The first list has three grades, the second near articles, and the third feedback."""
    articles = Ragged.from_lists([[1, 2, 3, 4], [5, 6], [7], [8, 9, 10, 2, 1]])
    labels = np.array([1, 2, 0, 1, 1, 1, 3, 1, 1, 0, 1, 1], np.float32)
    support = Ragged.from_lists([[], [], [2, 7, 3, 4, 5, 6], []])
    lists = Lists(np.arange(4), articles, labels, support, np.array([1, 1, 0, 1, 0.5, 1], np.float32))
    return lists, Ragged.from_lists([[11], [9, 10], [], []]), np.arange(12) % 5 + 1


def assert_same_shares(found, expected):
    """Both list equally many draws. The limit is five standard deviations of a difference."""
    found, expected = Counter(found), Counter(expected)
    assert found.keys() == expected.keys()
    assert all(abs(found[key] - expected[key]) < 5 * (found[key] + expected[key]) ** 0.5 for key in expected)


def plain_triple(lists, near, counts, row, rng):
    query = lists.queries[row]
    labels = dict(zip(lists.articles[row], lists.articles.with_values(lists.labels)[row], strict=True))
    better = rng.choice([article for article, label in labels.items() if label > 0])
    if lower := [article for article, label in labels.items() if label < labels[better]]:
        worse = rng.choice(lower)
        return query, better, worse, labels[worse]
    if len(near[row]) and rng.random() < 0.3:
        return query, better, rng.choice(list(near[row])), 0
    for attempt in range(24):
        (worse,) = rng.choices(range(12), counts if attempt < 4 else None)
        if worse != query and worse not in labels:
            break
    return query, better, worse, 0


def test_triples_come_as_often_as_plain_ones():
    lists, near, counts = graded_lists()
    rows = np.tile(np.arange(4), 5000)
    rng = random.Random(0)
    found = TrainingLists(lists, near, CPU).triples(
        torch.from_numpy(rows), 0.3, PopularitySampler(counts, CPU), torch.Generator().manual_seed(0)
    )
    assert_same_shares(
        zip(*found.articles.tolist(), found.worse_labels.tolist(), strict=True),
        [plain_triple(lists, near, counts, row, rng) for row in rows],
    )


def plain_support(lists, row, answer, rng):
    articles, labels = lists.support, lists.support_labels
    if not len(articles[row]):
        articles, labels = lists.articles, lists.labels.clip(max=1)
    pool = zip(articles[row], articles.with_values(labels)[row], strict=True)
    pool = [entry for entry in pool if entry[0] not in (lists.queries[row], answer)]
    chosen = rng.sample(pool, min(len(pool), rng.randint(1, 3) * (rng.random() < 0.7)))
    return [(row, article, round(float(label or -0.5) / len(chosen), 3)) for article, label in chosen]


def test_support_sets_come_as_often_as_plain_ones_and_known_positives_are_masked():
    lists, near, counts = graded_lists()
    rows = torch.arange(4)
    episodes = EpisodeLists(lists, near, CPU)
    generator = torch.Generator().manual_seed(0)
    rng = random.Random(0)
    known = [{0, 1, 2, 4}, {1, 5, 6}, {2, 7, 4, 5, 6}, {3, 8, 9, 2, 1}]  # the query, its positives and likes
    found = []
    expected = []
    for _ in range(600):
        triples = episodes.triples(rows, 0.3, PopularitySampler(counts, CPU), generator)
        candidates = torch.cat([*triples.articles[1:], torch.arange(12)])
        masked = episodes.masked(rows, candidates, triples.worse_labels)
        articles, weights = (part.tolist() for part in episodes.support(rows, triples, 0.7, 0.5, generator))
        for row, answer in enumerate(triples.articles[1].tolist()):
            rivals = [row, 4 + row] if triples.worse_labels[row] else [row]
            plain = [one in known[row] and n not in rivals for n, one in enumerate(candidates.tolist())]
            assert masked[row].tolist() == plain
            drawn = [(row, a, round(w, 3)) for a, w in zip(articles[row], weights[row], strict=True) if w]
            assert not {row, answer} & {article for _, article, _ in drawn}
            found += drawn
            expected += plain_support(lists, row, answer, rng)
    assert_same_shares(found, expected)


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
def test_an_episode_gives_the_gradients_of_one_without_padding(new_task, device):
    words = "model.word_dropout=0", "model.dropout=0"
    task = new_task("polar_hybrid", *words, world=World(device))
    batch, _ = next(task.batches(0))
    used = batch.support_weights != 0
    ranked, support = batch.bags.articles.split([sum(batch.masked.shape), len(used)])
    bags = Bags.of(task.corpus, torch.cat([ranked, support[used]]).cpu().numpy(), task.model.rarity)
    assert used.any() and (len(bags.words) < len(batch.bags.words)) == (device == GPU)
    exact = batch._replace(
        bags=bags.sent_to(device),
        support_owners=batch.support_owners[used],
        support_weights=batch.support_weights[used],
    )
    assert_same_step(task.model, batch, exact)


def test_a_baselines_batch_pairs_each_query_with_its_better_and_its_worse_article(new_task):
    task = new_task("matchpyramid")
    numbers = np.arange(180).reshape(3, -1)
    batch = task.pair_batch(task.model, torch.from_numpy(numbers), torch.zeros(60), None)
    assert torch.equal(batch.left_PT, task.model.padded(task.corpus, np.tile(numbers[0], 2)))
    assert torch.equal(batch.right_PT, task.model.padded(task.corpus, numbers[1:].ravel()))


@pytest.mark.parametrize("name", SMALL)
def test_a_step_has_fixed_shapes_and_neither_copies_nor_syncs(new_task, name, tmp_path, counting):
    loop = new_loop(new_task(name, "precision=bf16", world=World(GPU)), tmp_path)
    loop.step(*next(loop.task.batches(0)))
    batches, shapes = loop.task.batches(1), set()
    with counting() as counts:
        for batch, count in batches:
            loop.step(batch, count)
            shapes.add(tuple(tensor.shape for tensor in tensors_of(batch)))
    assert loop.task.steps > 2 and len(shapes) == 1
    # Once an epoch, `polar_hybrid` asks how many words its longest step has.
    assert (counts.copies_to_device, counts.syncs.total()) == (0, name == "polar_hybrid"), str(counts)


@pytest.mark.parametrize("name", OURS)
def test_validation_on_a_gpu_gives_the_cpus_score_with_few_copies(new_task, name, counting):
    task = new_task(name, world=World(GPU))
    task.validation()
    with counting() as counts:
        score = task.validation()["score"]
    assert counts.copies_to_device <= {"tafa": 0, "polar": 1, "polar_hybrid": 40}[name], str(counts)
    assert score == pytest.approx(new_task(name).validation()["score"], abs=1e-3)


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("name", OURS)
def test_an_epoch_resumes_at_any_step_with_the_same_batches(new_task, name, fits, monkeypatch):
    if not fits:
        monkeypatch.setattr(resident, "room_for_data", lambda device: 20_000)
    task, resumed = (new_task(name, "batch_size=15") for _ in range(2))
    epoch = [tensors_of(batch) for batch, _ in task.batches(1)]
    assert len(epoch) == task.steps
    for start in 1, task.steps // 2, task.steps - 1:
        rest = [tensors_of(batch) for batch, _ in resumed.batches(1, start)]
        torch.testing.assert_close(rest, epoch[start:], rtol=0, atol=0)
    assert not all(map(torch.equal, epoch[0], tensors_of(next(task.batches(2))[0])))


@pytest.mark.parametrize(("ranks", "room"), [(1, 20_000), (2, 2**30), (2, 10_000)])
def test_the_ranks_epochs_hold_every_user_and_every_list(new_task, ranks, room, monkeypatch):
    monkeypatch.setattr(resident, "room_for_data", lambda device: room)
    monkeypatch.setattr(World, "sum", lambda self, values: np.array(values) * self.size)
    items, queries, counted = Counter(), Counter(), 0
    for rank in range(ranks):
        users = new_task("tafa_base", "batch_size=15", world=World(CPU, rank, ranks))
        for batch, count in users.batches(0):
            items.update(batch.positives.items[batch.real_positives > 0].tolist())
            counted += batch.real_users.sum().item() - count / ranks
        lists = new_task("polar", "batch_size=15", world=World(CPU, rank, ranks))
        lists.plan = lambda _, rows, triples, generator: lambda step, _: triples.articles[0, step].tolist()
        queries.update(query for batch, _ in lists.batches(0) for query in batch)
    assert [items[item] for item in range(96)] == users.data.item_counts().tolist()
    assert counted == pytest.approx(0, abs=1e-6)
    everything = new_task("polar").training.in_order()
    assert queries >= Counter(query for table in everything for query in table["query"].to_pylist())
    assert room < 2**30 or queries.total() < lists.training.total + ranks * lists.steps


@pytest.mark.parametrize(
    ("name", "words"), [*((name, []) for name in OURS), ("polar_hybrid", ["model.negatives=0"])]
)
def test_a_rank_with_an_empty_share_has_a_gradient_of_zero_for_every_weight(new_task, name, words):
    task = new_task(name, *words)
    task.training.pieces = []
    loss, gradients = loss_and_gradients(task.model, next(task.batches(0))[0])
    assert loss == 0 and not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("name", OURS)
def test_a_run_on_a_gpu_resumes_within_an_epoch_to_the_same_bits(new_task, name, tmp_path, counting):
    unbroken = new_loop(new_task(name, world=World(GPU)), tmp_path)
    for batch, count in unbroken.task.batches(0):
        unbroken.step(batch, count)
        if unbroken.position.step == 2:
            unbroken._save()
            unbroken.writer.wait()
    resumed = new_loop(new_task(name, world=World(GPU)), tmp_path)
    assert resumed.position.step == 2 < resumed.task.steps
    resumed.train_epoch()
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
