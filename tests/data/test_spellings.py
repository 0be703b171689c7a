"""Ids that a tool took for numbers, the headers that a model knows, and tables in memory."""

import random
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec.api.values import Numbering, as_table
from dist_rec.data.known_ids import KnownIds, respellings, shortest
from dist_rec.data.read.spellings import shortest_sql
from dist_rec.data.read.workspace import workspace
from tests.data.test_headers import article_folder
from tests.helpers import exported_lists, prepared_rows, run, write_csv

ROWS = [
    {"Shopper": f"{user}.0", "sku": f"00{item}", "score": 5 if (user + item) % 3 else 1}
    for user in range(1, 13)
    for item in random.Random(user).sample(range(1, 10), 4)
]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    data = write_csv(folder / "rows.csv", ROWS)
    run("train", "ease", f"data={data}", "columns.user_id=Shopper", f"out={folder / 'run'}")
    return folder / "run"


def test_two_ids_share_their_shortest_spelling_only_if_they_are_one_number():
    rng = random.Random(0)
    ids = [
        rng.choice(["", "0", "00"])
        + str(rng.choice([0, 1, 10, 101]))
        + rng.choice(["", ".0", ".10", ".1", ".01"])
        for _ in range(80)
    ]
    assert all((shortest(a) == shortest(b)) == (Decimal(a) == Decimal(b)) for a in ids for b in ids)
    assert [shortest(name) for name in ("007x", "1.2.0", "1e5", "")] == ["007x", "1.2.0", "1e5", ""]
    with workspace() as work:
        work.append("ids", pa.table({"id": ids}))
        assert work.table(f"SELECT {shortest_sql('id')} FROM ids")[0].to_pylist() == list(map(shortest, ids))


KNOWN = [
    "17001",
    "0108",
    "@ann",
    "'x",
    "x",
    "sku-1",
    "B00X",
    "85a",
    "85A",
    "é",
    "100000",
    "07",
    "007",
    "Mo Li",
]


def found_both_ways(given, known):
    """By the look-up of a request, which must agree with that of a file."""
    one = KnownIds(pa.array(known), set(known)).find(given, "the id")
    many = respellings(pa.array([given]), pa.array(known), "the id")
    assert many.get(given, given if given in known else None) == one
    return one


def test_an_id_stands_for_the_one_known_id_that_it_is_a_spelling_of():
    expected = {
        "17001": ["17001", "17001.0", " 17001\t", "017001", "17,001", "\ufeff17001", '="17001"', "+17001"],
        "0108": ["108", "108.00", "'0108"],
        "@ann": ["'@ann", "@ANN "],
        "'x": ["'x", "''x"],
        "sku-1": ["SKU-1", "Sku-1"],
        "B00X": ["b00x"],
        "85a": ["85a", "85a "],
        "é": ["e\u0301", "É"],
        "100000": ["1e+05"],
        "07": ["07"],
        "Mo Li": ["mo\xa0li"],
        None: ["1700", "170010", "17001.5", "sku-01", "sku1", "B0X", "ann", "e", "1e5", "'", " "],
    }
    for known, spellings in expected.items():
        assert [found_both_ways(given, KNOWN) for given in spellings] == [known] * len(spellings)


def test_case_counts_where_the_known_ids_show_that_it_does():
    assert found_both_ways("cD4", ["aB3", "Cd4"]) == "Cd4"
    assert found_both_ways("cD4", ["aB3", "Ab3", "Cd4"]) is None
    assert found_both_ways(" Cd4", ["aB3", "Ab3", "Cd4"]) == "Cd4"


def test_a_user_is_taken_for_one_in_another_case_only_if_all_have_the_same():
    for known, expected in (["ann", "bob"], {"Ann": "ann"}), (["ann", "Bob"], {}):
        assert respellings(pa.array(["Ann"]), pa.array(known), "the id", of_users=True) == expected
        assert Numbering(pa.array(known), "user").find("Ann") == (0 if expected else None)


@pytest.mark.parametrize(("given", "problem"), [("7", "'007' or '07'"), ("4.00638E+12", "lost digits")])
def test_an_id_that_could_be_several_is_refused(given, problem):
    with pytest.raises(dist_rec.DistRecError, match=problem):
        KnownIds(pa.array(KNOWN), KNOWN).find(given, "the id")
    with pytest.raises(dist_rec.DistRecError, match=problem):
        respellings(pa.array([given]), pa.array(KNOWN), "the id")


def test_two_spellings_in_the_rows_stay_apart_until_the_key_joins_them(tmp_path, capsys):
    data = write_csv(
        tmp_path / "a.csv", [{"user_id": "17", "item_id": "a"}, {"user_id": "017", "item_id": "b"}]
    )
    for key, users in ("false", {"17", "017"}), ("true", {"17"}):
        run("prepare", f"data={data}", f"out={tmp_path / key}", "vectors=none", f"numeric_ids={key}")
        assert {row["user_id"] for row in prepared_rows(tmp_path / key)} == users
        assert ("'017' and '17'" in capsys.readouterr().err) == (key == "false")


def test_a_log_that_is_partly_written_as_floats_is_the_same_log(tmp_path):
    def prepared(name, ending):
        rows = [
            {"user_id": f"{n % 7}{ending * (n % 2)}", "item_id": f"{n % 20}{ending * (n % 3 == 0)}"}
            | {"timestamp": 1_700_000_000 + n, "text": f"word{n}"}
            for n in range(160)
        ]
        data = write_csv(tmp_path / f"{name}.csv", rows)
        run("prepare", f"data={data}", f"out={tmp_path / name}", "vectors=none", "shard_rows=50")
        return tmp_path / name

    mixed = prepared("mixed", ".0")
    assert prepared_rows(mixed) == prepared_rows(prepared("plain", ""))
    found = dist_rec.fit("popular", mixed, out=tmp_path / "run").recommend_new([], k=99, deny=[17])
    assert set(found.table["item_id"].to_pylist()) == {str(n) for n in range(20)} - {"17"}


def test_ids_whose_decimals_count_stay_apart(tmp_path):
    items = {"1", "1.0", "1.1"}
    data = write_csv(tmp_path / "a.csv", [{"user_id": "u", "item_id": item} for item in sorted(items)])
    run("prepare", f"data={data}", f"out={tmp_path / 'data'}", "vectors=none")
    assert {row["item_id"] for row in prepared_rows(tmp_path / "data")} == items


def test_ids_that_all_end_in_a_zero_decimal_are_pointed_out(shop, capsys):
    run("prepare", f"data={shop.parent / 'rows.csv'}", "columns.user_id=Shopper", "vectors=none")
    assert "lists will name '1.0'" in capsys.readouterr().err


def test_an_export_knows_its_runs_headers_and_spellings(shop, tmp_path, capsys):
    (tmp_path / "users.csv").write_text("Shopper\n3\n")
    (tmp_path / "deny.json").write_text("[1, 2, 3, 4]")
    words = "export", f"run={shop}", f"users={tmp_path / 'users.csv'}", f"deny={tmp_path / 'deny.json'}"
    run(*words, f"out={tmp_path / 'top.parquet'}")
    said = capsys.readouterr().err
    assert "user_id from Shopper" in said
    assert "'3' is given and '3.0' is known" in said and "'1' is given and '001' is known" in said
    had = {row["sku"] for row in ROWS if row["Shopper"] == "3.0"}
    lists = exported_lists(tmp_path / "top.parquet")
    assert list(lists) == ["3.0"] and set(lists["3.0"]) == {f"00{item}" for item in range(5, 10)} - had


def test_the_api_matches_other_spellings(shop):
    model = dist_rec.load(shop)
    expected = model.recommend("3.0", deny=["001", "002"]).table.drop_columns("user_id")
    found = model.recommend(3, deny=[1, "2.0"])
    assert found.table.drop_columns("user_id") == expected and not found.unknown
    assert model.recommend_new([1, "2.0"]).table == model.recommend_new(["001", "002"]).table


def test_articles_keep_their_own_spelling(refused, tmp_path):
    ids = "0704.0010", "0704.0020", "0704.0025"
    words = article_folder(tmp_path / "in", ids, source=[704.001] * 2, target=[704.002, 704.0025])
    words += ("columns.article_id=[key,target]",)
    run("prepare", *words, f"out={tmp_path / 'out'}")
    counts = pq.read_table(tmp_path / "out/items.parquet").to_pylist()
    assert {row["article_id"]: row["all_positives"] for row in counts} == dict(
        zip(ids, (0, 1, 1), strict=True)
    )
    other = article_folder(tmp_path / "other", ids)
    assert "such as 'a', and the articles such as '0704.0010'" in refused("prepare", *other, words[-1])


def test_a_history_is_read_as_the_training_data_was(shop):
    model = dist_rec.load(shop)

    def scores(**columns):
        return model.recommend_new({"sku": ["001", "002"], **columns}).to_list()

    liked, mixed = scores(), scores(rating=[5, 1])
    assert liked != mixed
    assert scores(score=[5, 1]) == scores(rating=[True, False]) == mixed
    assert scores(rating=[5.0, float("nan")]) == scores(rating=pa.array([5.0, float("nan")])) == liked
    assert scores(label=["a", "b"], time=["noon", "night"]) == liked


def test_a_table_in_memory_may_mix_types():
    columns = {
        "user_id": [7, "a", 8.0, None],
        "note": [1.5, "x", {"a": 1}, float("nan")],
        "big": [10**25] * 4,
    }
    frame = pd.DataFrame(columns)
    for rows in columns, frame, frame.to_dict("records"):
        assert as_table(rows, "rows").to_pydict() == {
            "user_id": ["7", "a", "8", None],
            "note": ["1.5", "x", "{'a': 1}", None],
            "big": [str(10**25)] * 4,
        }
    assert frame["user_id"][0] == 7  # the caller's own is left alone
