"""`where`, `max_per`, `show`, `new_share` and `seen`, against a plain twin."""

import csv
import json
import math
import random
from collections import Counter, defaultdict
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec.api import rule_cache
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.recommend import filling
from dist_rec.recommend.searching import Searching
from tests.helpers import ROOT, run
from tests.record_shop import (
    ALL_IDS,
    BY_ID,
    ENTRIES,
    FITTED,
    FORMULA,
    GENRES,
    ITEMS,
    ROWS,
    SEEN,
    USERS,
    WITH_ROWS,
)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    for name, rows in ("rows", ROWS), ("items", ENTRIES):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
    words = f"data={folder}/rows.parquet", f"items={folder}/items.parquet", "vectors=none"
    run("prepare", *words, f"out={folder}/prepared")
    return folder


@pytest.fixture(scope="module")
def models(shop):
    small = {"model": {"dim": 8, "text_dim": 6}, "epochs": 4, "lr": 0.05}
    settings = {"ease": {}, "popular": {}, "tafa_rank": small, "tafa_next": {"epochs": 4, "refit": False}}
    return {
        name: dist_rec.fit(name, shop / "prepared", out=shop / name, device="cpu", **keys)
        for name, keys in settings.items()
    }


def ids(results, column="item_id"):
    return results.table[column].to_pylist()


def values_of(item, column):
    value = BY_ID[item].get(column)
    return value if isinstance(value, list) else [] if value is None else [value]


def meets(item, where):
    def has(column, wanted):
        own = values_of(item, column)
        return bool(set(own) & set(wanted)) or (None in wanted and not own)

    for column, test in where.items():
        own = values_of(item, column)
        if not isinstance(test, dict):
            holds = has(column, test)
        elif "not" in test:
            holds = not has(column, test["not"])
        else:
            holds = bool(own) and test.get("min", own[0]) <= own[0] <= test.get("max", own[0])
        if not holds:
            return False
    return True


def plain_list(best, new, k, where=(), max_per=(), new_share=0, barred=()):
    """`best` orders all items, and `new` the new ones."""
    chosen, places = [], math.ceil(round(k * new_share, 6))

    def fits(item):
        return (
            item not in chosen
            and item not in barred
            and meets(item, dict(where))
            and all(
                sum(value in values_of(other, column) for other in chosen) < most
                for column, most in dict(max_per).items()
                for value in values_of(item, column)
            )
        )

    for place in range(1, k + 1):
        behind = sum(FITTED[item] < 5 for item in chosen) < place * places // k
        if item := next(filter(fits, [*new, *best] if behind else best), None):
            chosen.append(item)
    return chosen


def drawn_rules(rng):
    conditions = {
        "genre": rng.choice([rng.sample(GENRES, 2), {"not": GENRES[3:]}]),
        "label": rng.choice([["007", "b", None], {"not": ["c"]}]),
        "tags": rng.choice([["live", "@home"], {"not": ["rare"]}]),
        "price": rng.choice([{"max": 5}, {"min": 0, "max": 2.5}, [0, 9.5]]),
        "Release Date": {rng.choice(["min", "max"]): date(2020, 2, 14)},
    }
    return {
        "where": dict(rng.sample(sorted(conditions.items()), rng.randrange(3))),
        "max_per": {
            name: rng.randint(1, 3) for name in rng.sample(["genre", "label", "tags"], rng.randrange(3))
        },
        "new_share": rng.choice([0, 0, 0.1, 0.3, 1]),
    }


@pytest.mark.parametrize("name", ["ease", "tafa_rank", "tafa_next"])
def test_the_rules_in_combination_equal_a_plain_twin(models, name):
    model, rng, users = models[name], random.Random(name), ["u0", "stranger", "u5", "u42"]
    new_ids = [item for item in ALL_IDS if FITTED[item] < 5]
    best = {user: ids(model.recommend(user, ITEMS, seen="keep")) for user in users}
    new = {user: ids(model.recommend(user, len(new_ids), seen="keep", new_share=1)) for user in users}
    assert all(sorted(best[user]) == ALL_IDS and sorted(new[user]) == new_ids for user in users)
    if name != "tafa_next":  # which scores the items without rows too
        assert all(set(best[user][WITH_ROWS:]) == set(ALL_IDS[WITH_ROWS:]) for user in users)
    for _ in range(40):
        rules, k, seen = drawn_rules(rng), rng.choice([1, 2, 3, 10, 40, 200]), rng.choice(["hide", "keep"])
        allow, deny = rng.choice([None, rng.sample(ALL_IDS, 50)]), rng.sample(ALL_IDS, 5)
        exclude = {user: rng.sample(ALL_IDS, 4) for user in users}
        found = model.recommend(
            users, k, allow=allow, deny=deny, exclude=exclude, seen=seen, **rules
        ).to_list()
        assert [row["user_id"] for row in found] == sorted((row["user_id"] for row in found), key=users.index)
        for user in users:
            barred = {*deny, *exclude[user], *(SEEN[user] if seen == "hide" else ())}
            barred |= set(ALL_IDS) - set(allow or ALL_IDS)
            own = [row for row in found if row["user_id"] == user]
            assert [row["item_id"] for row in own] == plain_list(
                best[user], new[user], k, **rules, barred=barred
            )
            assert [row["rank"] for row in own] == list(range(1, len(own) + 1))
            scores = [row["score"] for row in own]
            assert np.isfinite(scores).all() and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("name", ["popular", "tafa_rank"])
def test_neighbours_follow_the_same_rules(models, name):
    model, rng = models[name], random.Random(name)
    for item in "i03", "i90":
        new_ids = [other for other in ALL_IDS if FITTED[other] < 5 and other != item]
        best = ids(model.similar_items(item, ITEMS), "neighbour_id")
        new = ids(model.similar_items(item, len(new_ids), new_share=1), "neighbour_id")
        assert sorted([*best, item]) == ALL_IDS and sorted(new) == new_ids
        for nearest in best[:6], new[:6]:  # by chance a quarter would be of its genre
            assert sum(BY_ID[other].get("genre") == BY_ID[item]["genre"] for other in nearest) >= 4
        for _ in range(15):
            rules, k, deny = drawn_rules(rng), rng.choice([2, 10, 40]), rng.sample(ALL_IDS, 5)
            found = ids(model.similar_items(item, k, deny=deny, **rules), "neighbour_id")
            assert found == plain_list(best, new, k, **rules, barred=deny)


def test_the_compiled_filling_and_small_blocks_give_the_same_lists(models, monkeypatch):
    pytest.importorskip("numba")
    users, rules = [f"u{n}" for n in range(USERS)], {"max_per": {"genre": 2, "tags": 1}, "new_share": 0.3}
    monkeypatch.setattr(filling, "_SURPLUS", 1)
    plain = models["ease"].recommend(users, 7, **rules).table
    monkeypatch.setattr(filling, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(filling, "_MOST_BLOCKED", 500)
    assert models["ease"].recommend(users, 7, **rules).table == plain


@pytest.mark.parametrize("name", ["ease", "tafa_rank", "tafa_next", "popular"])
def test_new_items_suit_the_user(models, name):
    """`popular` and `ease` go by the catalogue's likeness, and `tafa_rank` embeds the titles."""
    users, without_rows = [f"u{n}" for n in range(USERS)], ALL_IDS[WITH_ROWS:]
    found = models[name].recommend(users, 10, new_share=0.2, deny=ALL_IDS[72:80], show="genre").to_list()
    new = [row for row in found if row["item_id"] in without_rows]
    assert len(new) == 2 * USERS and {row["rank"] for row in new} == {5, 10}
    assert np.mean([row["genre"] == GENRES[int(row["user_id"][1:]) % 4] for row in new]) > 0.75


def test_a_history_may_hold_items_without_rows(models):
    model = models["tafa_rank"]
    found = model.recommend_new(["i00", "i04", "i80", "nothing"], ITEMS)
    assert found.unknown == ["nothing"] and set(ALL_IDS) - set(ids(found)) == {"i00", "i04", "i80"}
    assert len(model.recommend_new(["i00", "i80"], ITEMS, seen="keep")) == ITEMS
    with pytest.raises(DistRecError, match="'i80' has no rows"):
        model.explain("u0", "i80")


def test_unknown_users_get_what_is_popular_now(models):
    assert FITTED.most_common(1)[0][0] != "i10"
    for model in models.values():
        found = model.recommend("stranger", 5).to_list()
        assert found[0]["item_id"] == "i10"
        assert found[0]["score"] == sum(row["item_id"] == "i10" for row in ROWS)
        assert ids(model.recommend_new([], 5)) == [row["item_id"] for row in found]


def test_a_model_of_the_release_keeps_its_popular_items_and_takes_the_rules_that_need_no_catalogue():
    folder = ROOT / "tests/fixtures/v1/tafa_rank/model"
    model, items = dist_rec.load(folder, device="cpu"), pq.read_table(folder / "items.parquet")
    by_all_time = items.sort_by([("train_positives", "descending")])["item_id"].to_pylist()
    assert ids(model.recommend("stranger", len(items))) == by_all_time
    [user] = pq.read_table(folder / "users").slice(0, 1).to_pylist()
    rows = zip(user["items"], user["liked"], strict=True)
    disliked = {items["item_id"][item].as_py() for item, liked in rows if not liked}
    listed = ids(model.recommend(user["user_id"], 999, seen="keep", new_share=0.5))
    assert disliked and sorted(listed) == sorted(set(by_all_time) - disliked)


def test_popularity_is_set_for_one_call(models):
    model, rules = models["tafa_rank"], {"new_share": 0.2}
    usual = model.recommend("u3", 30, **rules).table
    for weight in -2, 0, 5:
        loaded = dist_rec.load(model.path, popularity=weight, device="cpu")
        assert (
            model.recommend("u3", 30, popularity=weight, **rules).table
            == loaded.recommend("u3", 30, **rules).table
        )
        assert loaded.recommend("u3", 30, **rules).table != usual
    assert model.recommend("u3", 30, **rules).table == usual
    with pytest.raises(DistRecError, match="is for a tafa_next or tafa_rank model"):
        models["ease"].recommend("u3", popularity=1)


def test_a_model_of_biases_alone_has_neighbours_by_shared_positives(shop, tmp_path):
    model = dist_rec.fit("popular", shop / "rows.parquet", out=tmp_path, device="cpu")
    fans = defaultdict(set)
    for row in ROWS:
        fans[row["item_id"]].add(row["user_id"])
    for found, sets, own in (
        (model.similar_items("i05", 5), fans, "i05"),
        (model.similar_users("u5", 5), SEEN, "u5"),
    ):
        cosines = [
            len(sets[own] & other) / math.sqrt(len(sets[own]) * len(other))
            for name, other in sets.items()
            if name != own and other
        ]
        assert ids(found, "score") == pytest.approx(sorted(cosines, reverse=True)[:5])


@pytest.mark.parametrize("index", ["torch", "faiss"])
def test_export_gives_the_lists_of_the_api(models, tmp_path, index):
    model, out = models["tafa_rank"], tmp_path / "top.parquet"
    words = ["where.genre=[metal (NWOBHM), \"x' OR '1'='1\",jazz]", "where.release_date.min=2020-01-03"]
    words += [
        "max_per.label=2",
        "show=[title,tags,score]",
        "new_share=0.25",
        f"run={model.path}",
        f"out={out}",
    ]
    rules = {"max_per": {"label": 2}, "show": ["title", "tags", "score"], "new_share": 0.25}
    rules["where"] = {"genre": [*GENRES[2:], "jazz"], "Release Date.min": date(2020, 1, 3)}
    run("export", *words, "k=8", "seen=keep", f"index={index}", "device=cpu")
    exported = pq.read_table(out).drop_columns("score")
    expected = model.recommend(exported["user_id"], 8, seen="keep", **rules).table.drop_columns("score")
    assert len(exported) == 8 * USERS and exported.to_pylist() == expected.to_pylist()
    assert all(row["catalogue_score"] == BY_ID[row["item_id"]]["score"] for row in exported.to_pylist())
    run("export", *words, "k=4", "what=neighbours", f"index={index}", "device=cpu")
    exported = pq.read_table(out).filter(pa.compute.field("item_id").isin(["i02", "i91"]))
    assert exported["neighbour_id"] == model.similar_items(["i02", "i91"], 4, **rules).table["neighbour_id"]


@pytest.mark.parametrize(("name", "crossings"), [("tafa_rank", (2, 2)), ("ease", (2, 1))])
def test_the_rules_cross_to_a_gpu_equally_often_for_any_block(models, counting, name, crossings):
    """Once for the model's search, and once for that of the new items, unless that goes by likeness."""
    rules = {"where": {"price.not": 5}, "max_per": {"label": 2}, "new_share": 0.2, "show": "title"}
    model, users = dist_rec.load(models[name].path, device="cuda"), [f"u{n}" for n in range(USERS)]
    assert ids(model.recommend(users, 5, **rules)) == ids(models[name].recommend(users, 5, **rules))
    for block in users[:3], users:
        with counting() as counts:
            model.recommend(block, 5, **rules)
        assert (counts.copies_to_device, counts.syncs.total()) == crossings, str(counts)


@pytest.mark.parametrize("name", ["tafa_rank", "tafa_next"])
def test_filters_are_masks_over_one_index_and_are_computed_once(models, name, monkeypatch):
    model = dist_rec.load(models[name].path, device="cpu")
    opened = []
    open_index = Searching.open
    monkeypatch.setattr(Searching, "open", lambda *given: opened.append(given) or open_index(*given))
    filters = [{"where": {"price": {"max": price}}} for price in range(10, 30)]
    filters += [{"allow": ALL_IDS[:count]} for count in range(20, 30)]
    filters += [{"where": {"genre": values}} for values in (np.array(GENRES[:2]), set(GENRES[:3]))]
    for keys in filters:
        model.recommend("u0", **keys)
        assert model._list_rules(**keys).rules is model._list_rules(**keys).rules
    assert len(opened) == 1
    for genre in GENRES[:2]:  # an iterator is no key
        listed = ids(model.recommend("u0", where={"genre": iter([genre])}))
        assert {BY_ID[item]["genre"] for item in listed} == {genre}


def test_the_cache_of_rules_is_bounded_and_keeps_those_in_use(models, monkeypatch):
    monkeypatch.setattr(rule_cache, "_MOST_BYTES", 20_000)
    monkeypatch.setattr(rule_cache, "_FEWEST_KEPT", 1)
    model = dist_rec.load(models["popular"].path)
    used = model._list_rules(allow=ALL_IDS[:3]).rules
    unused = model._list_rules(allow=ALL_IDS[:4]).rules
    for count in range(5, 15):
        model.recommend("u0", allow=ALL_IDS[:count])
        assert model._list_rules(allow=ALL_IDS[:3]).rules is used
    assert model._list_rules(allow=ALL_IDS[:4]).rules is not unused


def test_the_catalogue_stays_text_in_every_format(models, tmp_path):
    words = f"run={models['ease'].path}", "show=[title,tags,price,Release Date,label]", "seen=keep", "k=96"
    for _ in range(2):  # an export replaces an earlier one
        for suffix in "csv", "jsonl":
            run("export", *words, f"out={tmp_path}/top.{suffix}", "device=cpu")
    with open(tmp_path / "top.csv", newline="") as file:
        cells = {row["item_id"]: row for row in csv.DictReader(file)}
    assert cells["i01"]["title"] == f"'{FORMULA}" and cells["i07"]["price"] == ""
    assert not any(cell.startswith(("=", "@")) for row in cells.values() for cell in row.values())
    lines = {
        row["item_id"]: row for row in map(json.loads, (tmp_path / "top.jsonl").read_text().splitlines())
    }
    for row in ENTRIES:
        assert cells[row["item_id"]]["tags"].removeprefix("'") == "|".join(row["tags"] or [])
        expected = {key: row[key] for key in ("title", "tags", "price", "label")}
        expected["Release Date"] = row["Release Date"] and row["Release Date"].isoformat()
        assert expected.items() <= lines[row["item_id"]].items()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("where.gnere=jazz", "no column 'gnere'; the nearest is 'genre'"),
        ("where.genre=Jaz", "no item has the value 'Jaz'; the nearest is 'jazz'"),
        ("where.genre.not=Jaz", "no item has the value 'Jaz', and some have 'jazz'"),
        ("where.genre=nwobhm", "the nearest is 'metal (NWOBHM)'"),
        ("where.genre=${oc.env:HOME}", "the value '${oc.env:HOME}'"),
        ("where.label=0077", "the nearest is '007'"),
        ("where.price=3", "the nearest is 2.5"),
        ("where.price.max=cheap", "'cheap' is not a number"),
        ("where.price.maximum=3", "tests are min, max, not"),
        ("where.price.min=100", "leave none of"),
        ("where.genre.min=3", "was read as category, since it holds 'jazz'"),
        ("where.release_date.min=May", "is not a date"),
        ("where=jazz", "name a column"),
        ("max_per.label=0", "at least 1"),
        ("max_per.lable=2", "the nearest is 'label'"),
        ("show=[titel]", "the nearest is 'title'"),
        ("new_share=2", "at most 1"),
    ],
)
def test_a_mistake_is_named(models, refused, word, message):
    assert message in refused("export", f"run={models['ease'].path}", word, "device=cpu")


def test_rules_that_do_not_apply_are_refused(models, ranker, refused):
    path = f"run={models['tafa_rank'].path}"
    assert "needs a catalogue" in refused("export", f"run={ranker}", "show=[title]")
    assert "seen does not go with" in refused("export", path, "what=neighbours", "seen=keep")
    assert "neighbours of users" in refused("export", path, "what=neighbours", "of=users", "show=[title]")
    for keys in {"where": "genre"}, {"where": {"genre": None}}, {"max_per": {"genre": 1.5}}, {"seen": "yes"}:
        with pytest.raises(DistRecError):
            models["ease"].recommend("u0", **keys)
    with pytest.warns(UserWarning, match="'fokl'; the nearest is 'folk'"):
        found = models["ease"].recommend("u0", where={"genre": ["jazz", "fokl"]}, show="genre")
    assert ids(found, "genre") == ["jazz"] * 10


def test_lists_are_full_under_approximate_search():
    """With a filter and quotas, on an index that visits a single cell."""
    pytest.importorskip("faiss")
    from dist_rec.search.approximate import ApproximateIndex, build_approximate

    rng = np.random.default_rng(0)
    items, queries = (rng.normal(size=(rows, 8)).astype(np.float32) for rows in (1500, 20))
    groups = Ragged.singles(np.minimum(rng.geometric(0.4, len(items)) - 1, 9))
    members = Ragged.from_lists([np.flatnonzero(groups.values == group) for group in range(10)])
    index = ApproximateIndex(build_approximate("ivf", items, queries), items)

    def search(rows, depth, excluded):
        return index.search(queries[rows], depth, excluded)

    quotas = filling.Quotas(groups, members, np.full(10, 2))
    found = filling.fill_lists(search, 20, Ragged.empty(20), len(items), quotas, None)
    assert all(np.bincount(groups.values[found.items[row]]).tolist() == [2] * 10 for row in range(20))
    assert (np.diff(found.scores.reshape(20, 20)) <= 0).all()


def test_related_articles_follow_the_rules(article_folder, tmp_path):
    articles = pq.read_table(article_folder / "articles.parquet")
    years = {name: 2000 + int(math.sqrt(n)) for n, name in enumerate(articles["article_id"].to_pylist())}
    tables = {"articles": articles.append_column("year", [list(years.values())])}
    tables["train"] = pq.read_table(article_folder / "train.parquet")
    model = dist_rec.load(dist_rec.fit("tfidf", tables, out=tmp_path / "run", device="cpu").path, pool=5)
    query, rules = next(iter(years)), {"where": {"year.max": 2010}, "max_per": {"year": 1}, "show": "year"}
    expected = {}
    for name in ids(model.related(query, len(years)), "article_id"):
        expected.setdefault(years[name], name)
    expected = [(name, year) for year, name in expected.items() if year <= 2010]
    words = "where.year.max=2010", "max_per.year=1", "show=[year]", "pool=5", "device=cpu"
    run("export", f"run={model.path}", f"out={tmp_path}/top.parquet", "k=12", *words)
    exported = pq.read_table(tmp_path / "top.parquet").filter(pa.compute.field("query_id") == query)
    for k, found in [
        (12, exported),
        (3, model.related(query, 3, **rules).table),
        (12, model.related(query, 12, candidates=[name for name in years if name != query], **rules).table),
    ]:
        assert [(row["article_id"], row["year"]) for row in found.to_pylist()] == expected[:k]


def test_beers_of_one_style_equal_brute_force(shared, tmp_path):
    files = shared / "data/next/beer.parquet", shared / "data/next/beer_items.parquet"
    rows = pq.read_table(files[0]).drop_columns("text")
    model = dist_rec.fit(
        "wrmf", rows, items=files[1], positive_above=3.95, model={"dim": 16, "iterations": 2}
    )
    beers = {row["item_id"]: row for row in pq.read_table(files[1]).to_pylist()}
    run("export", f"run={model.path}", "what=embeddings", f"out={tmp_path}", "device=cpu")
    items, users = pq.read_table(tmp_path / "items.parquet"), pq.read_table(tmp_path / "users").slice(0, 40)
    vectors = np.array(items["vector"].to_pylist())
    rules = {"where": {"style": "American Pale Ale", "abv": {"max": 6}}, "max_per": {"brewery": 2}}
    for user in users.to_pylist():
        seen = rows.filter(pa.compute.field("user_id") == user["user_id"])["item_id"].to_pylist()
        expected, breweries = [], Counter()
        for name in items["item_id"].take(np.argsort(-(vectors @ user["vector"]), kind="stable")).to_pylist():
            beer = beers[name]
            suits = beer["style"] == "American Pale Ale" and beer["abv"] is not None and beer["abv"] <= 6
            if suits and name not in seen and breweries[beer["brewery"]] < 2:
                breweries[beer["brewery"]] += 1
                expected.append(beer["title"].strip())
        found = model.recommend(user["user_id"], 10, show="title", **rules)
        assert ids(found, "title") == expected[:10] and len(found) == 10
