"""`export histories=`, against `recommend_new`."""

from collections import defaultdict

import pyarrow as pa
import pyarrow.csv
import pytest

import dist_rec
from dist_rec.commands.export import history_lists, job
from tests import event_logs
from tests.helpers import exported_lists, run

# The ids are those of the model's own users, whose stored rows must not be read.
VISITS = [
    *event_logs.orders(users=12, days=40, seed=1),
    {"user_id": "u3", "item_id": "unheard of", "timestamp": event_logs.START},
    {"user_id": "007", "item_id": "unheard of", "timestamp": event_logs.START},
]


@pytest.fixture(scope="module", params=["personal_top", "wrmf"])
def model(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("shop")
    return dist_rec.fit(request.param, event_logs.orders(users=40), out=out, device="cpu")


@pytest.mark.parametrize("seen", ["auto", "only"])
def test_each_history_gets_the_list_that_it_would_alone(model, seen, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(job, "PART_LISTS", 5)
    monkeypatch.setattr(history_lists, "_BLOCK_ROWS", 50)
    pyarrow.csv.write_csv(pa.Table.from_pylist(VISITS), tmp_path / "visits.csv")
    excluded = next(row["item_id"] for row in VISITS if row["user_id"] == "u1")
    (tmp_path / "exclude.csv").write_text(f"user_id,item_id\nu1,{excluded}\n")
    files = (
        f"histories={tmp_path}/visits.csv",
        f"exclude={tmp_path}/exclude.csv",
        f"out={tmp_path}/top.parquet",
    )
    run("export", f"run={model.path}", *files, "k=7", f"seen={seen}", "device=cpu")
    assert "'unheard of'" in capsys.readouterr().err
    histories = defaultdict(list)
    for row in VISITS:
        histories[row["user_id"]].append(row)
    exported = exported_lists(tmp_path / "top.parquet")
    assert ("007" in exported) == (seen == "auto")
    for user, rows in histories.items():
        alone = model.recommend_new(rows, 7, seen=seen, deny=[excluded] * (user == "u1"))
        assert exported.get(user, []) == alone.table["item_id"].to_pylist()


@pytest.mark.parametrize("model", ["personal_top"], indirect=True)
@pytest.mark.parametrize(
    ("content", "key", "words"),
    [
        ("user_id,item_id,split\na,dairy-staple-0,history\na,dairy-staple-1,test", "k=3", "several splits"),
        ("user_id,item_id\na,nothing", "k=3", "none of its 1 rows"),
        ("user_id,item_id\na,nothing\na,dairy-staple-0", "unknown=fail", "1 items are unknown"),
        ("user_id,item_id,timestamp\na,dairy-staple-0,1700000000\na,b,soon", "k=3", "data row 2: timestamp"),
        ("user_id,item_id\na,dairy-staple-0", "what=neighbours", "histories= does not go with"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused(model, content, key, words, tmp_path, refused):
    (file := tmp_path / "visits.csv").write_text(content)
    assert words in refused(
        "export", f"run={model.path}", f"histories={file}", key, f"out={tmp_path}/top.csv"
    )
