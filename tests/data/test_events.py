"""Events, weights, repeats and dates, from a file to prepared data."""

import math
import random
from collections import defaultdict
from datetime import date

import numpy as np
import pyarrow.parquet as pq
import pytest

from dist_rec import fit
from dist_rec.commands.command import model_command_config
from dist_rec.config import TrainConfig, UpdateConfig
from dist_rec.config.composition import compose_config
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, SPLITS, Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Prepared
from dist_rec.storage.storage import Location
from tests.helpers import ROOT, manifest, prepared_users, run, write_csv

DAY, START = 86_400, 1_704_067_200  # 2024-01-01
WEIGHTS = {"view": 1, "cart": 3, "like": 3, "purchase": 5, "dislike": -1, "": 1}
DATES = "valid_from=2024-01-21", "test_from=2024-01-26"


@pytest.fixture
def prepare(tmp_path):
    calls = iter(range(100))

    def call(rows, *words):
        out = tmp_path / f"out-{next(calls)}"
        run("prepare", f"data={write_csv(tmp_path / f'{out.name}.csv', rows)}", f"out={out}", *words)
        return out

    return call


def table(text, *columns):
    """Rows from lines of words, in which a dash is a blank cell."""
    lines = (["" if cell == "-" else cell for cell in line.split()] for line in text.strip().splitlines())
    return [dict(zip(("user_id", "item_id", *columns), line, strict=True)) for line in lines]


def random_log(seed, rows=400, users=8):
    rng = random.Random(seed)
    times = rng.sample(range(START, START + 30 * DAY, 600), rows)
    events = rng.choices(list(WEIGHTS), [12, 2, 1, 2, 1, 1], k=rows)
    return [
        {
            "user_id": f"u{rng.randrange(users)}",
            "item_id": f"i{rng.randrange(25)}",
            "event": event,
            "rating": "" if event else rng.randint(1, 5),
            "timestamp": time,
        }
        for event, time in zip(events, times, strict=True)
    ]


def histories(folder):
    return Histories.from_table(prepared_users(folder))


def pairs(folder, lists):
    """The user and item ids of some lists, which have one for each user."""
    users = prepared_users(folder)["user_id"].to_pylist()
    items = pq.read_table(folder / "items.parquet")["item_id"].to_pylist()
    return [(users[user], items[item]) for user, item in zip(lists.owners, lists.values, strict=True)]


def signed(folder, split="test"):
    """The weight of each pair as a model reads it, below 0 for a dislike."""
    users = histories(folder).through(split)
    found = dict(zip(pairs(folder, users.items), np.where(users.liked, 1, -1) * users.weights, strict=True))
    assert len(found) == len(users.weights)
    return found


def liked(row):
    return WEIGHTS[row["event"]] > 0 and (row["rating"] or 5) > 3


def plain_weight(rows, rule):
    """The definition of what one user's rows of one item add up to."""
    if verdicts := [row for row in rows if row["rating"] or row["event"] in ("like", "dislike")]:
        winner = max(verdicts, key=lambda row: row["timestamp"])
    else:
        winner = max(rows, key=lambda row: (WEIGHTS[row["event"]], row["timestamp"]))
    # A row's total covers the repeats up to the end of its own split.
    counted = [row for row in rows if liked(row) == liked(winner) and split_of(row) <= split_of(winner)]
    weights = [abs(WEIGHTS[row["event"]]) for row in counted]
    totals = {"sum": sum(weights), "log": max(weights) * (1 + math.log(sum(weights) / max(weights)))}
    return totals.get(rule, max(weights)) * (1 if liked(winner) else -1)


def split_of(row):
    return (row["timestamp"] >= START + 20 * DAY) + (row["timestamp"] >= START + 25 * DAY)


def test_a_row_keeps_its_values_and_a_missing_one_is_null(prepare):
    rows = table(
        "u a 4.5 1700000000.5 Add_To_Cart 2 \n u b - - - -", "rating", "timestamp", "event", "weight"
    )
    out = prepare([row | {"split": "train"} for row in rows] + [rows[0] | {"user_id": "v", "split": "valid"}])
    user = pq.read_table(out / "users").to_pylist()[0]
    assert {name: user[name] for name in ("times", "ratings", "weights", "events")} == {
        "times": [None, 1700000000.5],
        "ratings": [None, 4.5],
        "weights": [1, 6],
        "events": [None, 0],
    }
    assert (manifest(out)["version"], manifest(out)["events"]) == (3, [{"name": "addtocart", "weight": 3}])
    users = histories(out)
    assert np.isnan([users.times[0], users.ratings[0]]).all() and users.events[0] == -1


def test_format_1_reads_as_undated_rows_of_weight_1():
    data = Prepared.open(Location.of(ROOT / "tests/fixtures/v1/reviews"))
    users = Histories.from_table(next(data.shards("users").read(HISTORY_COLUMNS)))
    assert np.isnan(users.times).all() and np.isnan(users.ratings).all()
    assert users.weights.tolist() == [1] * len(users.liked) and users.through("test") is users


def test_a_weaker_or_unrated_row_never_replaces_a_verdict(prepare):
    text = """
        u rated 1 1 -
        u rated - 2 -
        u bought - 1 purchase
        u bought - 2 view
        u returned - 1 purchase
        u returned - 2 dislike
        u returned - 3 view
        u forgiven - 1 dislike
        u forgiven - 2 like
        u praised - 1 purchase
        u praised 5 2 -
        u shown - 1 impression"""
    found = signed(prepare(table(text, "rating", "timestamp", "event")))
    expected = {"rated": -1, "bought": 5, "returned": -1, "forgiven": 3, "praised": 5}
    assert {item: weight for (_, item), weight in found.items()} == expected


@pytest.mark.parametrize("rule", ["strongest", "sum", "log", "keep"])
def test_each_split_reads_the_log_as_it_stood_at_its_end(prepare, rule):
    log = random_log(len(rule))
    out = prepare(log, f"repeats={rule}", *DATES)
    users, known = histories(out), set()
    for split, code in SPLITS.items():
        by_pair = defaultdict(list)
        for row in log:
            if split_of(row) <= code:
                by_pair[row["user_id"], row["item_id"]].append(row)
        expected = {pair: plain_weight(rows, rule) for pair, rows in by_pair.items()}
        assert signed(out, split) == pytest.approx(expected)
        assert sorted(pairs(out, users.before(split))) == sorted(known)
        wanted = sorted(pair for pair, weight in expected.items() if weight > 0 and pair not in known)
        assert sorted(pairs(out, Targets().wanted(users, split))) == wanted
        liked_now = {(row["user_id"], row["item_id"]) for row in log if split_of(row) == code and liked(row)}
        assert manifest(out)["positives"][split] == sum(expected[pair] > 0 for pair in liked_now) > 0
        known = set(expected)
    assert sorted(users.through("test", repeats=True).times) == sorted(row["timestamp"] for row in log)


def test_neither_the_order_of_the_rows_nor_equal_times_change_the_data(prepare):
    log = [row | {"timestamp": row["timestamp"] // (9 * DAY) * 9 * DAY} for row in random_log(0)]
    one, other = (prepare(rows, "repeats=sum", "split_by=time") for rows in (log, log[::-1]))
    assert manifest(one)["fingerprint"] == manifest(other)["fingerprint"]


def test_with_repeats_leave_last_out_and_k_core_count_different_items(prepare):
    text = "u a 1 \n u b 2 \n u a 3 \n u c 4 \n u b 5 \n u d 6 \n u a 7 \n v a 1 \n v a 2 \n v a 3 \n v b 4"
    rows = table(text, "timestamp")
    out = prepare(rows, "repeats=keep", "split_by=leave_last_out")
    users = histories(out)
    by_user = sorted(users.items.with_values(users.splits)[n].tolist() for n in range(2))
    assert by_user == [[0, 0, 0, 0], [0, 0, 0, 1, 1, 2, 2]]
    assert [pairs(out, Targets().wanted(users, split)) for split in ("valid", "test")] == [
        [("u", "c")],
        [("u", "d")],
    ]
    core = prepare(rows + table("w a 1 \n w a 2", "timestamp"), "repeats=keep", "k_core=2")
    assert set(signed(core)) == {(user, item) for user in "uv" for item in "ab"}


def test_every_use_prints_the_weights(prepare, capsys):
    rows = table("u a view \n u b Purchase \n u c zap \n u d 4 \n u e cart", "EVENT_TYPE")
    out = prepare(rows, "events={purchase:9,4:-2,by:1,zap:2}", "events.cart=0")
    assert signed(out) == {("u", "a"): 1, ("u", "b"): 9, ("u", "c"): 2, ("u", "d"): -2}
    capsys.readouterr()
    run("prepare", f"data={out}")
    said = capsys.readouterr().err
    assert "event weights: 4 -2, cart 0, purchase 9, view 1, zap 2" in said
    assert "events= names by, which the data does not have" in said


def test_merged_repeats_are_not_reported_as_a_loss(prepare, capsys):
    prepare(random_log(0, rows=900), "split_by=random")
    said = capsys.readouterr().err
    assert "stored: repeats" in said and "warning" not in said


def test_a_weight_column_that_holds_something_else_is_passed_over_unless_it_is_named(
    prepare, capsys, refused, tmp_path
):
    rows = table("u a 2 \n u b 1.2kg", "weight")
    assert set(signed(prepare(rows)).values()) == {1}
    assert "the header 'weight' is not read" in capsys.readouterr().err
    source = write_csv(tmp_path / "named.csv", rows)
    assert "weight '1.2kg' is not a number" in refused("prepare", f"data={source}", "columns.weight=weight")


def test_the_manifest_records_the_dates_and_test_from_alone_validates_on_the_latest(prepare):
    log = random_log(1)
    out = prepare(log, "repeats=keep", "test_from=2024-01-26T01:00+01:00")
    users, recorded = histories(out), manifest(out)
    train, valid, test = (users.times[users.splits == code] for code in range(3))
    assert train.max() < valid.min() and valid.max() < START + 25 * DAY <= test.min()
    assert len(valid) == pytest.approx(len(train) / 9, abs=2)
    assert recorded["options"]["test_from"] == "2024-01-26T01:00+01:00" and recorded["test_rows_are_later"]
    assert recorded["split_dates"]["test"][0] == f"{np.datetime64(int(test.min()), 's')}+00:00"


def test_what_is_popular_now_follows_time_and_weight(tmp_path):
    rows = [
        {"user_id": n, "item_id": "classic", "event": "purchase", "timestamp": START + n} for n in range(60)
    ]
    for item, event, users in ("viewed", "view", 5), ("bought", "purchase", 3):
        rows += [
            rows[n] | {"item_id": item, "event": event, "timestamp": START + 9 * DAY} for n in range(users)
        ]
    model = fit("popular", rows[::-1], out=tmp_path, valid_from=date(2024, 1, 5), events={"view": 2})
    assert [row["item_id"] for row in model.recommend("stranger").to_list()] == [
        "bought",
        "viewed",
        "classic",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("events={view:lots}", "events.view=lots: must be a number"),
        ("events={view:0}", "has the weight 0"),
        ("events={viiew:2}", "names viiew, which the data lacks, and not view"),
        ("events={view:2} columns.event=null", "the data has no events"),
        ("events={view:-1}", "every training row is a dislike"),
        ("valid_from=last_week", "must be a date such as"),
        ("valid_from=2024-02-01 test_from=2024-01-01", "must be before test_from"),
        ("test_from=2024-01-02 split_by=random", "contradicts split_by=random"),
        ("test_from=2025-01-01", "leaves no test rows; the times run from 2024-01-01T00:00:00+00:00 to"),
        ("valid_from=2023-01-01", "leaves no training rows"),
        ("valid_from=2024-01-02 columns.timestamp=null", "needs a timestamp column"),
    ],
)
def test_bad_keys_are_refused(refused, tmp_path, words, message):
    source = write_csv(
        tmp_path / "log.csv", table("u a view 2024-01-01 \n u b view 2024-01-03", "event", "date")
    )
    assert message in refused("prepare", f"data={source}", *words.split())


@pytest.mark.parametrize(
    "words",
    [
        ["events={gefällt mir:3,购买:5,cart/add!:2}"],
        ["events={'gefällt mir': 3, \"购买\": 5}", "events.cart/add!=2"],
    ],
)
def test_an_events_name_may_hold_any_character(words):
    expected = {"gefällt mir": 3, "购买": 5, "cart/add!": 2}
    assert model_command_config(TrainConfig, ["ease", *words]).events == expected
    assert compose_config(UpdateConfig, words).events == expected


def test_a_word_that_cannot_be_parsed_is_named(refused):
    assert "write it as events={view:1" in refused("prepare", "events=view")
    assert "cannot read models=[ease,é]; put double quotes" in refused("compare", "models=[ease,é]")
