"""Whatever follows a training reads times as it did."""

from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec import DistRecError, fit, load
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests.commands.update.test_update_checks import log
from tests.helpers import prepared_users, run, write_csv

OLD = log(range(16))  # from 14 to 30 November 2023
NEW = log([19])  # on 3 and 4 December


def written(rows, **forms):
    moments = [datetime.fromtimestamp(row["timestamp"], UTC) for row in rows]
    return [
        {"user_id": row["user_id"], "item_id": row["item_id"]}
        | {header: moment.strftime(form) for header, form in forms.items()}
        for row, moment in zip(rows, moments, strict=True)
    ]


def month_first(rows):
    return written(rows, Placed="%m/%d/%Y", Time="%I:%M:%S %p")


@pytest.fixture
def model(tmp_path):
    fit("rp3beta", pa.Table.from_pylist(month_first(OLD)), out=str(tmp_path / "run"), vectors="none")
    return tmp_path / "run"


def test_an_update_and_histories_are_read_as_the_training_was(model, tmp_path, capsys):
    run("update", f"run={model}", f"data={write_csv(tmp_path / 'new.csv', month_first(NEW))}")
    assert Bundle.open(Location.of(model)).options["date_format"] == "%m/%d/%Y"
    loaded = load(model)
    history = [row | {"user_id": "new"} for row in month_first(NEW[:5])]
    expected = sorted(row["timestamp"] for row in NEW[:5])
    assert sorted(loaded._history_rows(history)[0].times) == expected
    with pytest.raises(DistRecError, match=r"'25/11/2023' does not fit .*; give Unix times or ISO dates"):
        loaded.recommend_new([{"item_id": NEW[0]["item_id"], "timestamp": "25/11/2023"}])
    histories = write_csv(tmp_path / "histories.csv", history)
    run("export", f"run={model}", f"histories={histories}", "k=10", f"out={tmp_path / 'lists.parquet'}")
    lists = pq.read_table(tmp_path / "lists.parquet")["item_id"].to_pylist()
    assert lists == loaded.recommend_new(history).table["item_id"].to_pylist()


def test_an_update_in_another_format_is_refused_with_a_key_that_works(model, tmp_path, refused):
    days = [
        row | {"Placed": new["timestamp"] / 86_400 + 25_569, "Time": ""}
        for row, new in zip(month_first(NEW), NEW, strict=True)
    ]
    data = f"data={write_csv(tmp_path / 'new.csv', days)}"
    assert "date_format=spreadsheet" in refused("update", f"run={model}", data)
    run("update", f"run={model}", data, "date_format=spreadsheet")


def test_the_dates_of_a_split_and_of_the_catalogue_follow_the_logs(tmp_path):
    rows = write_csv(tmp_path / "log.csv", written(OLD + NEW, day="%m/%d/%Y"))
    items = [{"item_id": OLD[0]["item_id"], "added": "01/02/2020", "sold": "31.01.2020", "size": "10-12-14"}]
    keys = f"data={rows}", f"items={write_csv(tmp_path / 'items.csv', items)}", "test_from=12/01/2023"
    run("prepare", *keys, "vectors=none", f"out={tmp_path / 'out'}")
    splits = prepared_users(tmp_path / "out")["splits"].combine_chunks().flatten().to_pylist()
    assert splits.count(2) == len(NEW)
    entry = pq.read_table(tmp_path / "out/catalogue.parquet").drop_null().to_pylist()[0]
    assert [str(entry[name]) for name in ("added", "sold", "size")] == [
        "2020-01-02",
        "2020-01-31",
        "10-12-14",
    ]
