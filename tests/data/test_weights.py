"""Weights reach the models, and the histories that callers give."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks import shop_weights
from dist_rec import load
from dist_rec.core.errors import DistRecError
from dist_rec.data.demo.shop import shop_events
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import positives_matrix
from dist_rec.data.read.time_formats import column_seconds
from tests.helpers import run, task_for


@pytest.fixture(scope="module")
def log():
    return shop_events(shoppers=40, products_per_department=4)


@pytest.fixture(scope="module")
def shop(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    pq.write_table(log, folder / "log.parquet")
    # A random split keeps a pair's rows together, so each stored weight covers them all.
    words = "repeats=log", "split_by=random"
    run("prepare", f"data={folder / 'log.parquet'}", f"out={folder / 'data'}", *words)
    return folder / "data"


def fitted(name, folder, *words):
    task = task_for(name, folder, *words)
    task.model.fit(task.data, seed=0)
    return task


@pytest.fixture(scope="module")
def x(shop):
    """The weights of the training positives over their mean, straight from the file."""
    users = pq.read_table(shop / "users").to_pylist()
    matrix = np.zeros((len(users), len(pq.read_table(shop / "items.parquet"))))
    for user in users:
        rows = zip(*(user[name] for name in ("items", "weights", "liked", "splits", "replaced")), strict=True)
        for item, weight, liked, split, replaced in rows:
            matrix[user["user"], item] += weight * (liked and split == 0 and replaced > 0)
    assert len(np.unique(matrix)) > 5
    return matrix / matrix[matrix > 0].mean()


def popularity(x):
    """No row counts for more than the heaviest row of nine users in ten."""
    return x.clip(max=np.quantile(x.max(1), 0.9, method="inverted_cdf")).sum(0)


def test_popular_adds_up_the_weights(shop, x):
    assert fitted("popular", shop).model.counts.numpy() == pytest.approx(popularity(x), rel=1e-5)


def test_ease_regresses_on_the_weights(shop, x):
    task, inverse = fitted("ease", shop, "model.l2=7"), np.linalg.inv(x.T @ x + 7 * np.eye(x.shape[1]))
    expected = x @ (np.eye(len(inverse)) - inverse / inverse.diagonal())
    assert task.model.scores_of(positives_matrix(task.data)).numpy() == pytest.approx(expected, abs=1e-4)


def test_rp3beta_walks_in_proportion_to_the_weights(shop, x):
    task = fitted("rp3beta", shop, "model.alpha=0.7", "model.beta=0.3")
    totals = np.maximum(x.sum(0), 1e-9)
    walk = (x / totals).T ** 0.7 @ (x / x.sum(1, keepdims=True)) ** 0.7 / totals**0.3
    np.fill_diagonal(walk, 0)
    assert task.model.scores_of(positives_matrix(task.data)).numpy() == pytest.approx(x @ walk, rel=1e-4)


def test_wrmf_takes_the_weights_as_confidence_in_fitting_and_for_a_history(shop, x):
    pytest.importorskip("implicit")
    task = fitted("wrmf", shop, "model.dim=3", "model.l2=20", "model.weight=4", "model.iterations=100")
    items, confidence = task.model.items[:, :-1].numpy(), 1 + 4 * x[0]
    exact = np.linalg.solve(
        (items.T * confidence) @ items + 20 * np.eye(3), (confidence * (x[0] > 0)) @ items
    )
    assert task.model.user_vectors(next(task.data.all_histories()))[0, :-1] == pytest.approx(exact, abs=1e-4)
    assert task.model.users[0, :-1].numpy() == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("name", ["autorec", "cdae", "vaecf"])
def test_an_autoencoders_loss_is_that_of_the_weighted_matrix(name, shop, x):
    task = task_for(name, shop, "model.dim=4", *(["model.beta=0"] if name == "vaecf" else []))
    model, x = task.model.eval(), torch.tensor(x).float()
    batch = model.batch(next(task.data.all_histories()), None)
    torch.manual_seed(0)
    if name == "vaecf":
        hidden = (torch.nn.functional.normalize(x) @ model.first + model.first_bias).tanh()
        mean, log_variance = model.posterior(hidden).chunk(2, dim=1)
        drawn = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        expected = -(x * model.head.out(model.expand(drawn).tanh()).log_softmax(1)).sum()
    else:
        out = model.head.out((x @ model.first + model.first_bias).sigmoid() - 0.5)
        logistic = torch.nn.functional.binary_cross_entropy_with_logits
        entropy = logistic(out, x.sign(), torch.where(x > 0, x, 1), reduction="sum")
        expected = entropy if name == "cdae" else (out - x).square().sum()
    torch.manual_seed(0)
    assert model(batch).item() == pytest.approx(expected.item(), rel=1e-4)


def test_tafa_rank_weighs_its_input_its_targets_and_popularity(shop, x):
    words = "model.dim=4", "model.disliked_input=0", "model.disliked_target=0", "model.hidden=0"
    task = task_for("tafa_rank", shop, *words)
    users = next(task.data.all_histories())
    cells = x[users.items.owners, users.items.values]
    assert task.model.batch(users, None).weights.numpy() == pytest.approx(cells, rel=1e-5)
    step = task.batch(next(task.training.in_order()), np.random.default_rng(0))
    for weights in step.users.weights, step.targets:
        by_item = np.bincount(step.users.entries.items, weights, minlength=x.shape[1])
        assert by_item == pytest.approx(x.sum(0), rel=1e-5)
    assert task.model.statistics["popularity"].numpy() == pytest.approx(np.log1p(popularity(x)), rel=1e-5)


def test_tafa_stays_as_published(shop):
    task = task_for("tafa", shop, "model.encoder_dim=4")
    users = next(task.data.all_histories())
    flat = Histories(**vars(users) | {"weights": np.ones_like(users.weights)})
    assert np.array_equal(task.model.eval().user_vectors(users), task.model.user_vectors(flat))


@pytest.fixture(scope="module")
def ease(shop, tmp_path_factory):
    run("train", "ease", f"data={shop}", f"out={(out := tmp_path_factory.mktemp('ease'))}", "model.l2=20")
    return load(out, device="cpu")


def scores(results):
    return {row["item_id"]: pytest.approx(row["score"], abs=1e-5) for row in results.to_list()}


def test_a_history_of_events_is_read_as_prepare_reads_it(ease, log):
    for number in range(10):
        rows = log.filter(pc.field("user_id") == (user := f"shopper-{number:04d}"))
        given = rows.take(np.random.default_rng(number).permutation(len(rows)))
        assert scores(ease.recommend_new(given)) == scores(ease.recommend(user))


def test_a_history_may_give_weights_in_place_of_events(ease):
    items = ["audio-00", "coffee-01", "garden-02", "sewing-03"]
    events = ease.recommend_new({"item_id": items, "event": ["Purchase", "view", "dislike", "impression"]})
    assert scores(events) == scores(ease.recommend_new({"item_id": items, "weight": [5, None, -1, 0]}))
    assert scores(events) != scores(ease.recommend_new({"item_id": items, "weight": [1, 5, -1, 0]}))
    alone = ease.explain([{"item_id": items[0]}], "audio-01")
    heavy = ease.explain([{"item_id": items[0], "weight": 5}], "audio-01")
    assert heavy.drivers[0].effect == pytest.approx(5 * alone.drivers[0].effect) != 0


def test_a_historys_weights_are_passed_over_only_if_they_are_something_else(ease):
    plain = scores(ease.recommend_new(["audio-00"]))
    with pytest.warns(UserWarning, match="other things than numbers"):
        assert scores(ease.recommend_new([{"item_id": "audio-00", "weight": "1.2 kg"}])) == plain
    with pytest.raises(DistRecError, match="the weight 'two' is not a number"):
        ease.recommend_new({"item_id": ["audio-00"] * 4, "weight": [-1, 3, "NA", "two"]})


@pytest.mark.parametrize(
    "time", [1_700_006_400, 1_700_006_400_000, "2023-11-15", np.datetime64("2023-11-15T00:00", "ns")]
)
def test_a_historys_times_become_seconds(ease, time):
    rows, _ = ease._history_rows(pa.table({"item_id": ["audio-00"], "timestamp": pa.array(np.array([time]))}))
    assert rows.times.tolist() == [1_700_006_400]


@pytest.mark.parametrize(
    "times",
    [
        [1_700_006_400, 1_700_006_401_000, 1_700_006_402_000_000, -86_400, 253_402_214_400],
        ["2023-11-15", "2023-11-15 08:30:00+02:00", "2023-11-16T01:02:03.5Z", "1700006400000", "9999-12-31"],
    ],
    ids=["numbers", "texts"],
)
def test_a_historys_times_are_read_as_a_files(ease, times):
    rows, _ = ease._history_rows({"item_id": ["audio-00"] * len(times), "timestamp": times})
    in_a_file = column_seconds(pa.array(list(map(str, times))), None, "timestamp").tolist()
    assert rows.times.tolist() == in_a_file


def test_in_the_demo_shop_the_weights_find_more_purchases(tmp_path):
    bought = shop_weights.first_purchases("test")
    flat, weighted = (
        shop_weights.ndcg_on_purchases(shop_weights.train("ease", "", side, tmp_path / side), "test", bought)
        for side in shop_weights.SIDES
    )
    gain = weighted - flat
    assert gain.mean() > 3 * gain.std() / len(gain) ** 0.5
    assert weighted.mean() > 1.2 * flat.mean()
