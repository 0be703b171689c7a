"""`complete`, its route and `what=together`, on generated orders and against plain twins."""

import math
import random
from collections import Counter, defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import dist_rec
from dist_rec.commands.main import main
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.basket_table import LONGEST_BASKET
from dist_rec.data.prepared import Prepared
from dist_rec.models import basket_index
from dist_rec.models.basket_model import BasketModel
from dist_rec.models.bundle import Bundle
from dist_rec.parallel import counting
from dist_rec.recommend.query import Query
from dist_rec.storage.storage import Location
from tests import event_logs
from tests.event_logs import COMPLEMENTS, DAY, DURABLES, STAPLES, START, aisle_of
from tests.helpers import exported_lists, metrics, run, write_csv

BAG = "pantry-bag"  # a bestseller that goes with nothing in particular
ORDERS = event_logs.orders(users=230)
for first in {row["basket_id"]: row for row in ORDERS if row["quantity"] > 0}.values():
    if random.Random(first["basket_id"]).random() < 0.6:
        ORDERS.append(first | {"item_id": BAG})
CATALOGUE = [*event_logs.catalogue(), {"item_id": BAG, "title": "bag", "aisle": "pantry"}]
ITEMS = [entry["item_id"] for entry in CATALOGUE]
OWN = defaultdict(set)
RETURNED = defaultdict(set)
for row in ORDERS:
    (OWN if row["quantity"] > 0 else RETURNED)[row["user_id"]].add(row["item_id"])
SOLD = Counter(row["item_id"] for row in ORDERS)
COMMON_DURABLES = [item for item in DURABLES if SOLD[item] >= 12]
FEW_ORDERS = event_logs.orders(users=40)


def trained(folder, rows, *words):
    data = event_logs.write(folder / "rows.parquet", rows)
    run("train", "popular", f"data={data}", "vectors=none", f"out={folder}/run", *words)
    return folder / "run"


def ids(results):
    return results.table["item_id"].to_pylist()


def order(user, day, *items):
    cells = {"user_id": user, "timestamp": START + day * DAY, "basket_id": f"{user}-{day}", "quantity": 1}
    return [cells | {"item_id": item} for item in items]


def opened(folder):
    return Bundle.open(Location.of(str(folder)))


def stored_baskets(folder):
    bundle = opened(folder)
    names = bundle.catalogue.ids.to_pylist()
    index = BasketModel.of(bundle).index
    numbers = np.flatnonzero(index.weights(np.arange(len(index.baskets))))
    return [{names[item] for item in index.baskets[number]} for number in numbers]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carts")
    return trained(folder, ORDERS, f"items={event_logs.write(folder / 'items.parquet', CATALOGUE)}")


@pytest.fixture(scope="module")
def model(shop):
    return dist_rec.load(shop, device="cpu")


def test_a_cart_gets_its_complement_and_a_customer_their_staples(shop, model):
    assert BasketModel.of(opened(shop)).reranker.scales.any()  # the network was fitted
    assert len(COMMON_DURABLES) > 20
    for item in COMMON_DURABLES:
        assert COMPLEMENTS[item] in ids(model.complete([item, STAPLES[0]], k=2))
    users = sorted(OWN)[:40]
    found = [len(event_logs.habits(user).keys() & set(ids(model.complete([], user, 6)))) for user in users]
    assert np.mean(found) > 3.5
    scores = metrics(shop)["complete"]
    assert scores["split"] == "test" and scores["baskets"] > 50
    precision = scores["precision@10"]
    assert precision["empty_cart"] < precision["cart"] < precision["cart_and_user"]


def test_a_refit_keeps_the_network_that_was_tested(shop):
    tested, served = (BasketModel.of(opened(folder)) for folder in (shop / "tested", shop))
    assert len(tested.index.baskets) < len(served.index.baskets)
    torch.testing.assert_close(served.reranker.state_dict(), tested.reranker.state_dict())


def test_what_sells_is_found_beyond_the_items_that_are_kept_in_order(shop, monkeypatch):
    monkeypatch.setattr(basket_index, "_TRENDING_ITEMS", 10)
    index = BasketModel.of(opened(shop)).index
    order = np.argsort(-index.popularity(np.arange(index.item_count))[:, 1], kind="stable")
    is_open = np.arange(index.item_count) % 3 > 0
    for count in 2, 40, 300, 1000:
        assert index.trending(count, is_open).tolist() == order[is_open[order]][:count].tolist()


def test_a_list_has_all_but_the_cart_and_what_seen_hides(model):
    for user in sorted(RETURNED)[:4]:
        cart = [BAG, DURABLES[0], event_logs.PAGES[0]]
        lists = {seen: model.complete(cart, user, 1000, seen=seen) for seen in ("keep", "hide", "only")}
        assert sorted(ids(lists["keep"])) == sorted(set(ITEMS) - RETURNED[user] - set(cart))
        assert set(ids(lists["hide"])) == set(ITEMS) - OWN[user] - set(cart)
        assert set(ids(lists["only"])) == OWN[user] - RETURNED[user] - set(cart)
        assert model.complete([*reversed(cart), BAG], user, 1000) == lists["keep"]
        scores = lists["keep"].table["score"].to_pylist()
        assert scores == sorted(scores, reverse=True)
    assert not len(model.complete([BAG], seen="only"))


def test_unknown_ids_are_passed_over_and_an_empty_cart_gets_what_sells(model):
    found = model.complete([DURABLES[0], "no such item"], "nobody")
    assert ids(found) == ids(model.complete(DURABLES[0])) and found.unknown == ["nobody", "no such item"]
    assert ids(model.complete([]))[0] == BAG
    assert ids(model.complete(["no such item"])) == ids(model.complete([]))
    for cart, user in ([BAG], "nobody"), (["no such item"], None):
        with pytest.raises(DistRecError, match="unknown"):
            model.complete(cart, user, unknown="fail")
    assert len(model.complete(ITEMS[3:])) == 3 and not len(model.complete(ITEMS))


def test_the_list_rules_hold(model):
    cart = [DURABLES[0]]
    complement = COMPLEMENTS[DURABLES[0]]
    assert complement not in ids(model.complete(cart, deny=[complement]))
    assert set(ids(model.complete(cart, allow=[*cart, *STAPLES[-3:]]))) == set(STAPLES[-3:])
    pets = model.complete(cart, k=60, where={"aisle": "pets"}, show="aisle")
    assert pets.table["aisle"].to_pylist() == ["pets"] * 60
    varied = ids(model.complete(cart, "u1", 12, max_per={"aisle": 2}))
    assert Counter(map(aisle_of, varied)) == dict.fromkeys(event_logs.AISLES, 2)
    assert sum(SOLD[item] < 5 for item in ids(model.complete(cart, new_share=0.3))) >= 3


def test_carts_and_other_queries_get_together_what_they_get_alone(model):
    queries = [
        Query(1, cart=np.array([3, 5]), k=4),
        Query(1),
        Query(cart=np.array([7])),
        Query(2, cart=np.array([3])),
    ]
    together = model._engine.rank(queries)
    for place, query in enumerate(queries):
        assert together.items[place].tolist() == model._engine.rank([query]).items.values.tolist()


def test_the_features_equal_plain_sums_over_the_baskets(shop):
    model = BasketModel.of(opened(shop))
    index = model.index
    baskets = [set(index.baskets[number].tolist()) for number in range(len(index.baskets))]
    weights = index.weights(np.arange(len(baskets))).tolist()
    cart = set(np.argsort(-index.popularity(np.arange(index.item_count))[:, 0])[[1, 9, 60]].tolist())
    own = [baskets[number] for number in np.flatnonzero(index.customers == 5)]

    expected = np.zeros((index.item_count, 6))
    lines = Counter()
    visits = Counter()
    for basket, weight, customer in zip(baskets, weights, index.customers, strict=True):
        lines[customer] += weight * len(basket)
        visits[customer] += weight
    chances = defaultdict(lambda: 1.0)
    for item in cart:
        holders = [number for number, basket in enumerate(baskets) if item in basket]
        strengths = {number: weights[number] / math.sqrt(len(baskets[number])) for number in holders}
        total = sum(strengths.values()) + 0.3
        for number, strength in strengths.items():
            expected[list(baskets[number]), :2] += [strength / total, strength / math.sqrt(total)]
        prior = 300 * (sum(weights[number] for number in holders) + 0.5) / sum(lines.values())
        for customer in {index.customers[number] for number in holders}:
            bought = sum(weights[number] for number in holders if index.customers[number] == customer)
            chances[customer] *= (bought + prior) / prior
    posterior = Counter(
        {one: visits[one] * chance / (lines[one] + 300) ** 3 for one, chance in chances.items()}
    )
    likeliest = dict(posterior.most_common(30))
    for basket, weight, customer in zip(baskets, weights, index.customers, strict=True):
        share = likeliest.get(customer, 0) / sum(likeliest.values())
        expected[list(basket), 2] += share * weight / (lines[customer] + 50)
    for back, basket in enumerate(reversed(own)):
        together = len(basket & cart) * 0.97**back / math.sqrt(len(basket))
        expected[list(basket), 3:] += [1, 0.85**back, together]

    read = model.read(np.array(list(cart)), Ragged.from_lists([sorted(basket) for basket in own]))
    features = read.describe(np.arange(index.item_count))[1]
    found = np.expm1(features[:, :6]) * model.constants.units[:6]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)


def test_the_route_gives_the_calls_lists(shop, model):
    body = {"cart": [DURABLES[0], "gone"], "k": 4, "show": ["title"], "max_per": {"aisle": 2}}
    pytest.importorskip("httpx")
    from tests.serving import server

    with server(shop) as client:
        for user in None, "u3":
            answer = client.post("/v1/complete", json=body | {"user_id": user}).json()
            assert answer["items"] == model.complete(user=user, **body).to_list()
            assert answer["unknown"] == ["gone"]
        assert len(client.post("/v1/complete", json={"cart": []}).json()["items"]) == 10
        assert client.post("/v1/complete", json={"user_id": "u3"}).status_code == 422
        assert client.post("/v1/complete", json=body | {"unknown": "fail"}).status_code == 400


def test_together_lists_complements_and_no_mere_bestseller(shop, tmp_path):
    run("export", f"run={shop}", "what=together", "k=5", "show=[title]", f"out={tmp_path}/all.parquet")
    lists = exported_lists(tmp_path / "all.parquet", "item_id", "neighbour_id")
    assert all(lists[item][0] == COMPLEMENTS[item] for item in COMMON_DURABLES)
    assert not any(BAG in listed or item in listed for item, listed in lists.items())
    assert not lists.keys() & set(event_logs.PAGES)
    rows = pq.read_table(tmp_path / "all.parquet").to_pylist()
    assert all(row["title"] == row["neighbour_id"].replace("-", " ") for row in rows)

    denied = COMPLEMENTS[DURABLES[0]]
    write_csv(tmp_path / "deny.csv", [{"item_id": denied}])
    rules = f"deny={tmp_path}/deny.csv", "where.aisle=[bakery,pets]", "max_per.aisle=1"
    run("export", f"run={shop}", "what=together", *rules, f"out={tmp_path}/some.parquet")
    some = exported_lists(tmp_path / "some.parquet", "item_id", "neighbour_id")
    assert some[DURABLES[20 * 5]][0] == COMPLEMENTS[DURABLES[20 * 5]]
    for listed in some.values():
        assert denied not in listed and sorted(map(aisle_of, listed)) in (
            ["bakery"],
            ["pets"],
            ["bakery", "pets"],
        )


def test_the_baskets_follow_the_split_an_update_and_an_erasure(tmp_path):
    late = order("u1", 113, STAPLES[0], STAPLES[-1], DURABLES[0], DURABLES[1])
    folder = trained(tmp_path, FEW_ORDERS + late)
    assert {row["item_id"] for row in late} in stored_baskets(folder)
    assert {row["item_id"] for row in late} not in stored_baskets(folder / "tested")

    def completion(item):
        return ids(dist_rec.load(folder, device="cpu").complete([item], k=1))

    assert completion(DURABLES[0]) == [COMPLEMENTS[DURABLES[0]]]  # by the simple score alone
    rows = [row for day in range(114, 120) for row in order("fan", day, "tent", "pegs")]
    run("update", f"run={folder}", f"data={event_logs.write(tmp_path / 'new.parquet', rows)}", "force=true")
    assert completion("tent") == ["pegs"]
    write_csv(tmp_path / "users.csv", [{"user_id": "fan"}])
    write_csv(tmp_path / "items.csv", [{"item_id": COMPLEMENTS[DURABLES[0]]}])
    run("update", f"run={folder}", f"remove_users={tmp_path}/users.csv", f"remove_items={tmp_path}/items.csv")
    assert not any("tent" in basket for basket in stored_baskets(folder))
    assert COMPLEMENTS[DURABLES[0]] not in ids(dist_rec.load(folder).complete([DURABLES[0]], k=1000))
    assert len(list(folder.rglob("baskets"))) == 1


def test_neither_a_giant_basket_nor_a_flood_of_baskets_takes_over(tmp_path):
    giant = order("wholesaler", 50, *(f"part-{number}" for number in range(3000)))
    flood = [row for second in range(1500) for row in order("bot", 111 + second / DAY, "spam", "eggs")]
    folder = trained(tmp_path, FEW_ORDERS + giant + flood)
    assert max(map(len, stored_baskets(folder))) == LONGEST_BASKET
    index = BasketModel.of(opened(folder)).index
    popularity = index.popularity(np.arange(index.item_count))
    assert popularity[:, 0].max() < 3 * np.sort(popularity[:, 0])[-3]
    assert ids(dist_rec.load(folder).complete([DURABLES[0]], k=1)) == [COMPLEMENTS[DURABLES[0]]]


def without(column, rows):
    return [{name: value for name, value in row.items() if name != column} for row in rows]


@pytest.mark.parametrize(
    ("rows", "unit"),
    [
        (without("basket_id", FEW_ORDERS), "basket"),
        (without("timestamp", FEW_ORDERS), "basket"),
        (event_logs.funnel(users=300), "session"),
        (event_logs.sessions(400), "user"),
    ],
    ids=["times", "no times", "funnel", "sessions"],
)
def test_other_logs_have_baskets_too(rows, unit, tmp_path):
    folder = trained(tmp_path, rows)
    assert opened(folder).manifest["baskets"] == unit
    baskets = stored_baskets(folder)
    assert max(map(len, baskets)) > 1
    if unit == "session":
        assert set().union(*baskets) <= set(STAPLES)  # what is only clicked is in no basket
    assert len(dist_rec.load(folder).complete([rows[0]["item_id"]], rows[0]["user_id"])) == 10


def test_a_sample_of_a_large_log_tells_whether_its_times_are_baskets(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_MOST_PIECES", 2)
    rows = without("basket_id", FEW_ORDERS)
    apart = [row | {"timestamp": row["timestamp"] + place} for place, row in enumerate(rows)]
    for log in rows, apart:
        (folder := tmp_path / str(log is rows)).mkdir()
        bundle = opened(trained(folder, log, "shard_rows=300", "refit=false"))
        data = Prepared.open(bundle.prepared)
        assert sum(piece.rows for piece in counting.sampled_pieces(data)) < data.sizes.all_users
        assert ("baskets" in bundle.manifest) == (log is rows)


def test_data_without_baskets_is_refused_with_the_cause(tmp_path, capsys):
    rows = [row | {"timestamp": row["timestamp"] + place} for place, row in enumerate(FEW_ORDERS)]
    folder = trained(tmp_path, without("basket_id", rows))
    assert "complete" not in metrics(folder)
    with pytest.raises(DistRecError, match="basket_id"):
        dist_rec.load(folder).complete([STAPLES[0]])
    assert main(["export", f"run={folder}", "what=together", f"out={tmp_path}/together.csv"]) != 0
    assert "basket_id" in capsys.readouterr().err
