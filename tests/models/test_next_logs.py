"""What `tafa_next` learns from generated order logs and sessions, and its fast paths for them."""

import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F

from dist_rec import load
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.kernels import habits as kernel
from dist_rec.models.bundle import Bundle
from dist_rec.models.tafa_next import habits
from dist_rec.models.tafa_next.counted_data import CountedData
from dist_rec.models.tafa_next.counting import count_catalogue, count_rows
from dist_rec.models.tafa_next.rows import once_per_item
from dist_rec.models.tafa_next.softmax import next_basket_loss, unit
from dist_rec.storage.storage import Location
from dist_rec.training.reranker_fit import JudgedLists
from tests import event_logs
from tests.event_logs import DAY, DURABLES, NEXT_PAGE, PAGES, STAPLES
from tests.helpers import SMALL_NEXT, metrics, run, task_for

DAYS = 112
ORDERS = event_logs.orders(users=150, days=DAYS + 7)
NOW = event_logs.START + DAYS * DAY
PAST = [row for row in ORDERS if row["timestamp"] < NOW]
USERS = sorted({row["user_id"] for row in PAST})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    run("prepare", f"data={event_logs.write(folder / 'log.parquet', PAST)}", f"out={folder}/prepared")
    run("train", "tafa_next", f"data={folder}/prepared", *SMALL_NEXT, "epochs=2", f"out={folder}/run")
    return folder


@pytest.fixture(scope="module")
def task(shop):
    task = task_for("tafa_next", shop / "prepared", *SMALL_NEXT)
    task.model.eval()
    return task


@pytest.fixture(scope="module")
def logs(task):
    return task.feed.data.histories(pa.concat_tables(task.everyone.in_order()))


def lists_of(results):
    lists = defaultdict(list)
    for row in results.to_list():
        lists[row.get("user_id")].append(row["item_id"])
    return lists


def test_what_is_due_comes_back_and_what_lasts_does_not(shop):
    lists = lists_of(load(shop / "run").recommend(USERS, 5))
    had = {(row["user_id"], row["item_id"]) for row in PAST}
    coming = {(row["user_id"], row["item_id"]) for row in ORDERS[len(PAST) :] if row["item_id"] in STAPLES}
    others = {(user, item) for user, item in had - coming if item in STAPLES}

    def mean_place(pairs):
        return np.mean([[*lists[user], item].index(item) for user, item in pairs])

    assert mean_place(coming) < 1.3 and mean_place(others) > 2.5
    assert mean_place({(user, item) for user, item in had if item in DURABLES}) > 4.95
    assert np.mean([(user, item) not in had for user in USERS for item in lists[user]]) > 0.1


def test_it_beats_the_users_own_commonest_items(shop, tmp_path):
    run("train", "personal_top", f"data={shop}/prepared", f"out={tmp_path}")
    ours, theirs = (metrics(folder)["test"]["ndcg@10"]["mean"] for folder in (shop / "run", tmp_path))
    assert ours > 1.05 * theirs


def test_a_visitor_gets_the_list_of_a_user_with_the_same_rows(shop):
    model = load(shop / "run")
    for user in USERS[:10]:
        rows = [{k: v for k, v in row.items() if k != "user_id"} for row in PAST if row["user_id"] == user]
        known, visitor = model.recommend(user).to_list(), model.recommend_new(rows).to_list()
        assert [row["score"] for row in visitor] == pytest.approx([row["score"] for row in known], abs=2e-3)


def test_a_refit_and_an_update_keep_both_networks(shop, tmp_path):
    def networks(model):
        return {name: value for name, value in model.fitted_on_validation().items() if name != "blend"}

    shutil.copytree(shop / "run", tmp_path / "run")
    new = event_logs.write(tmp_path / "new.parquet", ORDERS[len(PAST) :])
    run("update", f"run={tmp_path}/run", f"data={new}")
    folders = shop / "run/tested", shop / "run/model", tmp_path / "run/model"
    tested, *later = (networks(Bundle.open(Location.of(folder)).model()) for folder in folders)
    assert tested["count_network.members.0.linear.weight"].any()
    torch.testing.assert_close(later, [tested, tested])


def test_an_earlier_period_is_counted_as_if_the_log_ended_there(task, tmp_path):
    start = event_logs.START + 60 * DAY
    spec = task.model.feature_spec

    def arrays(kind):
        data = kind.viewing(task.data, spec, start)
        folder = Location.of(tmp_path / kind.__name__)
        store = count_rows(count_catalogue(data, folder), data, task.model.rating_scale, folder)
        return {name: dict(part) for name, part in store.parts.items()}

    class Changed(CountedData):
        def histories(self, users):
            rows = Histories.from_table(users)
            items = rows.items.with_values(np.where(rows.times < start, rows.items.values, 0))
            column = items.to_arrow(pa.int32())
            return super().histories(users.set_column(users.column_names.index("items"), "items", column))

    counted = arrays(CountedData)
    np.testing.assert_equal(arrays(Changed), counted)
    assert counted["habits"]["now"] < start


def shuffled_within_baskets(logs):
    noise = np.random.default_rng(0).random(len(logs.liked))
    return logs.rearranged(logs.items.with_values(np.lexsort((noise, logs.baskets, logs.items.owners))))


def test_the_order_of_a_baskets_rows_changes_no_score(task, logs):
    task.finish()
    model = task.model
    shuffled = shuffled_within_baskets(logs)
    assert (shuffled.items.values != logs.items.values).any()
    np.testing.assert_allclose(model.user_vectors(shuffled), model.user_vectors(logs), atol=1e-4)
    nothing = Ragged.empty(len(logs))
    generator = model.candidate_generator()
    every_item = Ragged.repeated(np.arange(model.sizes.items), len(logs))
    one, other = (generator.by_counts(users, every_item, nothing, None, 0) for users in (logs, shuffled))
    np.testing.assert_allclose(other.features, one.features, atol=1e-4)


def test_transitions_between_baskets_are_those_of_a_plain_count(task, logs):
    counts = np.zeros([task.data.sizes.items] * 2)
    reach = round(10 / task.data.sizes.mean_basket)
    weights = logs.weights / task.data.sizes.mean_weight * np.where(logs.liked, 1, 0.5)
    for rows in map(logs.items.places.__getitem__, range(len(logs))):
        sizes = {basket: np.sum(logs.baskets[rows] == basket) for basket in logs.baskets[rows]}
        for first in rows:
            for second in rows:
                apart = logs.baskets[second] - logs.baskets[first]
                if 0 <= apart <= reach:
                    nearness = 0.3 + 0.7 * np.exp((logs.times[first] - logs.times[second]) / (7 * DAY))
                    shares = [weights[row] / sizes[logs.baskets[row]] for row in (first, second)]
                    strength = (0.8 ** (apart - 1) if apart else 0.5) * nearness * np.sqrt(np.prod(shares))
                    counts[logs.items.values[first], logs.items.values[second]] += strength
    np.fill_diagonal(counts, 0)
    sources = np.bincount(logs.items.values, minlength=len(counts)).clip(min=1)
    expected = (counts + 0.3 * counts.T) / sources[:, None] ** 0.7
    task.finish()
    table = task.model.feature_store.table("transitions")
    found = table.matrix().toarray() / table.arrays["unit"]
    assert found[found > 0] == pytest.approx(expected[found > 0], rel=1e-3)
    assert ((found > 0).sum(1) == (expected > 0).sum(1).clip(max=200)).all()


def test_a_step_finds_each_row_from_the_state_after_the_basket_before(task):
    model = task.model
    table = pa.concat_tables(task.everyone.in_order()).slice(0, 12)
    step = task.batch(table, np.random.default_rng(0))
    items = unit(model._read(step.users.rows)["sequence"]).detach()
    biases = torch.linspace(0, 1, len(items))
    found = next_basket_loss(model._states(step.users, items), items, biases, step)

    expected = 0
    logs = task.feed.data.histories(table)
    for user in map(logs.take, np.arange(len(logs))[:, None]):
        for basket in np.unique(user.baskets)[1:]:
            batch = model.batch(user.where(user.baskets < basket), None)
            state = model._states(batch, items[batch.rows.numbers], only_latest=True)[0]
            wanted = user.where(user.baskets == basket)
            losses = -F.log_softmax(items @ state + biases, 0)[wanted.items.values]
            expected += losses @ torch.from_numpy(model.target_weights(wanted))
    assert found.item() == pytest.approx(expected.item(), rel=1e-3)


def test_the_counts_of_pairs_are_those_of_a_plain_pass(task, logs):
    rng = np.random.default_rng(0)
    events = rng.integers(2, size=len(logs.liked)).astype(np.int16)
    logs = replace(logs, items=logs.items.with_values(logs.items.values % 20), events=events)
    logs = replace(logs, sessions=logs.baskets // 2).take(np.arange(30))
    places = np.full(20, -1, np.int32)
    counts = kernel.count_pairs(habits.logs_of(logs, NOW, np.array([False, True, True])), 0.0, places)
    assert (places == -1).all()
    for number in range(len(logs)):
        user = logs.take(np.array([number]))
        user = user.where(user.liked)
        ages = (NOW - user.times) / DAY
        back = np.searchsorted(-np.unique(user.baskets)[::-1], -user.baskets)
        own = range(counts.offsets[number], counts.offsets[number + 1])
        assert sorted(counts.items[own]) == sorted(set(user.items.values))
        for pair, item in zip(counts.pairs[own], counts.items[own], strict=True):
            rows = np.flatnonzero(user.items.values == item)
            once = rows[np.unique(user.baskets[rows], return_index=True)[1]]
            hits = rows[user.events[rows] == 1]
            hits = hits[np.unique(user.baskets[hits], return_index=True)[1]]
            expected = {
                kernel.BASKETS: len(once),
                kernel.SESSIONS: len(set(user.sessions[rows])),
                kernel.LAST_AGE: ages[once[-1]],
                kernel.FIRST_AGE: ages[once[0]],
                kernel.LAST_GAP: ages[once[-2:][0]] - ages[once[-1]],
                kernel.LAST_BACK: back[once[-1]],
                kernel.FIRST_BACK: back[once[0]],
                kernel.LAST_SIZE: np.sum(back == back[once[-1]]),
                kernel.LAST_QUANTITY: user.quantities[rows[back[rows] == back[once[-1]]]].sum(),
                kernel.IN_LAST_SESSION: np.sum(user.sessions[once] == user.sessions[-1]),
                kernel.HITS: len(hits),
                kernel.WEEK_HITS: np.sum(0.5 ** (ages[hits] / 7)),
                kernel.HIT_AGE: ages[hits[-1:]].sum(),
                kernel.WEEK_ROWS: np.sum(0.5 ** (ages[rows] / 7)),
                kernel.FADED + 2: np.sum(0.5 ** (ages[once] / 28)),
                kernel.FADED + 4: np.sum(0.6 ** back[once]),
            }
            assert pair[list(expected)] == pytest.approx(list(expected.values()), abs=1e-3)


def test_a_set_holds_each_item_once(logs):
    weights = np.random.default_rng(0).random(len(logs.liked)).astype(np.float32)
    rows = defaultdict(list)
    for row, pair in enumerate(zip(logs.items.owners, logs.items.values, strict=True)):
        rows[pair].append(row)
    expected = np.zeros(len(weights))
    for own in rows.values():
        expected[own[-1]] = weights[own].mean() * (1 + np.log(len(own)))
    assert once_per_item(logs, weights) == pytest.approx(expected, rel=1e-5)


def test_thinned_lists_keep_what_is_relevant_and_the_softmaxs_total():
    rng = np.random.default_rng(0)
    lengths = np.tile([5, 112, 400], 100)
    scores = rng.normal(scale=0.3, size=lengths.sum()).astype(np.float32)
    gains = (rng.random(len(scores)) < 0.01).astype(float)
    thinned = JudgedLists(lengths, scores, scores[:, None], gains).thinned(rng)
    assert thinned.gains.sum() == gains.sum() and thinned.lengths.max() < 150
    assert thinned.lengths[:2].tolist() == [5, 112]
    assert np.exp(thinned.scores).sum() == pytest.approx(np.exp(scores).sum(), rel=0.02)


def test_sessions_are_validated_event_by_event_and_learn_what_follows(tmp_path):
    log = event_logs.write(tmp_path / "log.parquet", event_logs.sessions())
    run("train", "tafa_next", f"data={log}", *SMALL_NEXT, "epochs=2", "refit=false", f"out={tmp_path}/run")
    run("train", "popular", f"data={log}", f"out={tmp_path}/popular")
    found = metrics(tmp_path / "run")
    first, second = (record["score"] for record in found["history"])
    assert first != second
    assert found["test"]["mrr@20"]["mean"] > 5 * metrics(tmp_path / "popular")["test"]["mrr@20"]["mean"]
    model = load(tmp_path / "run")
    visits = [[page, NEXT_PAGE[page]] for page in PAGES]
    lists = [lists_of(model.recommend_new(visit, 4))[None] for visit in visits]
    pairs = list(zip(visits, lists, strict=True))
    assert np.mean([items[0] == NEXT_PAGE[visit[-1]] for visit, items in pairs]) > 0.85
    assert np.mean([visit[0] in items for visit, items in pairs]) > 0.8
    dated = [{"item_id": page, "timestamp": NOW + 30 * step} for step, page in enumerate(visits[0])]
    with_times, without = (model.recommend_new(rows, 4).to_list() for rows in (dated, visits[0]))
    assert [row["score"] for row in without] == pytest.approx([row["score"] for row in with_times], abs=0.2)


def test_the_epoch_is_chosen_by_the_list_that_is_served(shop):
    found = metrics(shop / "run")
    best = found["history"][found["best_epoch"] - 1]["score"]
    assert best == pytest.approx(found["valid"]["ndcg"]["mean"], rel=0.03)
