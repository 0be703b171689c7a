"""`personal_top`, `tifu_knn` and `session_knn`, against plain twins and on what the logs have planted."""

import math
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from dist_rec import load
from dist_rec.data.interactions.recency import Timeline
from dist_rec.models import nearest_sessions
from tests import event_logs
from tests.helpers import run, task_for, weights, write_csv

NAMES = "personal_top", "tifu_knn", "session_knn"
LOGS = {
    "orders": lambda: event_logs.orders(users=60),
    "funnel": lambda: event_logs.funnel(users=60),
    "sessions": lambda: event_logs.sessions(count=200),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The prepared folder of each log."""
    root = tmp_path_factory.mktemp("logs")
    for name, rows in LOGS.items():
        file = event_logs.write(root / f"{name}.parquet", rows())
        run("prepare", f"data={file}", f"out={root / name}", "shard_rows=500")
    return {name: root / name for name in LOGS}


def fitted(name, folder, *words):
    task = task_for(name, folder, "device=cpu", *words)
    task.model.fit(task.data, 0)
    return task


def plain_logs(task):
    """Each user's liked training rows, with their weights as the models' docs define them."""
    clock = Timeline.of(task.data).clock
    users = []
    for block in task.data.all_logs():
        fields = {
            "item": block.items.values,
            "event": block.events,
            "weight": block.own_weights,
            "basket": block.baskets,
            "session": block.sessions,
            "time": block.times,
            "age": clock.ages(block.times),
        }
        for user in range(len(block)):
            rows = [row for row in block.items.places[user] if block.liked[row]]
            users.append([SimpleNamespace(**{n: v[row].item() for n, v in fields.items()}) for row in rows])
    by_event = defaultdict(list)
    for row in (row for rows in users for row in rows):
        by_event[row.event].append(row.weight)
    means = {event: np.mean(found) for event, found in by_event.items()}
    targets = task.data.targets.codes
    for row in (row for rows in users for row in rows):
        is_target = not targets or row.event in targets
        row.weight *= (1 if is_target else task.model.config.other_events) / means[row.event]
    return users


def added_up(task, rows, factor):
    counts = np.zeros(task.data.sizes.items)
    for row in rows:
        counts[row.item] += row.weight * factor(row)
    return counts


def later(rows, row, group):
    return len({getattr(other, group) for other in rows if getattr(other, group) > getattr(row, group)})


def plain_recent(task, users):
    """Each user's faded counts and faded visits, cut to what nine users in ten have in all."""

    def faded(row):
        return 0.5 ** (row.age / task.model.config.half_life)

    def usual(values):
        values = sorted(value for value in values if value)
        return values[math.ceil(0.9 * len(values)) - 1]

    visits = [{row.session: row for row in reversed(rows)}.values() for rows in users]
    counts = np.array([added_up(task, rows, faded) for rows in users])
    highest = usual(added_up(task, rows, lambda row: 1).max() for rows in users)
    recent_visits = np.array([sum(map(faded, first_rows)) for first_rows in visits])
    return counts.clip(max=highest), recent_visits.clip(max=usual(map(len, visits)))


def plain_own(task, rows):
    return added_up(task, rows, lambda row: task.model.config.decay ** later(rows, row, "session"))


def plain_popularity(task, users):
    counts, visits = plain_recent(task, users)
    return task.model.config.popularity * counts.sum(0) / visits.sum()


def scores(task):
    return np.concatenate([task.model.scores(users).numpy() for users in task.data.all_logs()])


@pytest.mark.parametrize("log", LOGS)
def test_personal_top_adds_recent_popularity_to_decayed_counts(logs, log):
    task = fitted("personal_top", logs[log], "model.decay=0.8", "model.half_life=0.2")
    users = plain_logs(task)
    expected = np.array([plain_own(task, rows) for rows in users]) + plain_popularity(task, users)
    np.testing.assert_allclose(scores(task), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("log", ["orders", "funnel"])
def test_tifu_knn_adds_what_the_nearest_users_had_lately(logs, log):
    task = fitted("tifu_knn", logs[log], "model.neighbours=7", "model.half_life=0.2")
    users = plain_logs(task)
    counts, visits = plain_recent(task, users)
    own = np.array([plain_own(task, rows) for rows in users])
    vectors = own * np.log((1 + task.data.user_count) / (own > 0).sum(0).clip(min=1))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
    expected = own + plain_popularity(task, users)
    for user in np.flatnonzero(own.any(1)):
        similarities = vectors @ vectors[user]
        nearest = np.argsort(-similarities)[:7]
        shares = similarities[nearest] @ counts[nearest] / (similarities[nearest] @ visits[nearest])
        expected[user] += task.model.config.neighbour_weight * shares
    np.testing.assert_allclose(scores(task), expected, rtol=1e-4, atol=1e-7)


def plain_sessions(users, has_sessions, longest):
    """The newest come first."""
    sessions = []
    for rows in users:
        by_session = defaultdict(list)
        for row in rows:
            by_session[row.session * has_sessions].append(row)
        for whole in by_session.values():
            sessions += [whole[start : start + longest] for start in range(0, len(whole), longest)]
    return sorted(sessions, key=lambda rows: -rows[-1].time)


def plain_votes(task, sessions, query):
    config = task.model.config
    similarities = Counter()
    for item in np.flatnonzero(query):
        holders = [number for number, rows in enumerate(sessions) if any(row.item == item for row in rows)]
        for number in holders[: config.sample]:
            rows = sessions[number]
            similarities[number] += query[item] * 0.5 ** (rows[-1].age / config.half_life) / len(rows) ** 0.5
    votes = np.zeros(len(query))
    for number, similarity in sorted(similarities.items(), key=lambda x: (-x[1], x[0]))[: config.neighbours]:
        rows = sessions[number]
        for voter in (row for row in rows if query[row.item]):
            for row in (row for row in rows if row is not voter):
                steps = later(rows, voter, "basket") - later(rows, row, "basket")
                factor = config.vote_decay ** max(0, abs(steps) - 1) * (config.backwards if steps < 0 else 1)
                votes[row.item] += similarity * query[voter.item] * factor * row.weight
    return votes / votes.sum() if votes.any() else votes


@pytest.mark.parametrize("log", LOGS)
def test_session_knn_counts_the_votes_of_the_nearest_sessions(logs, log, monkeypatch):
    monkeypatch.setattr(nearest_sessions, "LONGEST_SESSION", 12)
    task = fitted("session_knn", logs[log], "model.neighbours=9", "model.sample=6")
    config = task.model.config
    users = plain_logs(task)
    sessions = plain_sessions(users, log == "funnel", 12)
    rows_of_items = Counter(row.item for rows in users for row in rows)
    popularity = plain_popularity(task, users)
    for rows, found in zip(users[:12], scores(task), strict=False):
        query = np.zeros(len(found))
        own = np.zeros(len(found))
        for row in rows:
            steps = later(rows, row, "basket")
            rarity = math.log1p(rows_of_items.total() / rows_of_items[row.item]) ** config.idf_power
            query[row.item] += config.decay**steps * rarity * (steps < 20)
            own[row.item] += row.weight * (config.decay**steps if steps else config.latest)
        votes = plain_votes(task, sessions, query)
        best = np.isin(np.arange(len(votes)), np.argsort(-votes.astype(np.float32), kind="stable")[:8])
        votes += config.second_hop * plain_votes(task, sessions, votes * best)
        np.testing.assert_allclose(found, votes + config.own_weight * own + popularity, rtol=1e-4, atol=1e-7)


def listed(results):
    return results.table["item_id"].to_pylist()


def trained(name, data, folder, *words):
    run("train", name, f"data={data}", f"out={folder}", "device=cpu", *words)
    return load(folder)


@pytest.mark.parametrize("name", ["personal_top", "tifu_knn"])
def test_the_default_list_has_a_users_habits(logs, name, tmp_path):
    model = trained(name, logs["orders"], tmp_path)
    for user in "u0", "u1", "u2":
        assert set(event_logs.habits(user)) <= set(listed(model.recommend(user, 10)))


def test_session_knn_finds_the_page_that_comes_next(tmp_path):
    data = event_logs.write(tmp_path / "sessions.parquet", event_logs.sessions())
    model = trained("session_knn", data, tmp_path / "run")
    for page in event_logs.PAGES[::25]:
        assert listed(model.recommend_new([page], 1, seen="hide")) == [event_logs.NEXT_PAGE[page]]

    pages = event_logs.PAGES[:2]
    following = [event_logs.NEXT_PAGE[pages[-1]]]
    found = [model.recommend_new(history, allow=following) for history in (pages, pages[::-1])]
    assert found[0].to_list()[0]["score"] > found[1].to_list()[0]["score"]


@pytest.mark.parametrize("name", NAMES)
def test_the_target_decides_what_is_popular(logs, name):
    def most_popular(target):
        task = fitted(name, logs["funnel"], f"target={target}", "model.other_events=0.01")
        return task.data.catalogue().ids[int(task.model.shares.argmax())].as_py()

    assert most_popular("purchase") in event_logs.STAPLES
    assert most_popular("click") in event_logs.DURABLES[:3]


@pytest.mark.parametrize("name", NAMES)
def test_without_times_no_order_counts_and_any_history_gets_a_list(name, tmp_path):
    rows = [{"user_id": row["user_id"], "item_id": row["item_id"]} for row in event_logs.sessions(count=200)]
    data = event_logs.write(tmp_path / "log.parquet", rows)
    items = event_logs.write(tmp_path / "items.parquet", event_logs.catalogue())
    model = trained(name, data, tmp_path / "run", f"items={items}", "refit=false")
    pages = event_logs.PAGES[:3]
    assert model.recommend_new(pages) == model.recommend_new(pages[::-1])

    without_rows = event_logs.STAPLES[0]
    for history in [without_rows], [{"item_id": pages[0], "weight": -1}]:
        assert len(model.recommend_new(history, 5)) == 5


def test_one_user_cannot_decide_what_is_popular(tmp_path):
    rows = event_logs.sessions(count=400)
    now = rows[-1]["timestamp"]
    rows += [{"user_id": "bot", "item_id": "advert", "timestamp": now + step} for step in range(2000)]
    data = event_logs.write(tmp_path / "log.parquet", rows)
    model = trained("personal_top", data, tmp_path / "run", "model.half_life=0.1")
    assert "advert" not in listed(model.recommend_new([event_logs.PAGES[0]], 5))


@pytest.mark.parametrize("name", NAMES)
def test_an_erased_user_leaves_nothing_in_the_model(name, tmp_path):
    """It then scores as a model does that never had the user, and its tables have that model's shapes."""
    rows = event_logs.orders(users=30)
    others = [row for row in rows if row["user_id"] != "u3"]
    items = {row["item_id"] for row in others}
    rows = [row for row in rows if row["item_id"] in items]
    trained(name, event_logs.write(tmp_path / "all.parquet", rows), tmp_path / "erased")
    erased = write_csv(tmp_path / "erased.csv", [{"user_id": "u3"}])
    run("update", f"run={tmp_path / 'erased'}", f"remove_users={erased}", "device=cpu")
    never = trained(name, event_logs.write(tmp_path / "others.parquet", others), tmp_path / "never")

    shapes = [{n: t.shape for n, t in weights(tmp_path / folder).items()} for folder in ("erased", "never")]
    assert shapes[0] == shapes[1]
    assert len(list((tmp_path / "erased").rglob("weights"))) == 1
    history = [{"item_id": r["item_id"], "timestamp": r["timestamp"]} for r in rows if r["user_id"] == "u3"]
    found = [model.recommend_new(history, 30).table["score"] for model in (load(tmp_path / "erased"), never)]
    assert found[0].to_pylist() == pytest.approx(found[1].to_pylist(), rel=1e-4)
