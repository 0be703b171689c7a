"""What one request, or one connection, can cost the server and its other callers."""

import asyncio
import socket
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import pyarrow as pa
import pytest

from dist_rec import ItemRecommender, fit
from dist_rec.recommend.engine import Engine
from dist_rec.server import connections, guard
from dist_rec.server.metrics import Metrics
from tests.serving import eventually, server

ITEMS = [f"item-{number}" for number in range(300)]
USERS = [f"user-{number}" for number in range(60)]
DESCRIPTION_BYTES = 8000
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    rows = [
        {"user_id": user, "item_id": ITEMS[(5 * number + step) % len(ITEMS)]}
        for number, user in enumerate(USERS)
        for step in range(12)
    ]
    items = {
        "item_id": ITEMS,
        "kind": ["beer", "wine", "soda"] * 100,
        "description": [f"{item} é".ljust(DESCRIPTION_BYTES, "x") for item in ITEMS],
        "tags": [["cold", "dry"]] * 300,
    }
    return fit("wrmf", rows, items=pa.table(items), out=tmp_path_factory.mktemp("limits"), model={"dim": 4})


@pytest.fixture(scope="module")
def client(model):
    with server(model.path) as client:
        yield client


def post(client, route, **body):
    return client.post(f"/v1/{route}", json=body)


@contextmanager
def held(monkeypatch, method, kind=ItemRecommender):
    """Calls of the method wait until the block ends. It yields an event that is set by the first."""
    entered = threading.Event()
    gate = threading.Event()
    call = getattr(kind, method)

    def waiting(*arguments, **keys):
        entered.set()
        gate.wait(60)
        return call(*arguments, **keys)

    waiting.__wrapped__ = call
    monkeypatch.setattr(kind, method, waiting)
    try:
        yield entered
    finally:
        gate.set()


def await_waiting(client, count):
    eventually(lambda: f"dist_rec_waiting_requests {count}.0" in client.get("/metrics").text)


NESTED = [[]] * 20_000
KEYS = {str(number): [] for number in range(20_000)}


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("recommend", {"user_id": "u", "where": {"kind": NESTED}}, "where.kind.0: "),
        ("recommend", {"user_id": "u", "where": {"kind": {"not": NESTED}}}, "where.kind.not.0: "),
        ("recommend", {"user_id": "u", "where": {"kind": KEYS}}, "at most 3 keys"),
        ("recommend", {"user_id": "u", "where": KEYS}, "at most 32 keys"),
        ("recommend", {"user_id": "u", "where": {"k" * 400_000: {"min": [[]]}}}, "1,000 characters"),
        ("recommend", {"user_id": "u", "max_per": KEYS}, "at most 32 keys"),
        ("recommend", {"user_id": "u", **KEYS}, "at most 32 keys"),
        ("recommend", {"history": [KEYS]}, "at most 32 keys"),
        ("recommend", {"history": [dict.fromkeys("abcdefghijklmnopqrst", 1)] * 1000}, "history.0."),
        ("similar", {"items": "a", "allow": NESTED, "deny": NESTED}, "allow.0: "),
        ("related", {"text": "a", "support": KEYS}, "at most 1,000 keys"),
        ("explain", {"user": [KEYS], "item": "a"}, "at most 32 keys"),
    ],
    ids=range(12),
)
def test_a_body_full_of_faults_is_refused_at_the_first(client, route, body, words):
    tracemalloc.start()
    answer = post(client, route, **body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answer.status_code == 422 and words in answer.json()["detail"]
    assert peak < 10e6


def test_a_deeply_nested_body_is_refused(client):
    for depth, status in (500, 422), (100_000, 400):
        body = '{"user_id": "u", "where": {"kind": ' + "[" * depth + "]" * depth + "}}"
        answer = client.post("/v1/recommend", content=body, headers={"content-type": "application/json"})
        assert answer.status_code == status


def test_an_answer_over_the_limit_is_refused_before_it_is_built(client, model):
    before = pa.default_memory_pool().total_bytes_allocated()
    answer = post(client, "similar", items=ITEMS[:32], k=250, show="description")
    allocated = pa.default_memory_pool().total_bytes_allocated() - before
    assert answer.status_code == 400 and "max_answer_bytes is 16,777,216" in answer.json()["detail"]
    assert allocated < 32 * 250 * DESCRIPTION_BYTES / 5

    asked = {"k": 50, "show": ["description", "tags"]}
    large = post(client, "similar", items=ITEMS[:32], **asked)
    assert len(large.content) > 12e6
    assert large.json()["items"] == model.similar_items(ITEMS[:32], **asked).to_list()


def test_the_limit_is_on_each_answer_and_not_on_a_batch(model, monkeypatch):
    with (
        server(model.path, max_answer_bytes=11 * DESCRIPTION_BYTES) as client,
        ThreadPoolExecutor(4) as threads,
    ):
        with held(monkeypatch, "rank", Engine):
            asked = [
                threads.submit(post, client, "recommend", user_id=user, show="description")
                for user in USERS[:4]
            ]
            await_waiting(client, 4)
        assert [len(one.result().json()["items"]) for one in asked] == [10] * 4
        assert post(client, "recommend", user_id=USERS[0], k=11, show="description").status_code == 400
        explained = post(client, "explain", user=ITEMS[:12], item=ITEMS[20], show="description")
        assert "max_answer_bytes" in explained.json()["detail"]


def test_each_request_of_a_batch_hears_of_its_own_unknown_ids(client, model, monkeypatch):
    rules = {"allow": [*ITEMS[:40], "withdrawn"], "where": {"kind": ["beer", "wine"]}}
    denied = {
        USERS[0]: [],
        USERS[1]: ["stranger"],
        "stranger": [],
        USERS[2]: [ITEMS[0], "gone"],
        USERS[3]: [],
    }
    with ThreadPoolExecutor(len(denied)) as threads, held(monkeypatch, "rank", Engine):
        asked = {}
        for user, deny in denied.items():
            asked[user] = threads.submit(post, client, "recommend", user_id=user, deny=deny, **rules)
            await_waiting(client, len(asked))
    for user, deny in denied.items():
        assert asked[user].result().json()["unknown"] == model.recommend(user, deny=deny, **rules).unknown
    assert asked[USERS[2]].result().json()["unknown"] == ["withdrawn", "gone"]
    for asker in {"user_id": USERS[0]}, {"history": ITEMS[:2]}:
        refusal = post(client, "recommend", deny=["gone"], unknown="fail", **asker)
        assert refusal.status_code == 400 and "'gone'" in refusal.json()["detail"]


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        ("explain", "explain", {"user": USERS[0], "item": ITEMS[50]}),
        ("_history_query", "recommend", {"history": ITEMS}),
        ("_history_query", "recommend", {"history": [{"item_id": ITEMS[0], "text": "long " * 3000}]}),
        ("similar_items", "similar", {"items": ITEMS[:32], "k": 100}),
    ],
    ids=range(4),
)
def test_slow_requests_take_neither_the_turn_nor_the_places_of_lists(model, monkeypatch, method, route, body):
    with server(model.path, max_waiting=8) as client, ThreadPoolExecutor(3) as threads:
        with held(monkeypatch, method) as entered:
            slow = [threads.submit(post, client, route, **body)]
            entered.wait(60)
            slow += [threads.submit(post, client, route, **body) for _ in range(2)]
            await_waiting(client, 3)
            assert post(client, route, **body).status_code == 503
            assert len(post(client, "recommend", user_id=USERS[1]).json()["items"]) == 10
            assert client.get("/health").status_code == 200
        assert [one.result().status_code for one in slow] == [200] * 3


def test_a_stalled_model_fails_the_health_check_and_sheds_those_who_wait(model, monkeypatch):
    with server(model.path, quick_wait=0.2, quick_turn=0.05) as client, ThreadPoolExecutor(1) as threads:
        with held(monkeypatch, "rank", Engine) as entered:
            first = threads.submit(post, client, "recommend", user_id=USERS[0])
            entered.wait(60)
            assert post(client, "recommend", user_id=USERS[1]).status_code == 503
            health = client.get("/health")
            assert health.status_code == 503 and "has been on one request" in health.json()["detail"]
        assert first.result().status_code == client.get("/health").status_code == 200


def test_the_model_is_stopped_at_its_time_limit(model, trained_polar):
    asked = [
        (model.path, "explain", {"user": ITEMS, "item": ITEMS[0]}),
        (trained_polar, "related", {"articles": "climate-012"}),
    ]
    for run, route, body in asked:
        with server(run, max_seconds=1e-9) as client:
            answer = post(client, route, **body)
        assert answer.status_code == 400 and "stopped after max_seconds=1e-09" in answer.json()["detail"]


def test_too_many_pairs_of_articles_are_refused(trained_polar):
    support = [f"unknown-{number}" for number in range(1000)]
    with server(trained_polar) as client:
        assert post(client, "related", articles="climate-012", k=1000, support=support).status_code == 200
        answer = post(client, "related", articles=["climate-012"] * 32, k=1000, support=support)
    assert answer.status_code == 400 and "the limit is 1,000,000" in answer.json()["detail"]


def test_few_large_bodies_are_held_and_small_ones_still_pass(model, monkeypatch):
    monkeypatch.setattr(guard, "_LARGEST_BODIES_HELD", 1)
    large = {"user_id": USERS[0], "deny": ["x" * 600] * 1000}
    with server(model.path) as client, ThreadPoolExecutor(1) as threads:
        with held(monkeypatch, "rank", Engine):
            first = threads.submit(post, client, "recommend", **large)
            await_waiting(client, 1)
            assert post(client, "recommend", **large).status_code == 503
            assert post(client, "explain", user=USERS[0], item=ITEMS[0]).status_code == 200
        assert first.result().status_code == post(client, "recommend", **large).status_code == 200


def test_refusals_are_spaced_out_and_hold_no_place(model, monkeypatch):
    monkeypatch.setattr(guard, "_REFUSALS_A_SECOND", 1e-3)
    monkeypatch.setattr(guard, "_MOST_HELD_REFUSALS", 2)
    gate = threading.Event()
    sleep = asyncio.sleep
    holds = []

    async def gated(seconds):
        if seconds > 100:
            holds.append(seconds)
            await asyncio.to_thread(gate.wait, 60)
        else:
            await sleep(seconds)

    monkeypatch.setattr(guard, "_LONGEST_HOLD", 500)
    monkeypatch.setattr(asyncio, "sleep", gated)
    with server(model.path, max_waiting=1) as client, ThreadPoolExecutor(3) as threads:
        ask = partial(post, client, "recommend", user_id=USERS[0])
        with held(monkeypatch, "rank", Engine):
            first = threads.submit(ask)
            await_waiting(client, 1)
            at_once = [post(client, "recommend", k="not parsed")]
            late = [threads.submit(ask) for _ in range(2)]
            eventually(lambda: len(holds) == 2)
            at_once.append(ask())  # no more may be held
            assert client.get("/health").status_code == 200
        assert first.result().status_code == ask().status_code == 200
        assert not any(one.done() for one in late) and max(holds) <= 500
        gate.set()
        for refusal in *at_once, *(one.result() for one in late):
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")


def test_a_warning_goes_to_its_own_caller_every_time(model):
    with warnings.catch_warnings(record=True) as logged, server(model.path) as client:
        rule = {"kind": ["beer", "mead"]}
        for _ in range(2):
            [warning] = post(client, "recommend", user_id=USERS[0], where=rule).json()["warnings"]
            assert "no item has the value 'mead'" in warning
            assert "warnings" not in post(client, "recommend", user_id=USERS[0]).json()
    assert not [one for one in logged if "mead" in str(one.message)]


def is_closed(connection):
    """It reads what has come, and waits a moment for more."""
    connection.settimeout(0.05)
    try:
        while connection.recv(2**16):
            pass
    except TimeoutError:
        return False
    except ConnectionError:
        pass
    return True


def send(connection, data):
    with suppress(ConnectionError):
        connection.sendall(data)


POST = b"POST /v1/recommend HTTP/1.1\r\nhost: %s\r\ncontent-length: 100000\r\n\r\n"
TRICKLES = {
    "nothing": (b"", b""),
    "headers": (b"GET /health HTTP/1.1\r\nx: ", b"x"),
    "the next headers": (HEALTH + b"GET /health HTTP/1.1\r\nx: ", b"x"),
    "idle": (HEALTH, b""),
    "blank lines": (HEALTH, b"\r\n"),
    "a body": (POST % b"localhost", b" "),
    "a refused body": (POST % b"elsewhere", b" "),
}


def test_connections_that_are_idle_or_trickle_are_closed(model, monkeypatch):
    with server(model.path, keep_alive_seconds=1) as client:
        monkeypatch.setattr(connections, "_HEADER_SECONDS", 0.3)
        monkeypatch.setattr(guard, "_BODY_SECONDS", 0.3)

        def trickle(start, drop):
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
                send(connection, start)
                return eventually(lambda: send(connection, drop) or is_closed(connection), 20)

        with ThreadPoolExecutor(len(TRICKLES)) as threads:
            assert all(threads.map(lambda case: trickle(*case), TRICKLES.values()))


@pytest.mark.parametrize(
    "flood", [b"GET /health HTTP/1.1\r\nx: " + b"x" * 2**18, HEALTH * 5000], ids=range(2)
)
def test_endless_headers_or_requests_end_the_connection(client, monkeypatch, flood):
    monkeypatch.setattr(connections, "_HEADER_SECONDS", 600)
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        send(connection, flood)
        assert eventually(lambda: is_closed(connection), 20)


def test_a_connection_outlasts_the_time_for_headers_between_requests(client, monkeypatch):
    monkeypatch.setattr(connections, "_HEADER_SECONDS", 0.5)
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(HEALTH)
        assert not any(is_closed(connection) for _ in range(20))


def test_every_series_of_a_replica_has_its_label():
    metrics = Metrics("a1b2")
    metrics.requests.labels("/health", 200).inc()
    series = [line for line in metrics.text("ease", "1").decode().splitlines() if not line.startswith("#")]
    assert len(series) > 10 and all('replica="a1b2"' in line for line in series)
