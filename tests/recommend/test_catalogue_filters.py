"""No spelling of a value, and no second entry of an item, gets past `where`."""

import pytest

import dist_rec
from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.categories import is_slip
from tests.helpers import run, write_csv

ROWS = [{"user_id": f"u{user}", "item_id": item} for user in range(4) for item in "abcdef"]
COLUMNS = {
    "item_id": list("abcdef"),
    "kind": ["Alcohol", "Alcohol", "food", "food", "food", "food"],
    "name": ["Gin", "GIN.", "Ham", "Rye", "Egg", "Oat"],
    "unit": ["mW", "MW", "mW", "MW", "kg", "kg"],
    "tags": ["Adult|new", "new", "Adult|new", "new", "new", "new"],
    "zip": ["01234", "01234", "10115", "10115", "10115", "10115"],
    "adult": [True, True, False, False, False, False],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    entries = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
    return dist_rec.fit("popular", ROWS, items=entries, out=tmp_path_factory.mktemp("bar") / "run")


def passing(model, where, **keys):
    return "".join(
        sorted(model.recommend("u0", seen="keep", where=where, **keys).table["item_id"].to_pylist())
    )


@pytest.mark.filterwarnings("error:where")
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"kind.not": ["alcohol"]}, "cdef"),
        ({"kind": " ALCOHOL."}, "ab"),
        ({"name.not": "Gin"}, "cdef"),
        ({"name": "Gin"}, "ab"),
        ({"tags.not": "adult"}, "bdef"),
        ({"zip.not": 1234}, "cdef"),
        ({"unit": "mW"}, "ac"),
        ({"unit": "KG"}, "ef"),
        ({"unit.not": "mW"}, "ef"),
    ],
)
def test_a_value_matches_in_any_spelling(model, where, expected):
    assert passing(model, where) == expected


def test_a_value_of_not_that_no_item_has_is_named_and_a_slip_stops(model, refused):
    with pytest.warns(UserWarning, match="no item has the value 'recalled'"):
        assert passing(model, {"kind.not": "recalled"}) == "abcdef"
    with pytest.warns(UserWarning, match="no item has the value 'alcoholic'"):
        assert passing(model, {"kind.not": ["alcoholic", "alcohol"]}) == "cdef"
    with pytest.raises(DistRecError, match="'alcohl', and some have 'Alcohol'"):
        passing(model, {"kind.not": "alcohl"})
    with pytest.raises(DistRecError, match="'yes' is neither true nor false"):
        passing(model, {"adult.not": "yes"})
    with pytest.raises(DistRecError, match="'recalled'"):
        passing(model, {"kind.not": "recalled"}, unknown="fail")
    assert "'recalled'" in refused("export", f"run={model.path}", "where.kind.not=recalled", "unknown=fail")


def test_which_values_are_slips():
    slips = "alcohl alcohol,fokl folk,recall recalled,toy toys,battery batteries,tobacko tobacco,sci-fi scifi"
    assert all(is_slip(*pair.split()) and is_slip(*pair.split()[::-1]) for pair in slips.split(","))
    others = "inactive/active,beer/beef,xl/xxl,brand a/brand b,size 10/size 11,discounted/discontinued,a b/a"
    assert not any(is_slip(*pair.split("/")) for pair in others.split(","))
    grades = "xxxl/xxl,xxxs/xxxl,a+/a,c#/c"
    assert not any(is_slip(*pair.split("/")) for pair in grades.split(","))


def test_entries_may_differ_in_what_no_rule_depends_on(tmp_path):
    rows = [{"user_id": user, "item_id": item} for user in "uv" for item in "ab"]
    headers = "item_id", "Product Name", "image_url", "updated_at", "tags", "sizes", "brand_name"
    cells = [
        ("a", "Mug", "http://old/a", "2024-01-01", "red|new", '["S","M"]', "Acme"),
        ("a", "Tea mug", "http://new/a", "2024-01-02", "new|red", '["M", "S"]', "Acme"),
        ("b", "Pot", "http://new/b", "2024-01-02", "red|new", '["S"]', "Acme"),
    ]
    entries = [dict(zip(headers, row, strict=True)) for row in cells]
    data = write_csv(tmp_path / "rows.csv", rows)
    model = dist_rec.fit("popular", data, items=write_csv(tmp_path / "a.csv", entries), out=tmp_path / "run")
    found = model.recommend_new([], where={"tags": "new", "sizes": "M"}, show=["Product Name"])
    assert [(row["item_id"], row["Product Name"]) for row in found.to_list()] == [("a", "Tea mug")]
    for header, cell in ("tags", "red|recalled"), ("brand_name", "Other"):
        items = write_csv(tmp_path / f"{header}.csv", [*entries, entries[0] | {header: cell}])
        with pytest.raises(DistRecError, match=f"lists 'a' with {header}"):
            dist_rec.fit("popular", data, items=items, out=tmp_path / header)


def test_entries_that_contradict_each_other_stop_training_and_an_update(model):
    entries = [{"item_id": "a", "kind": "food"}, {"item_id": "a", "kind": "Alcohol"}]
    problem = "lists 'a' with kind 'Alcohol' and with 'food'"
    with pytest.raises(DistRecError, match=problem):
        dist_rec.fit("popular", ROWS, items=entries)
    with pytest.raises(DistRecError, match=problem):
        model.update(items=entries)
    with pytest.raises(DistRecError, match=problem):
        model.update(items=[entries[0] | {"item_id": "A"}, entries[1] | {"item_id": "'a"}])
    assert dist_rec.load(model.path).version == model.version


def test_entries_that_agree_fill_each_others_blanks(tmp_path):
    lines = ["item_id,title,status,price,brand", "a,Gin,,5,Acme", "a,Dry gin,,5.0,ACME", "a,,recalled,NA,"]
    (items := tmp_path / "items.csv").write_text("\n".join([*lines, "b,Ham,active,2,Acme"]))
    model = dist_rec.fit("popular", ROWS, items=items, out=tmp_path / "run")
    assert passing(model, {"status.not": "recalled"}) == "bcdef"
    assert passing(model, {"price": 5, "title": "Dry gin"}) == "a"


def test_a_column_in_which_an_articles_rows_disagree_is_left_out(tmp_path, capsys):
    rows = ["p,Stars,2020,no", "p,Stars,2020,yes", "q,Red stars,2021,no", "r,Red rain,2022,no"]
    (tmp_path / "articles.csv").write_text("\n".join(["article_id,title,year,retracted", *rows]))
    (tmp_path / "train.csv").write_text("query_id,article_id\np,q\nq,r\nr,p\n")
    run("prepare", f"data={tmp_path}", "vectors=none")
    said = capsys.readouterr().err
    assert (
        "catalogue: title (text), year (number)\n" in said
        and "'p' with retracted 'no' and with 'yes'" in said
    )


def test_an_update_keeps_the_catalogues_spellings_and_must_name_a_column(tmp_path):
    entries = [{"item_id": item, "kind": kind} for item, kind in zip("abcdef", COLUMNS["kind"], strict=True)]
    model = dist_rec.fit("popular", ROWS, items=entries, out=tmp_path / "run")
    with pytest.raises(DistRecError, match="no column type, so no entry would change"):
        model.update(items=[{"item_id": "c", "type": "Alcohol"}])
    model = model.update(items=[{"item_id": item, "kind": "ALCOHOL"} for item in "CDE"])
    found = model.recommend("u0", seen="keep", max_per={"kind": 1}, show="kind")
    assert sorted(found.table["kind"].to_pylist()) == ["Alcohol", "food"]
    assert passing(model, {"kind.not": "Alcohol"}) == "f"
