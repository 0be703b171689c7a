"""`prepare` in several partitions, against one. The logs are generated."""

import math
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.data.interactions.prepare import plan, reading
from dist_rec.data.prepare import partitions, quantiles
from dist_rec.data.prepare.partitions import over_partitions
from dist_rec.data.prepare.quantiles import Ranking
from dist_rec.storage.blocks import look_up, write_blocks
from dist_rec.storage.steps import ThisProcess, steps_towards
from dist_rec.storage.storage import Location
from tests.helpers import manifest, run, snapshot, write_csv

START = 1_704_067_200
DAY = 86_400


def shop():
    """Every oddity that is found across users: guests, floats, a day exported twice, rare items and a bot."""
    rng = random.Random(0)
    rows = []
    for order in range(500):
        user = rng.choice([f"{rng.randrange(120)}", f"{rng.randrange(120)}.0", "NULL", ""][: 2 + order % 3])
        cells = {"user_id": user, "anonymous_id": f"v{order % 17}" if order % 2 else ""}
        cells |= {"timestamp": START + rng.randrange(12) * DAY, "order_id": order if order % 9 else 0}
        cells["status"] = rng.choice(["paid", "paid", "paid", "cancelled"])
        for _ in range(rng.randint(1, 3)):
            rows.append(
                cells | {"item_id": f"i{int(300 ** rng.random())}", "weight": rng.choice([1, 2, 900])}
            )
    rows += [row for row in rows if START + 3 * DAY <= row["timestamp"] <= START + 8 * DAY]
    bot = {"user_id": "7", "status": "paid", "order_id": ""}
    return rows + [rows[0] | bot | {"item_id": f"i{n}", "timestamp": START + 12 * DAY + n} for n in range(60)]


def reviews():
    rng = random.Random(1)
    words = "crisp mellow salty smoky tangy sweet bitter fresh".split()  # noqa: SIM905
    return [
        {
            "user_id": f"u{rng.randrange(150)}",
            "item_id": rng.randrange(200),
            "text": " ".join(rng.sample(words, 4)),
        }
        for _ in range(500)
    ] + [{"user_id": "u1", "item_id": "007", "text": ""}]


@pytest.fixture
def in_partitions(monkeypatch):
    monkeypatch.setattr("dist_rec.core.console._LOG_EVERY_SECONDS", math.inf)

    def switch(parts):
        monkeypatch.setattr(plan, "partition_count", lambda rows: parts)
        monkeypatch.setattr(quantiles, "_MARKS", 8)
        monkeypatch.setattr("dist_rec.storage.scratch._SORTED_ROWS", 50)
        monkeypatch.setattr("dist_rec.data.read.tables._BLOCK_ROWS", 400)
        monkeypatch.setattr(reading, "_CHUNK_BYTES", 1)
        monkeypatch.setattr(reading, "_HUGE_BYTES", 1)

    return switch


@pytest.mark.parametrize(
    ("log", "words"), [(shop, ["k_core=2", "repeats=sum"]), (reviews, ["split_by=random"])]
)
def test_many_partitions_give_the_files_and_messages_of_one(log, words, in_partitions, tmp_path, capsys):
    def prepare(name):
        run("prepare", f"data={file}", f"out={tmp_path / name}", "shard_rows=150", "vectors=none", *words)
        return snapshot(tmp_path / name), capsys.readouterr().err

    file = write_csv(tmp_path / "log.csv", log())
    whole = prepare("whole")
    in_partitions(3 if log is shop else 2)
    assert prepare("parts") == whole
    signs = (
        ["without the .0", "placeholder", "exported twice", "2-core"] if log is shop else ["moved", "'007'"]
    )
    assert all(sign in whole[1] for sign in signs)


def test_many_partitions_see_that_the_items_number_the_lines(in_partitions, tmp_path, refused):
    rows = [
        {"user_id": n // 3, "order_id": n // 3, "item_id": n % 3 + 1, "sku": f"s{n % 7}"} for n in range(90)
    ]
    words = "prepare", f"data={write_csv(tmp_path / 'log.csv', rows)}", f"out={tmp_path / 'out'}"
    message = refused(*words)
    in_partitions(2)
    assert refused(*words) == message and "counts up anew" in message


def test_a_huge_parquet_file_is_read_in_pieces_and_a_bad_row_keeps_its_number(tmp_path, monkeypatch, refused):
    def prepare(name, last_rating):
        rows = [row | {"rating": "5"} for row in reviews()[:499]] + [reviews()[0] | {"rating": last_rating}]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet", row_group_size=70)
        return "prepare", f"data={tmp_path / 'log.parquet'}", f"out={tmp_path / name}", "vectors=none"

    run(*prepare("whole", "4"))
    monkeypatch.setattr(reading, "_HUGE_BYTES", 1)
    monkeypatch.setattr("dist_rec.data.read.files._GROUP_BYTES", 1)
    monkeypatch.setattr(reading, "_PIECE_BYTES", (tmp_path / "log.parquet").stat().st_size // 3 + 1)
    assert len(reading._groups([Location.of(tmp_path / "log.parquet")])) == 3
    run(*prepare("pieces", "4"))
    assert manifest(tmp_path / "pieces") | {"key": 0} == manifest(tmp_path / "whole") | {"key": 0}
    assert "log.parquet, data row 500: rating 'good'" in refused(*prepare("bad", "good"))


VALUES = np.random.default_rng(0).zipf(1.3, 900).astype(float)


def load_values(work, part):
    work.append("numbers", pa.table({"value": np.split(VALUES, [700, 700])[part]}))


def test_quantiles_are_exact_and_a_rerun_does_only_the_lost_piece(tmp_path, monkeypatch):
    places = [0, 1, 250, 450, 720, 898, 899]
    pieces = []

    def program(rows):
        rows.run("UPDATE numbers SET value = -value")
        return Ranking(rows, "SELECT value FROM numbers").at(*places)

    def failing_once(self, part, resources, real=partitions._Round.__call__):
        pieces.append(part)
        if len(pieces) == 5:
            raise Interrupted("the worker is lost")
        real(self, part, resources)

    def attempt():
        with steps_towards(Location.of(tmp_path / "out"), "key", ThisProcess(threads=1)) as steps:
            return over_partitions(steps, "ranking", 3, load_values, program)

    monkeypatch.setattr(quantiles, "_MARKS", 8)
    monkeypatch.setattr(partitions._Round, "__call__", failing_once)
    with pytest.raises(Interrupted):
        attempt()
    assert attempt() == np.sort(-VALUES)[places].tolist()
    assert pieces == [0, 1, 2, 0, 1, 1, 2]


def test_blocks_give_the_rows_of_some_keys_or_say_that_they_are_damaged(tmp_path):
    keys = np.sort(np.random.default_rng(0).integers(5, 400, 1000))
    table = pa.table(
        {"name": [f"row {n}" for n in range(1000)], "parts": [[n] * (n % 3) for n in range(1000)]}
    )
    file = Location.of(tmp_path / "table.blocks")
    write_blocks(file, table, keys, np.searchsorted(keys, keys) // 30)
    for wanted in [], [0], [399, 5, 77, 500], range(400):
        found = look_up(file, np.array(wanted), ["parts", "name"])
        assert found.equals(table.filter(np.isin(keys, wanted)).select(["parts", "name"]))
    content = bytearray(file.read_bytes())
    middle = content.index(b"\x28\xb5\x2f\xfd", len(content) // 2)  # where a compressed block begins
    content[middle + 20] ^= 1
    file.write_bytes(bytes(content))
    with pytest.raises(DistRecError, match=r"table\.blocks: a block of it is damaged"):
        look_up(file, np.arange(400), ["name"])
