"""A run that release f729663 began from raw files goes on, also where those are read otherwise today."""

import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec import DistRecError, load
from dist_rec.config import PrepareConfig
from dist_rec.data.demo.reviews_and_articles import demo_articles, demo_reviews
from dist_rec.data.prepare.sources import as_format_1, locate, prepare
from dist_rec.storage.storage import Location
from tests.helpers import manifest, metrics, run, write_csv

# What `prepare vectors=none` of that release gave each input below.
FINGERPRINTS = {
    "plain": "ce1170d66912",
    "articles": "2326ae47ee39",
    "decimal_ids": "3974d202e4a1",
    "likely_headers": "d6ccd98edc2c",
    "events": "ce1170d66912",
    "repeats": "1f96042f17e0",
    "year_9999": "e374ea025165",
}


def write_input(name, folder):
    rows = demo_reviews(users=12, albums_per_genre=2).to_pylist()
    if name == "articles":
        tables = {table: content.to_pylist() for table, content in demo_articles(articles=90).items()}
        first = tables["articles"][0]
        tables["articles"] += [first | {"title": "", "abstract": "galaxy " * 30}]
        (folder / name).mkdir()
        for table, content in tables.items():
            write_csv(folder / name / f"{table}.csv", [row | {"score": 0} for row in content])
        return folder / name
    if name == "decimal_ids":
        ids = pa.array([Decimal(int(row["user_id"][-2:])) for row in rows], pa.decimal256(76, 38))
        pq.write_table(pa.Table.from_pylist(rows).set_column(0, "user_id", ids), folder / "rows.parquet")
        return folder / "rows.parquet"
    if name == "likely_headers":
        headers = "user_id", "item_id", "score", "created_at", "comment"
        rows = [dict(zip(headers, row.values(), strict=True)) for row in rows]
    elif name == "events":
        rows = [
            row | {"event": ["view", "dislike", "buy"][n % 3], "weight": n % 4} for n, row in enumerate(rows)
        ]
    elif name == "repeats":
        rows += [row | {"rating": "", "timestamp": row["timestamp"] + 1} for row in rows[::3]]
    elif name == "year_9999":
        rows[0]["timestamp"] = 253_402_300_799
    return write_csv(folder / "rows.csv", rows)


def in_format_1(source, out=None):
    return prepare(as_format_1(locate(PrepareConfig(data=str(source), vectors="none"))), out)


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_raw_input_prepares_to_the_bytes_that_the_release_made_of_it(name, tmp_path):
    data = in_format_1(write_input(name, tmp_path), Location.of(tmp_path / "out"))
    assert (data.manifest["version"], data.manifest["fingerprint"]) == (1, FINGERPRINTS[name])


def test_a_run_goes_on_with_its_file_read_as_it_was(tmp_path, capsys, refused):
    source = write_input("events", tmp_path)
    old = in_format_1(source).folder
    words = "train", "autorec", "model.dim=4", "device=cpu"
    run(*words, f"data={old}", f"out={tmp_path / 'unbroken'}", "epochs=3")
    run(*words, f"data={old}", f"out={tmp_path / 'run'}", "epochs=1")
    old.delete()
    for epochs in 2, 3:
        run(*words, f"data={source}", f"out={tmp_path / 'run'}", f"epochs={epochs}")
        assert f"resuming after epoch {epochs - 1}" in capsys.readouterr().err
    assert metrics(tmp_path / "run")["test"] == metrics(tmp_path / "unbroken")["test"]

    assert "other data" in refused(*words, f"data={source}", f"out={tmp_path / 'run'}", "repeats=sum")
    write_input("repeats", tmp_path)
    assert "other data" in refused(*words, f"data={source}", f"out={tmp_path / 'run'}")
    run(*words, f"data={source}", f"out={tmp_path / 'new'}", "epochs=1")
    assert manifest(tmp_path / "new")["identity"]["data"].startswith("2-")


def test_a_model_of_format_1_explains_from_its_raw_file_or_from_that_prepared_again(tmp_path):
    source = write_input("plain", tmp_path)
    old = in_format_1(source, Location.of(tmp_path / "old")).folder
    small = "model.dim=4", "model.text_dim=4", "epochs=1", "device=cpu"
    run("train", "tafa_rank", f"data={old}", f"out={tmp_path / 'run'}", *small)
    model = load(tmp_path / "run", device="cpu")
    expected = model.explain("listener-0003", "jazz-01")
    shutil.rmtree(old.uri)
    for name, seed in ("again", 0), ("other", 1):
        words = "vectors=none", "split_by=random", f"split_seed={seed}"
        run("prepare", f"data={source}", f"out={tmp_path / name}", *words)
    assert manifest(tmp_path / "again")["version"] == 2
    for data in source, tmp_path / "again":
        assert model.explain("listener-0003", "jazz-01", data=data) == expected
    with pytest.raises(DistRecError, match="give data= its raw files"):
        model.explain("listener-0003", "jazz-01", data=tmp_path / "other")
