"""`serve`: its lists, its guards and its versions, over real HTTP."""

import gc
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec import fit, load
from dist_rec.config import ServeConfig
from dist_rec.recommend.engine import Engine
from dist_rec.server.answering import answer_batch
from dist_rec.server.live import LiveModel, Withdrawn
from dist_rec.server.schemas import Recommend
from tests.helpers import ROOT, SMALL_NEXT, exported_lists, free_port, run
from tests.serving import client_of, eventually, publish_copy, server

TOKEN = "sixteen-letters!"
USERS = [f"listener-{number:04d}" for number in range(3, 23)]
RULES = [
    {},
    {"where": {"genre": ["jazz", "folk"], "year": {"max": 70}}, "show": ["genre", "year"], "k": 7},
    {"max_per": {"genre": 1}, "deny": ["jazz-00", "nothing"], "popularity": 0.1},
    {"new_share": 0.2, "seen": "keep", "allow": [f"jazz-{n:02d}" for n in (*range(9), 90, 91)]},
]


@pytest.fixture(scope="module")
def shop(catalogued, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    run("train", "tafa_next", f"data={catalogued}", f"out={folder}", "epochs=2", "refit=false", *SMALL_NEXT)
    return folder


@pytest.fixture(scope="module")
def model(shop):
    return load(shop)


@pytest.fixture(scope="module")
def client(shop):
    with server(shop) as client:
        yield client


@pytest.fixture(scope="module")
def library(trained_hybrid):
    with server(trained_hybrid, TOKEN) as client:
        yield client


def rows(client, route, **body):
    answer = client.post(f"/v1/{route}", json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()["items"]


def about(results):
    return [row | {"score": pytest.approx(row["score"], abs=1e-4)} for row in results.to_list()]


def without_twins(rows):
    """The four albums without rows have equal entries, and rounding may still part their scores."""
    return [
        row | {"item_id": row["item_id"][:6], "year": 0} if "jazz-9" in row["item_id"] else row
        for row in rows
    ]


@pytest.mark.parametrize("rules", RULES)
def test_concurrent_requests_get_the_lists_of_the_api(client, model, rules):
    users = [*USERS, "stranger", USERS[0]]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda user: rows(client, "recommend", user_id=user, **rules), users))
    assert list(map(without_twins, found)) == [
        without_twins(about(model.recommend(u, **rules))) for u in users
    ]
    history = [{"item_id": "jazz-01", "rating": 5, "text": "swing"}, {"item_id": "folk-02", "rating": 1}]
    assert rows(client, "recommend", history=history, **rules) == about(model.recommend_new(history, **rules))


def test_they_are_the_lists_of_an_export(client, shop, tmp_path):
    words = "where.year.max=70", "max_per.genre=2", "new_share=0.2", "k=8"
    run("export", f"run={shop}", f"out={tmp_path}/top.parquet", *words)
    rules = {"where": {"year.max": 70}, "max_per": {"genre": 2}, "new_share": 0.2, "k": 8}
    exported = exported_lists(tmp_path / "top.parquet")
    for user in USERS:
        assert [row["item_id"] for row in rows(client, "recommend", user_id=user, **rules)] == exported[user]


def test_the_other_routes_answer_as_the_api_does(client, model, library, trained_hybrid):
    assert rows(client, "similar", items="jazz-01", show="genre") == about(
        model.similar_items("jazz-01", show="genre")
    )
    assert rows(client, "similar", user_id=USERS[0], k=3) == about(model.similar_users(USERS[0], 3))
    explained = client.post("/v1/explain", json={"user": USERS[0], "item": "jazz-01", "show": "genre"}).json()
    assert explained["version"] == model.version
    drivers = model.explain(USERS[0], "jazz-01").drivers
    assert explained["drivers"] == [d._asdict() | {"genre": d.item_id.split("-")[0]} for d in drivers]

    articles, clicks = load(trained_hybrid), {"climate-030": 1, "climate-013": 0}
    asked = {"support": clicks, "personalisation": 2, "show": ["title"]}
    assert rows(library, "related", articles="climate-012", **asked) == about(
        articles.related("climate-012", **asked)
    )
    assert rows(library, "related", text="monsoon rain", k=3) == about(
        articles.related_to_text("monsoon rain", 3)
    )
    assert rows(library, "recommend", history=["climate-030"]) == about(articles.feed(["climate-030"]))
    disliked = [{"item_id": "climate-030"}, {"item_id": "climate-013", "event": "dislike"}]
    assert rows(library, "recommend", history=disliked) == about(articles.feed(clicks))
    explained = library.post("/v1/explain", json={"text": "monsoon rain", "article": "climate-012"}).json()
    assert explained["parts"] == articles.explain_text("monsoon rain", "climate-012").parts


@pytest.mark.parametrize("name", ["shop", "ranker", "ease"])
def test_a_known_user_with_a_visit_is_one_who_has_all_those_rows(name, request, reviews_file, prepared):
    one = fit("ease", prepared) if name == "ease" else load(request.getfixturevalue(name))
    for user in "listener-0001", *USERS[:4]:
        had = (
            pq.read_table(reviews_file, filters=[("user_id", "=", user)]).drop_columns("user_id").to_pylist()
        )
        item = one.recommend(user, 1).table["item_id"][0].as_py()
        visit = [{"item_id": item, "rating": 5, "timestamp": 2e9, "text": "heavy riffs"}]
        whole = [row | {"user_id": user} for row in about(one.recommend_new(had + visit))]
        assert one.recommend_new(visit, user=user).to_list() == whole
        assert one.recommend_new([], user=user).to_list() == about(one.recommend(user))


def test_a_visit_without_times_is_the_latest_that_a_user_did(client, model, trained):
    visit = ["metal-01", "metal-02"]
    dated = [{"item_id": item, "timestamp": model._saved.now + 1 + n} for n, item in enumerate(visit)]
    assert rows(client, "recommend", user_id=USERS[0], history=visit) == about(
        model.recommend_new(dated, user=USERS[0])
    )
    answer = client.post("/v1/recommend", json={"user_id": "stranger", "history": [*visit, "nothing"]}).json()
    assert answer["unknown"] == ["stranger", "nothing"] and len(answer["items"]) == 10
    tafa = load(trained)  # whose encoder reads reviews that a saved model does not hold
    plain, moved = (tafa.recommend_new(one, 96, user=USERS[0], seen="keep").table for one in ([], visit))
    assert plain["score"] != moved["score"] and plain.to_pylist() == about(
        tafa.recommend(USERS[0], 96, seen="keep")
    )


def test_a_batch_shares_one_search_and_a_bad_request_fails_alone(client, model, monkeypatch):
    first = model.recommend(USERS[0], 1).table["item_id"].to_pylist()
    bodies = [{"user_id": "first in the queue"}, *({"user_id": user} for user in USERS)]
    bodies += [{"user_id": USERS[0], "deny": first}]
    bodies += [{"user_id": user, "unknown": "fail"} for user in ("nobody", USERS[1])]
    bodies += [
        {"user_id": USERS[2], "show": "colour"},
        {"history": [{"item_id": "jazz-01", "timestamp": "soon"}]},
    ]
    calls = []
    gate = threading.Event()
    rank = Engine.rank

    def noting(self, queries):
        calls.append(len(queries))
        gate.wait(60)
        return rank(self, queries)

    monkeypatch.setattr(Engine, "rank", noting)
    with ThreadPoolExecutor(len(bodies)) as threads:
        asked = []
        for count, body in enumerate(bodies, 1):
            asked.append(threads.submit(client.post, "/v1/recommend", json=body))
            eventually(lambda: f"dist_rec_waiting_requests {count}.0" in client.get("/metrics").text)  # noqa: B023
        gate.set()
    answers = [one.result() for one in asked[21:]]
    assert calls == [1, len(USERS) + 2]
    assert [answer.status_code for answer in answers] == [200, 400, 200, 400, 400]
    assert answers[0].json()["items"] == about(model.recommend(USERS[0], deny=first))
    assert answers[2].json()["items"] == about(model.recommend(USERS[1]))


@pytest.mark.parametrize("fixture", ["shop", "ranker"])
def test_each_request_of_a_mixed_batch_gets_what_it_would_alone(fixture, request):
    model = load(request.getfixturevalue(fixture))
    review = {"item_id": "metal-01", "rating": 5, "text": "heavy riffs"}
    askers = [{"user_id": user} for user in (*USERS[:2], "stranger")]
    askers += [
        {"history": history} for history in (["jazz-01", "folk-02", "jazz-01"], [review], [], ["none"])
    ]
    askers += [
        {"user_id": USERS[0], "history": history} for history in ([review], [], ["jazz-03", "folk-01"])
    ]
    rules = [{"k": 3}, {"k": 12, "deny": ["jazz-02"]}, {"seen": "keep"}, {"new_share": 0.3, "k": 4}]
    rules += RULES[1:] if fixture == "shop" else [{"unknown": "skip", "popularity": 0.5}]
    requests = [Recommend(**asker, **own) for asker in askers for own in rules]
    random.Random(0).shuffle(requests)
    together = answer_batch(model, requests, ServeConfig())
    for body, answer in zip(requests, together, strict=True):
        [alone] = answer_batch(model, [body], ServeConfig())
        assert answer["unknown"] == alone["unknown"]
        assert without_twins(answer["items"]) == [
            row | {"score": pytest.approx(row["score"], abs=2e-4)} for row in without_twins(alone["items"])
        ]


@pytest.mark.parametrize(("fixture", "most_files"), [("ranker", 10), ("shop", 15)])
def test_a_request_enters_few_files_and_no_arrow(fixture, most_files, request):
    model = load(request.getfixturevalue(fixture), device="cpu")
    arguments = model, [Recommend(user_id=USERS[0])], ServeConfig()
    answer_batch(*arguments)  # the first opens the index
    entered = set()
    arrow_bytes = pa.default_memory_pool().total_bytes_allocated()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_code.co_filename))
    try:
        [answer] = answer_batch(*arguments)
    finally:
        sys.setprofile(None)
    ours = sorted(name for name in entered if name.startswith(str(ROOT / "dist_rec")))
    assert len(answer["items"]) == 10 and str(ROOT / "dist_rec/recommend/engine.py") in ours
    assert len(ours) <= most_files, "\n".join(ours)
    assert pa.default_memory_pool().total_bytes_allocated() == arrow_bytes


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("recommend", {}, 422, "give user_id, or history"),
        ("recommend", {"user_id": "u", "k": 1001}, 422, "k: Input should be less"),
        ("recommend", {"user_id": "u", "deny": ["a"] * 20_001}, 422, "deny: List should have at most"),
        ("recommend", {"history": ["a"] * 1001}, 422, "history: List should have at most"),
        ("recommend", {"history": [{"item_id": "a", "stars": 1}]}, 422, "history.0.stars: Extra"),
        ("recommend", {"user_id": "\ud800"}, 422, "user_id"),
        ("recommend", {"user_id": "u", "popularity": float("nan")}, 422, "finite"),
        ("recommend", {"user_id": "u", "where": {"colour": "red"}}, 400, "no column 'colour'"),
        ("recommend", {"user_id": "u", "allow": "/etc/passwd"}, 422, "allow: Input should be a valid list"),
        ("recommend", {"user_id": "u" * 2**20}, 413, "over 1,048,576 bytes"),
        ("explain", {"user": USERS[0], "item": "jazz-01", "data": "/tmp"}, 422, "data: Extra"),
        ("related", {"text": "rain"}, 400, "a model of items"),
        ("similar", {"users": USERS[0], "show": "genre"}, 400, "show does not go with similar_users"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_cause(client, route, body, status, words):
    answer = client.post(
        f"/v1/{route}", content=json.dumps(body), headers={"content-type": "application/json"}
    )
    assert answer.status_code == status and words in answer.json()["detail"]


def test_the_shortcut_answers_as_fastapi_does(client):
    """Only `application/json` takes the shortcut."""
    draws = random.Random(0)
    values = [USERS[0], "jazz-01", 3, 0, 1.5, True, None, "", "\ud800", float("inf"), 2**70, [], {}]
    values += [["jazz-01", 7], [{"item_id": "folk-02", "rating": 5}], {"genre": "jazz"}, "genre", "keep"]
    fields = ["user_id", "history", "k", "deny", "where", "show", "seen", "items", "item", "other"]
    sound = {"recommend": {}, "rank": {"items": ["jazz-01"]}, "similar": {}, "explain": {"item": "jazz-01"}}
    cases = [("recommend", text) for text in ("", "null", "[]", "{", '\ufeff{"user_id": 1}', "1" * 5000)]
    for route in draws.choices(list(sound), k=120):
        body = {"user_id": USERS[0], **sound[route], draws.choice(fields): draws.choice(values)}
        cases.append((route, json.dumps(body)))
    statuses = set()
    for route, text in cases:
        quick, plain = (
            client.post(f"/v1/{route}", content=text, headers={"content-type": kind})
            for kind in ("application/json", "application/plain+json")
        )
        assert (quick.status_code, quick.content) == (plain.status_code, plain.content), text
        statuses.add(quick.status_code)
    assert statuses == {200, 400, 422}


def test_a_body_without_a_length_is_limited_too(client):
    assert client.post("/v1/recommend", content=iter([b" " * 2**19] * 3)).status_code == 413
    assert "content-type: application/json" in client.post("/v1/recommend", content="{}").json()["detail"]


def test_only_a_token_opens_the_server_to_others(client, library, shop, refused, monkeypatch):
    assert client.get("/v1/model", headers={"host": "shop.example"}).status_code == 403
    assert library.get("/v1/model", headers={"host": "shop.example"}).status_code == 200
    for header in "", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode():
        statuses = [
            library.get(path, headers={"authorization": header}).status_code
            for path in ("/metrics", "/v1/model", "/health")
        ]
        assert statuses == [401, 401, 200]
    monkeypatch.setenv("DIST_REC_TOKEN", "short")
    assert "set DIST_REC_TOKEN" in refused("serve", f"run={shop}", "host=0.0.0.0")
    assert "cannot listen" in refused("serve", f"run={shop}", f"port={client.base_url.port}")


def test_more_requests_than_may_wait_are_shed(shop, monkeypatch):
    with server(shop, max_waiting=3) as client, ThreadPoolExecutor(3) as threads:
        gate = threading.Event()
        rank = Engine.rank
        monkeypatch.setattr(Engine, "rank", lambda *given: gate.wait(60) and rank(*given))

        def ask():
            return client.post("/v1/recommend", json={"user_id": USERS[0]})

        waiting = []
        for count in 1, 2, 3:
            waiting.append(threads.submit(ask))
            eventually(lambda: f"dist_rec_waiting_requests {count}.0" in client.get("/metrics").text)  # noqa: B023
        shed = ask()
        assert (shed.status_code, shed.headers["retry-after"]) == (503, "1")
        gate.set()
        assert [one.result().status_code for one in waiting] == [200] * 3
        assert (
            'dist_rec_requests_total{route="/v1/recommend",status="503"} 1.0' in client.get("/metrics").text
        )


@pytest.mark.parametrize("damaged", ["weights/small.safetensors", "users/small.safetensors"])
def test_new_versions_are_taken_and_a_broken_one_is_not_and_no_request_fails(ranker, tmp_path, damaged):
    model, done = shutil.copytree(ranker / "model", tmp_path / "model"), threading.Event()
    with server(model) as client, ThreadPoolExecutor(2) as threads:

        def keep_asking():
            versions = set()
            while not done.is_set():
                answer = client.post("/v1/recommend", json={"user_id": USERS[0]})
                assert answer.status_code == 200 and len(answer.json()["items"]) == 10
                versions.add(answer.json()["version"])
            return versions

        asking = [threads.submit(keep_asking) for _ in range(2)]
        try:
            for _ in range(3):
                good = publish_copy(model)
                eventually(lambda: client.get("/health").json()["version"] == good)  # noqa: B023
            broken = publish_copy(model, damaged)
            eventually(lambda: client.get("/health").json() == {"version": good, "refused": broken})
        finally:
            done.set()
        assert all(good in one.result() and broken not in one.result() for one in asking)
        assert 'dist_rec_versions_total{outcome="refused"} 1.0' in client.get("/metrics").text
        with server(model) as restarted:
            assert restarted.get("/health").json() == {"version": good, "refused": broken}
        run("update", f"run={model}", "version=previous")
        eventually(lambda: client.get("/health").json() == {"version": good, "refused": None})


def test_a_version_with_an_erased_user_is_never_served_for_want_of_a_later_one(prepared, tmp_path):
    model = fit("rp3beta", prepared, out=tmp_path / "run")
    folder = Path(model.path)
    asked = {"user_id": USERS[0]}
    live = LiveModel(ServeConfig(run=model.path, device="cpu"), lambda taken: None)
    with server(folder / "versions" / model.version) as pinned:
        assert pinned.post("/v1/recommend", json=asked).json()["unknown"] == []
        erased = model.update(remove_users=[USERS[0]])
        eventually(lambda: pinned.get("/health").status_code == 503)
        for answer in pinned.post("/v1/recommend", json=asked), pinned.get("/v1/model"):
            assert answer.status_code == 503 and "erased, and it is pinned" in answer.json()["detail"]

    weights = folder / "versions" / erased.version / "weights/small.safetensors"
    weights.rename(tmp_path / "away")
    live.refresh()
    with pytest.raises(Withdrawn, match=f"{erased.version} cannot be loaded"):
        live.served()
    (tmp_path / "away").rename(weights)
    live.refresh()
    assert live.served().recommend(USERS[0]).unknown == [USERS[0]]


def test_a_replaced_model_is_freed_after_its_last_request_and_the_served_one_is_never_scanned(
    ranker, tmp_path
):
    folder = shutil.copytree(ranker / "model", tmp_path / "model")
    live = LiveModel(ServeConfig(run=str(folder), device="cpu"), lambda taken: None)
    live.collect_garbage()
    in_use, first = live.model, weakref.ref(live.model)
    in_use.cycle = in_use
    publish_copy(folder)
    live.refresh()
    live.collect_garbage()
    assert first() is in_use and live.model is not in_use

    del in_use
    live.collect_garbage()
    assert first() is None
    assert not any(scanned is live.model for scanned in gc.get_objects())


@pytest.mark.parametrize("name", ["client", "library"])
def test_schemathesis_finds_no_fault(name, request, tmp_path):
    client, program = request.getfixturevalue(name), Path(sys.executable).with_name("schemathesis")
    if not program.exists():
        pytest.skip("schemathesis is not installed")
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    words = ["--checks", checks, "--phases", "fuzzing", "--max-examples", "15", "--seed", "0"]
    command = [
        program,
        "run",
        f"{client.base_url}/openapi.json",
        "-H",
        f"authorization: Bearer {TOKEN}",
        *words,
    ]
    found = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"no_proxy": "*"}
    )
    assert found.returncode == 0, found.stdout[-4000:]


@pytest.mark.ray
def test_on_ray_serve_a_killed_replica_comes_back(ranker, tmp_path):
    port, model = free_port(), shutil.copytree(ranker / "model", tmp_path / "model")
    command = [
        sys.executable,
        "-m",
        "dist_rec.serve",
        f"run={model}",
        f"port={port}",
        "replicas=1",
        "max_replicas=2",
    ]
    process = subprocess.Popen([*command, "poll_seconds=0.1"], env=os.environ | {"DIST_REC_TOKEN": TOKEN})

    def replicas():
        children = psutil.Process(process.pid).children(recursive=True)
        return [
            child for child in children if child.is_running() and "ServeReplica" in "".join(child.cmdline())
        ]

    try:
        with client_of(port, TOKEN) as client:
            eventually(lambda: client.get("/health").status_code == 200, 180)
            expected = about(load(model).recommend(USERS[0]))
            assert rows(client, "recommend", user_id=USERS[0]) == expected
            assert client.get("/metrics", headers={"authorization": ""}).status_code == 401
            assert 'dist_rec_waiting_requests{replica="' in client.get("/metrics").text
            with (
                socket.create_connection(("127.0.0.1", port), timeout=60) as silent,
                suppress(ConnectionError),
            ):
                assert silent.recv(1) == b""
            version = publish_copy(model)
            eventually(lambda: client.get("/health").json()["version"] == version)
            [replica] = replicas()
            replica.kill()
            eventually(lambda: not replica.is_running() and client.get("/health").status_code == 200, 180)
            assert rows(client, "recommend", user_id=USERS[0]) == expected
    finally:
        process.terminate()
        process.wait(120)


@pytest.mark.ray
@pytest.mark.slow
def test_a_ray_serve_that_listens_elsewhere_is_refused(ranker, refused):
    from ray import serve

    from dist_rec.distributed.cluster import connected

    port = free_port()
    with connected():
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        try:
            error = refused("serve", f"run={ranker}", f"port={free_port()}", "replicas=1")
        finally:
            serve.shutdown()
    assert f"already runs on this cluster, with host=127.0.0.1 port={port}" in error
