"""Raw reviews to prepared data."""

import gzip
import json
import random
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec.data.demo.reviews_and_articles import demo_reviews
from tests.data.test_events import signed
from tests.helpers import manifest, prepared_rows, run, run_process, snapshot, write_csv


@pytest.fixture(scope="module")
def rows():
    rows = demo_reviews(users=25, albums_per_genre=4).to_pylist()
    rows[0]["text"] = 'Line one,\nthen "quoted" swing; café'
    return rows


@pytest.fixture
def prepare(tmp_path):
    """Prepare rows, or a path, and return the folder."""
    calls = iter(range(100))

    def call(source, *words):
        out = tmp_path / f"out-{next(calls)}"
        if isinstance(source, list):
            source = write_csv(tmp_path / f"{out.name}.csv", source)
        run("prepare", f"data={source}", f"out={out}", "vector_dim=4", *words)
        return out

    return call


def renamed(rows, *names):
    return [dict(zip(names, row.values(), strict=True)) for row in rows]


def write_lines(path, rows):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def pairs(folder, column):
    return {(row["user_id"], row["item_id"]): row[column] for row in prepared_rows(folder)}


def test_every_format_and_naming_prepares_to_the_same_content(rows, prepare, tmp_path):
    amazon = renamed(rows, "reviewerID", "asin", "overall", "unixReviewTime", "reviewText")
    amazon_2023 = [
        {**row, "asin": "a variant", "timestamp": row["timestamp"] * 1000}
        for row in renamed(rows, "user_id", "parent_asin", "rating", "timestamp", "text")
    ]
    yelp = [
        {**row, "date": str(pa.scalar(row["date"], pa.timestamp("s")))}
        for row in renamed(rows, "user_id", "business_id", "stars", "date", "text")
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "plain.parquet")
    (tmp_path / "packed.csv.gz").write_bytes(
        gzip.compress(write_csv(tmp_path / "a.csv", amazon).read_bytes())
    )
    folder = tmp_path / "my reviews, 2024 [é]"
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    write_lines(folder / "a.jsonl", rows[100:][::-1])
    write_csv(folder / "b.csv", rows[:100], delimiter="\t")
    (tmp_path / "parts").mkdir()
    for part in range(3):
        write_csv(tmp_path / "parts" / f"{part}.csv", rows[part::3])
    sources = [
        tmp_path / "plain.parquet",
        tmp_path / "packed.csv.gz",
        write_lines(tmp_path / "amazon.json.gz", amazon),
        write_lines(tmp_path / "amazon.jsonl", amazon_2023),
        write_lines(tmp_path / "review.json", yelp),
        folder,
        tmp_path / "parts" / "*.csv",
    ]
    expected = manifest(prepare(rows))["fingerprint"]
    assert {source.name: manifest(prepare(source))["fingerprint"] for source in sources} == {
        source.name: expected for source in sources
    }


def test_another_process_with_another_hash_seed_writes_the_same_bytes(rows, prepare, tmp_path, monkeypatch):
    source = write_csv(tmp_path / "rows.csv", rows)
    monkeypatch.setenv("PYTHONHASHSEED", "123")
    assert (
        run_process("prepare", f"data={source}", f"out={tmp_path / 'other'}", "vector_dim=4").returncode == 0
    )
    assert snapshot(tmp_path / "other") == snapshot(prepare(source))


def test_shards_do_not_change_the_rows(rows, prepare):
    many = prepare(rows, "shard_rows=40")
    assert len(manifest(many)["shards"]["users"]) > 5
    assert prepared_rows(many) == prepared_rows(prepare(rows))


def test_ids_stay_as_they_were_written(prepare):
    ids = ["007", "7", "NA", "null", "1e5", "9007199254740992", "9007199254740993"]
    found = pairs(prepare([{"user_id": name, "item_id": name} for name in ids]), "liked")
    assert found == {(name, name): True for name in ids}


def test_the_threshold_is_exclusive_and_an_unrated_row_is_positive(prepare):
    rows = [{"user_id": "u", "item_id": str(n), "rating": r} for n, r in enumerate([3, 3.5, 4, ""])]
    assert list(dict(sorted(pairs(prepare(rows), "liked").items())).values()) == [False, True, True, True]
    stricter = pairs(prepare(rows, "positive_above=3.5"), "liked")
    assert list(dict(sorted(stricter.items())).values()) == [False, False, True, True]


def test_a_repeated_pair_keeps_every_row_and_its_latest_stands_in_each_split(prepare, capsys):
    columns = "user_id", "item_id", "rating", "timestamp", "split"
    table = [("u", "a", 5, 1, "train"), ("u", "a", 1, 2, "train"), ("u", "b", 5, 1, "train")]
    table += [("u", "b", 1, 9, "test"), ("u", "c", 5, 3, "valid"), ("", "c", 5, 3, "train")]
    out = prepare([dict(zip(columns, row, strict=True)) for row in table])
    assert [(row["item_id"], row["liked"], row["split"]) for row in prepared_rows(out)] == [
        ("a", True, "train"),
        ("b", True, "train"),
        ("a", False, "train"),
        ("c", True, "valid"),
        ("b", False, "test"),
    ]
    printed = " ".join(capsys.readouterr().err.split())
    assert "no user or item id 1 " in printed and "stored: repeats of a user and item 1" in printed
    assert "rows kept 5" in printed
    assert signed(out, "train") == {("u", "a"): -1, ("u", "b"): 1}
    assert signed(out) == {("u", "a"): -1, ("u", "b"): -1, ("u", "c"): 1}


@pytest.mark.parametrize("seed", range(3))
def test_k_core_is_the_fixed_point_of_dropping_rare_users_and_items(prepare, seed):
    rng = random.Random(seed)
    given = {(f"u{rng.randrange(40)}", f"i{rng.randrange(40)}") for _ in range(170)}
    core = given
    for _ in given:
        counts = Counter(name for pair in core for name in pair)
        core = {pair for pair in core if min(map(counts.get, pair)) >= 3}
    assert 0 < len(core) < len(given)
    assert set(pairs(prepare([{"user_id": u, "item_id": i} for u, i in given], "k_core=3"), "liked")) == core


def test_a_random_split_is_80_10_10_and_holds_out_nothing_unseen(rows, prepare):
    loners = [{**rows[0], "user_id": f"new{n}", "item_id": f"new{n}"} for n in range(20)]
    out = prepare(rows + loners, "split_by=random")
    splits, moved = pairs(out, "split"), manifest(out)["report"]["moved to train: user or item unseen there"]
    known = {name for pair, split in splits.items() if split == "train" for name in pair}
    assert moved > 0 and all(set(pair) <= known for pair in splits)
    assert Counter(splits.values())["train"] - moved == len(splits) * 8 // 10
    assert pairs(prepare(rows + loners, "split_by=random", "split_seed=1"), "split") != splits


def test_a_time_split_puts_the_future_after_the_past(rows, prepare):
    splits = pairs(prepare(rows, "split_by=time"), "split")
    in_time = [
        splits[row["user_id"], row["item_id"]] for row in sorted(rows, key=lambda row: row["timestamp"])
    ]
    first, second = len(rows) * 8 // 10, len(rows) * 9 // 10
    assert in_time == ["train"] * first + ["valid"] * (second - first) + ["test"] * (len(rows) - second)


def test_leave_last_out_holds_out_each_users_two_latest_rows(rows, prepare):
    rows = rows + [{**row, "user_id": "brief"} for row in rows[:2]]
    splits, by_user = pairs(prepare(rows, "split_by=leave_last_out"), "split"), defaultdict(list)
    for row in sorted(rows, key=lambda row: row["timestamp"]):
        by_user[row["user_id"]].append(splits[row["user_id"], row["item_id"]])
    assert by_user.pop("brief") == ["train", "train"]
    assert all(seen == ["train"] * (len(seen) - 2) + ["valid", "test"] for seen in by_user.values())


def test_a_split_column_is_obeyed_and_validation_is_added_where_it_has_none(rows, prepare):
    given = [{**row, "split": ["train", "Train", "valid", "test"][n % 4]} for n, row in enumerate(rows)]
    assert pairs(prepare(given), "split") == {(r["user_id"], r["item_id"]): r["split"].lower() for r in given}
    counts = Counter(pairs(prepare([{**row, "split": "train"} for row in rows]), "split").values())
    assert 0.03 < counts["valid"] / len(rows) < 0.17 and "test" not in counts


def test_held_out_rows_reach_no_vocabulary_vector_or_statistic(rows, prepare):
    given = [{**row, "split": ["train", "train", "valid", "test"][n % 4]} for n, row in enumerate(rows)]
    changed = [
        row if row["split"] == "train" else {**row, "text": "leak swing " * 40, "rating": 5} for row in given
    ]
    one, other = prepare(given), prepare(changed)
    assert (one / "vocabulary.parquet").read_bytes() == (other / "vocabulary.parquet").read_bytes()
    assert manifest(one)["sizes"] == manifest(other)["sizes"]
    counts = [pq.read_table(out / "items.parquet")["train_positives"] for out in (one, other)]
    assert counts[0] == counts[1]


def test_the_vocabulary_leaves_out_stop_words_and_the_too_common_and_too_rare(prepare):
    texts = ["the guitar strings", "the guitar strings tuner tuner", "guitar amp", "guitar amp", "guitar amp"]
    rows = [{"user_id": n, "item_id": "i", "text": text} for n, text in enumerate(texts)]
    assert pq.read_table(prepare(rows) / "vocabulary.parquet")["word"].to_pylist() == ["amp", "strings"]
    assert pq.read_table(prepare(rows, "max_vocabulary=1") / "vocabulary.parquet")["word"].to_pylist() == [
        "amp"
    ]


def test_a_second_call_uses_the_cache_until_the_file_changes(rows, tmp_path, capsys):
    words = "prepare", f"data={write_csv(tmp_path / 'rows.csv', rows)}", "vector_dim=4"
    run(*words), capsys.readouterr(), run(*words)
    assert "using the prepared data" in capsys.readouterr().err
    write_csv(tmp_path / "rows.csv", rows[1:])
    run(*words)
    assert f"rows read {len(rows) - 1}" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        ("user_id,rating\nu,5\n", [], "has no column item_id"),
        ("user_id,item_id\n", [], "has no rows"),
        ("user_id,item_id\nu,a\nu,b,c\nu,d\n", [], "line 3: a row has"),
        ("user_id,item_id,text\nu,a,x\n#u,b\nu,c,the #1 pick\n", [], "line 3: a row has"),
        ('user_id,item_id,text\nu,a,x\nu,b,"cut off', [], "line 3: a quote is left open"),
        ("user_id,item_id,rating\nu,a,5\nu,b,good\n", [], "data row 2: rating 'good' is not a number"),
        ("user_id,item_id,rating\nu,a,inf\n", [], "rating 'inf' is not a number"),
        ("user_id,item_id,rating\nu,a,2\nu,b,0\n", [], "the highest rating is 2); lower positive_above"),
        ("user_id,item_id,timestamp\nu,a,01/02/03\n", [], "timestamp '01/02/03' can be read in"),
        ("user_id,item_id,split\nu,a,later\n", [], "split 'later' is not train, valid or test"),
        ("user_id,item_id,split\nu,a,test\n", [], "no training rows"),
        ("user_id,item_id\nu,a\n", ["split_by=time"], "needs a timestamp column"),
        ("user_id,item_id\nu,a\n", ["k_core=2"], "k_core=2 leaves no rows"),
        ("user_id,item_id\nu,a\n", ["vectors=absent.txt"], "absent.txt: no such file"),
    ],
)
def test_bad_input_is_refused_and_an_earlier_output_survives(
    prepare, refused, tmp_path, content, words, message
):
    out = prepare([{"user_id": "u", "item_id": "i"}])
    (tmp_path / "bad.csv").write_text(content)
    before = snapshot(tmp_path)
    assert message in refused("prepare", f"data={tmp_path / 'bad.csv'}", f"out={out}", *words)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.json.gz", "rows.parquet"])
def test_a_truncated_file_is_refused(rows, refused, tmp_path, name):
    path = tmp_path / name
    if name == "rows.parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name == "rows.json.gz":
        write_lines(path, rows)
    else:
        path.write_bytes(gzip.compress(write_csv(tmp_path / "rows.csv", rows).read_bytes()))
    path.write_bytes(path.read_bytes()[:-1500])
    assert f"cannot read {path}" in refused("prepare", f"data={path}", f"out={tmp_path / 'out'}")


def test_a_folder_of_other_files_is_not_written_to(refused, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "holds other files (thesis.tex)" in refused("prepare", "data=demo", f"out={tmp_path}")
    assert snapshot(tmp_path) == {"thesis.tex": b"mine"}


def test_files_put_beside_an_earlier_output_are_not_replaced_with_it(rows, prepare, refused):
    out = prepare(rows)
    source = write_csv(out / "mine.csv", rows[1:])
    assert "holds other files (mine.csv)" in refused("prepare", f"data={source}", f"out={out}")
    assert source.exists()


def test_file_and_folder_names_supply_a_split_but_never_override_a_column(rows, prepare, refused, tmp_path):
    names = {"train": "train", "valid": "validation", "test": "test"}
    given = [{**row, "split": list(names)[n % 3]} for n, row in enumerate(rows)]
    for folder in "files", "split=test", *(f"hive/split={split}" for split in names):
        (tmp_path / folder).mkdir(parents=True)
    for n, (split, name) in enumerate(names.items()):
        write_csv(tmp_path / "files" / f"{name}.csv", rows[n::3])
        write_csv(tmp_path / "hive" / f"split={split}" / "0.csv", rows[n::3])
    write_csv(tmp_path / "split=test" / "all.csv", given)
    expected = pairs(prepare(given), "split")
    for folder in "files", "hive", "split=test":
        assert pairs(prepare(tmp_path / folder), "split") == expected
    write_csv(tmp_path / "files" / "more.csv", rows)
    assert "more.csv is named for no split" in refused("prepare", f"data={tmp_path / 'files'}")


def test_an_unknown_rating_column_is_pointed_out(prepare, capsys):
    prepare([{"user_id": "u", "item_id": "i", "grade": 1}])
    said = capsys.readouterr().err
    assert "taken as positive: no rating column" in said and "headers not read: grade" in said


def test_json_of_whole_columns_is_refused(refused, tmp_path):
    (tmp_path / "frame.json").write_text(json.dumps({"user_id": {"0": "a"}, "item_id": {"0": "b"}}))
    assert "write one record for each row" in refused("prepare", f"data={tmp_path / 'frame.json'}")


def test_prepared_data_refuses_settings_that_it_was_not_made_with(prepared, refused):
    assert "was prepared with k_core=0" in refused("train", "tafa", f"data={prepared}", "k_core=5")


@pytest.mark.parametrize("seed", range(6))
def test_any_split_ends_with_each_pairs_latest_rating_and_ignores_the_order_of_rows(prepare, seed):
    rng, method = random.Random(seed), ["random", "time", "leave_last_out"][seed % 3]
    rows = [
        {
            "user_id": rng.randrange(15),
            "item_id": rng.randrange(25),
            "rating": rng.randint(1, 5),
            "timestamp": rng.randrange(3),
        }
        for _ in range(250)
    ]
    one, other = (prepare(rng.sample(rows, len(rows)), f"split_by={method}") for _ in range(2))
    latest = {
        (str(r["user_id"]), str(r["item_id"])): r
        for r in sorted(rows, key=lambda r: (r["timestamp"], r["rating"]))
    }
    found = prepared_rows(one)
    assert found == prepared_rows(other) and {row["split"] for row in found} == {"train", "valid", "test"}
    assert len(found) == len(rows)
    if method == "random":
        assert len({(row["user_id"], row["item_id"], row["split"]) for row in found}) == len(latest)
    assert signed(one) == {pair: 1 if row["rating"] > 3 else -1 for pair, row in latest.items()}


def test_it_reports_the_density_and_the_reviews_words(tmp_path, capsys):
    texts = "red red wine", "red brown ale", "dry white wine", "pale dry ale"
    pairs = [(user, item) for user in range(40) for item in (user % 10, 10 + user % 10)]
    rows = [{"user_id": u, "item_id": f"i{i}", "text": texts[u % 4], "split": "train"} for u, i in pairs]
    later = [row | {"item_id": f"i{(n + 1) % 10}", "split": "valid"} for n, row in enumerate(rows[:16:2])]
    run("prepare", f"data={write_csv(tmp_path / 'rows.csv', [*rows, *later])}")
    said = " ".join(capsys.readouterr().err.split())
    assert "density 1.10e-01" in said and "known words in training reviews 240" in said
