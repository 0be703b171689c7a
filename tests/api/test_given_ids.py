"""Rules hold however their ids are spelled, and an id that is unknown is named."""

import csv
import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec.core.errors import DistRecError
from tests.helpers import exported_lists, run, snapshot

ITEMS = ["17001", "0042", "@home", "-x", "SKU-9", "plain", "07", "007"]
USERS = ["100", "0200", "@ann", "bob"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    rows = [{"user_id": user, "item_id": "plain"} for user in USERS]
    rows += [{"user_id": f"other{n}", "item_id": item} for n in range(3) for item in ITEMS]
    return dist_rec.fit("popular", rows, out=tmp_path_factory.mktemp("ids") / "run", device="cpu")


@pytest.fixture
def words(model, tmp_path):
    """The words of an export, with a CSV file for each key that is given its text."""

    def of(**files):
        for key, text in files.items():
            (tmp_path / f"{key}.csv").write_text(text)
        given = [f"{key}={tmp_path / key}.csv" for key in files]
        return "export", f"run={model.path}", "device=cpu", f"out={tmp_path / 'top.parquet'}", *given

    return of


def items(results):
    return set(results.table["item_id"].to_pylist())


def test_files_of_rules_hold_in_other_spellings(words, tmp_path):
    files = {
        "users": "user_id\n100.0\n200\n",
        "allow": "item_id\n17001.0\n42\nsku-9\n'@home\n",
        "deny": "item_id\n017001\n",
        "exclude": "user_id,item_id\n200.0,42.0\n",
    }
    run(*words(**files), "unknown=fail")
    found = {user: set(listed) for user, listed in exported_lists(tmp_path / "top.parquet").items()}
    assert found == {"100": {"0042", "SKU-9", "@home"}, "0200": {"SKU-9", "@home"}}


def test_calls_hold_in_other_spellings(model):
    rules = {"allow": ["17001.0", 42, "sku-9", "'@home"], "deny": [17001.0], "unknown": "fail"}
    assert items(model.recommend(200, exclude={"200.0": ["42 "]}, **rules)) == {"SKU-9", "@home"}
    assert items(model.recommend_new(["SKU-9 "], **rules)) == {"0042", "@home"}
    assert "0042" not in items(model.recommend("300", exclude={"300.0": [42]}))  # a user who is unknown


def test_our_own_csv_is_understood_as_exclusions(model, words, tmp_path):
    run("export", f"run={model.path}", f"out={tmp_path / 'sent.csv'}", "device=cpu")
    assert '"\'@ann","\'@home"' in (tmp_path / "sent.csv").read_text()
    run(*words(), f"exclude={tmp_path / 'sent.csv'}", "unknown=fail")
    assert exported_lists(tmp_path / "top.parquet") == {}


def test_an_id_that_could_be_two_items_stops(model, words, refused):
    assert "deny.csv: the item_id '7' could be '007' or '07'" in refused(*words(deny="item_id\n7\n"))
    with pytest.raises(DistRecError, match="'7' could be '007' or '07'"):
        model.recommend("bob", deny=[7])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("allow", "item_id\n42\nghost\n", ["42", "ghost"]),
        ("deny", "item_id\n42\nghost\n", ["42", "ghost"]),
        ("exclude", "user_id,item_id\nbob,ghost\n", {"bob": ["ghost"]}),
        ("exclude", "user_id,item_id\nghost,42\n", {"ghost": ["42"]}),
    ],
)
def test_an_unknown_id_in_a_rule_is_named_or_fails(model, words, refused, capsys, key, text, value):
    run(*words(**{key: text}))
    assert "unknown, such as 'ghost'" in capsys.readouterr().err
    assert "such as 'ghost', and unknown=fail" in refused(*words(**{key: text}), "unknown=fail")
    assert model.recommend("bob", **{key: value}).unknown == ["ghost"]
    with pytest.raises(DistRecError, match=f"{key}: .* such as 'ghost'"):
        model.recommend("bob", unknown="fail", **{key: value})


def test_every_call_of_an_article_model_names_the_unknown_ids_of_its_rules(trained_polar, article_folder):
    title = " ".join(pq.read_table(article_folder / "articles.parquet")["title"].to_pylist()[:3])
    model = dist_rec.load(trained_polar, device="cpu")
    for call, asked in [
        (model.related, ["ASTRONOMY-000", "astronomy-000"]),
        (model.related_to_text, title),
        (model.feed, ["astronomy-000"]),
        (model.similar_articles, "astronomy-000"),
    ]:
        found = call(asked, allow=["Genetics-003", "climate-012", "ghost"], deny=["CLIMATE-012", "phantom"])
        assert found.table.to_pylist()[0].get("neighbour_id", "genetics-003") == "genetics-003"
        assert len(found) == 1 and found.unknown == ["ghost", "phantom"]
        with pytest.raises(DistRecError, match="'phantom'"):
            call(asked, deny=["phantom"], unknown="fail")


def test_an_export_replaces_its_own_file_and_no_other_with_the_same_columns(model, store, refused):
    words = "export", f"run={model.path}", "device=cpu"
    for name in "top.csv", "top.jsonl", "top.parquet":
        for k in 1, 2:
            run(*words, f"out={store / name}", f"k={k}")
    ours = (store / "top.parquet").read_bytes()
    table = pq.read_table(pa.BufferReader(ours))
    assert max(table["rank"].to_pylist()) == 2
    theirs = {
        name: pa.BufferOutputStream() for name in ("top.csv", "other.csv", "other.parquet", "other.jsonl")
    }
    pyarrow.csv.write_csv(table[:3], theirs["top.csv"])  # in the place of ours
    pyarrow.csv.write_csv(table, theirs["other.csv"])
    pq.write_table(table, theirs["other.parquet"])
    theirs["other.jsonl"].write(json.dumps(table.to_pylist()[0], separators=(",", ":")).encode())
    for name, content in theirs.items():
        (store / name).write_bytes(content.getvalue().to_pybytes())
    before = snapshot(store.uri)
    for name in theirs:
        assert "is not an export" in refused(*words, f"out={store / name}")
    assert snapshot(store.uri) == before


def test_an_export_that_fails_while_it_replaces_its_file_can_be_run_again(model, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is gone")

    words = "export", f"run={model.path}", "device=cpu", f"out={tmp_path / 'top.csv'}"
    run(*words, "k=1")
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr("dist_rec.storage.steps.Steps.publish", fail)
        run(*words, "k=2")
    run(*words, "k=3")
    assert max(row["rank"] for row in csv.DictReader((tmp_path / "top.csv").open())) == "3"


def test_an_evaluation_replaces_its_own_file_and_no_other_tools_scores(model, tmp_path, refused):
    words = "evaluate", f"run={model.path}", "device=cpu", f"out={tmp_path / 'scores.json'}"
    for split in "valid", "test":
        run(*words, f"split={split}")
    (tmp_path / "scores.json").write_text('{"test": {"accuracy": 0.9}}')
    assert "was not written by evaluate" in refused(*words)


def test_requests_hold_in_other_spellings(model):
    pytest.importorskip("uvicorn")
    from tests.serving import server

    body = {"user_id": "200.0", "allow": ["17001.0", 42, "ghost"], "deny": ["017001"]}
    with server(model.path) as client:
        answer = client.post("/v1/recommend", json=body).json()
        assert [row["item_id"] for row in answer["items"]] == ["0042"] and answer["unknown"] == ["ghost"]
        for change in {"unknown": "fail"}, {"deny": [7]}:
            assert client.post("/v1/recommend", json=body | change).status_code == 400
