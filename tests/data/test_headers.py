"""Which header serves as what, which ratings are likes, and what the user is told of both."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.prepare.reading import read_files
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.files import find_files
from dist_rec.storage.scratch import read_scratch
from dist_rec.storage.steps import ThisProcess, steps_towards
from dist_rec.storage.storage import Location
from tests.helpers import manifest, prepared_rows, run, write_csv


def table(**columns):
    """One user's rows, of the items 0, 1 and so on."""
    rows = zip(*columns.values(), strict=True)
    return [
        {"user_id": "u", "item_id": n, **dict(zip(columns, row, strict=True))} for n, row in enumerate(rows)
    ]


@pytest.fixture
def read(tmp_path):
    """The first step of `prepare` alone: the typed rows by item, the threshold, and the notes."""

    def call(source, **options):
        if isinstance(source, list):
            source = write_csv(tmp_path / "a.csv", source)
        with steps_towards(Location.of(tmp_path / "out"), "key", ThisProcess(threads=1)) as steps:
            staging = Staging(steps.folder, DataOptions(**options), steps.folder)
            found = read_files(steps, staging, find_files(Location.of(source)))
            rows = pa.concat_tables(read_scratch(staging.file("rows", number)) for number in found.chunks)
        return rows.sort_by("item_id").to_pydict(), found.options.positive_above, "\n".join(found.notes)

    return call


@pytest.mark.parametrize(
    ("header", "values", "options", "likes"),
    [
        ("label", [1, 0], {}, [True, False]),
        ("rating", [1, -1], {}, [True, False]),
        ("is_recommended", ["TRUE", "false", "t", "No"], {}, [True, False, True, False]),
        ("Score", [5, 3, 4], {}, [True, False, True]),
        ("rating", [4, 6, 7, 10], {}, [False, False, True, True]),
        ("user_rating", [4, 9.5, 10], {}, [False, True, True]),
        ("score", [9, 6], {"positive_above": 6}, [True, False]),
        ("rating", [0, 2, 9], {"positive_above": 6, "unrated": 0}, [None, False, True]),
    ],
)
def test_verdicts_on_any_scale(read, header, values, options, likes):
    rows, above, notes = read(table(**{header: values}), **options)
    assert [None if rating is None else rating > above for rating in rows["rating"]] == likes
    assert "ratings run from" in notes and "warning" not in notes


def test_booleans_in_parquet_and_json_are_verdicts(read, tmp_path):
    rows = table(thumb=[True, False, None])
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    for name in "a.parquet", "a.json":
        found, above, _ = read(tmp_path / name, columns={"rating": "thumb"})
        assert (found["rating"], above) == ([1, 0, None], 0)


@pytest.mark.parametrize(
    ("header", "values", "advice"),
    [
        ("rating", [0, 8, 10], "positive_above=6 out of 10, and unrated=0"),
        ("rating", [1, 5, 4, 10], "columns.weight=rating"),
        ("stars", [40, 85, 100], "positive_above=60 out of 100"),
        ("rating", [-2, 0, 2], "set positive_above="),
        ("user_rating", [4, 7, 9], "positive_above=6"),
        ("score", [0.25, 0.75], "no training row's is above 3"),
        ("score", [-12, 4000], "columns.weight=score"),
        ("label", [0, 0], "columns.rating=null"),
        ("label", ["positive", "negative"], "columns.rating=null"),
        ("score", ["4/10", "9/10"], "columns.rating=null"),
        ("score", [1, 5, "high"], "rating 'high' is not a number"),
        ("recommended", ["Sure", "Never"], "cannot be read as the rating"),
        ("weight", [-1, 5, "lots"], "weight 'lots' is not a number"),
        ("body", ["fine", "x" * 500_001], "columns.text=null"),
        ("event", [{"code": [3, 4]}, None], "columns.event=null"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_verdicts_that_cannot_be_read_stop_with_the_keys_to_give(read, tmp_path, header, values, advice):
    (tmp_path / "a.json").write_text(json.dumps(table(**{header: values})))
    with pytest.raises(DistRecError, match=advice):
        read(tmp_path / "a.json")


def test_counts_under_the_header_of_ratings_are_read_as_weights_when_asked(read):
    counts = read(table(rating=[1, 40]), columns={"weight": "rating"})[0]
    assert (counts["rating"], counts["weight"]) == ([None, None], [1, 40])


@pytest.mark.parametrize(
    ("header", "values", "column"),
    [
        ("label", ["4", "Blue Note"], "rating"),
        ("time", [95, 12], "time"),
        ("comment", [3, 0], None),
        ("comment", [{"by": "a"}, "fine"], None),
        ("weight", [[1, 2], 3], "weight"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_guessed_header_whose_values_do_not_fit_is_left_out_with_the_reason(
    read, tmp_path, header, values, column
):
    (tmp_path / "a.json").write_text(json.dumps(table(**{header: values})))
    rows, _, notes = read(tmp_path / "a.json")
    assert f"the header {header!r} is not read" in notes and f"not read: {header}" in notes
    assert rows["item_id"] == ["0", "1"] and (not column or rows[column] == [None, None])


def test_a_misfit_in_one_task_leaves_the_header_out_everywhere_and_the_next_is_tried(
    read, tmp_path, monkeypatch
):
    monkeypatch.setattr("dist_rec.data.read.files._GROUP_BYTES", 1)
    (tmp_path / "rows").mkdir()
    for number, row in enumerate(table(score=["5", "high"], label=[0, 1])):
        write_csv(tmp_path / "rows" / f"{number}.csv", [row])
    rows, above, notes = read(tmp_path / "rows")
    assert (rows["rating"], above) == ([0, 1], 0) and "'score' is not read" in notes


def test_a_header_that_the_user_names_is_no_guess(refused, tmp_path):
    data = f"data={write_csv(tmp_path / 'a.csv', table(score=['5', 'high'], When=[1, 2]))}"
    assert "rating 'high' is not a number" in refused("prepare", data, "columns.rating=score")
    line = refused("prepare", data, "columns.rating=null", "split_by=time")
    assert "columns.timestamp= (not read: score, When)" in line and "high" not in line


@pytest.mark.parametrize(
    ("values", "decimal", "numbers"),
    [
        (["1,200", "1,200,000.5"], "point", [1200, 1_200_000.5]),
        (["1,200", "1.200,5"], "comma", [1.2, 1200.5]),
    ],
)
def test_a_comma_before_three_digits_is_settled_by_a_key(read, values, decimal, numbers):
    rows, _, notes = read(table(weight=values), decimal=decimal)
    assert rows["weight"] == numbers and "decimal" not in notes


def test_unix_times_keep_their_order_in_any_unit_up_to_the_year_9999(read):
    seconds = [-(10**9), 200_000_000, 1_700_000_000, 253_402_300_799]
    for unit in 1, 10**3, 10**6:
        assert read(table(timestamp=[time * unit for time in seconds]))[0]["time"][2:] == seconds[2:]
    assert read(table(timestamp=[time * 1000 for time in seconds]))[0]["time"] == seconds


@pytest.mark.parametrize(("value", "form"), [(45301, "spreadsheet"), (20240110, "%Y%m%d")])
def test_a_date_that_passes_for_seconds_is_read_and_its_format_recorded(read, value, form):
    rows, _, notes = read(table(timestamp=[value]))
    assert rows["time"] == [1_704_844_800] and f"(date_format={form})" in notes
    assert read(table(timestamp=[value]), date_format=form)[0]["time"] == [1_704_844_800]


@pytest.mark.parametrize("form", ["spreadsheet", "%d/%m/%Y"])
def test_a_format_that_is_meant_for_the_catalogue_leaves_unix_and_iso_times_alone(read, form):
    times = [1_704_844_800, 1_704_844_800_000, "2024-01-10"]
    assert read(table(timestamp=times), date_format=form)[0]["time"] == [1_704_844_800] * 3


@pytest.mark.parametrize(("value", "form"), [("2024-01-31", "%Y-%d-%m"), (131320241200, "%d%m%Y%H%M")])
def test_a_time_that_could_have_been_in_the_format_must_be(read, value, form):
    with pytest.raises(DistRecError, match="does not fit date_format"):
        read(table(timestamp=[value]), date_format=form)


def test_a_european_sheet_with_totals_keeps_its_scale_and_points_out_its_thousands(read, tmp_path):
    (tmp_path / "a.csv").write_text("user_id;item_id;rating;weight\nu;a;1;1.200\nu;b;1;2,5\nTotal;;2;\n")
    _, above, notes = read(tmp_path / "a.csv")
    assert above == 0 and "the numbers are read with a decimal comma" in notes


@pytest.mark.parametrize("seed", range(3))
def test_rows_cut_into_files_of_any_formats_read_as_they_do_in_one(read, tmp_path, seed):
    rng = random.Random(seed)
    rows = table(rating=[rng.randint(1, 5) for _ in range(120)], text=[f'say "{n}"' for n in range(120)])
    for number in range(40):
        part, file = rows[3 * number : 3 * number + 3], tmp_path / "rows" / f"day={number % 7}" / str(number)
        file.parent.mkdir(parents=True, exist_ok=True)
        if rng.random() < 0.3:
            part = [dict(reversed(row.items())) for row in part]
        if (kind := rng.randrange(4)) == 0:
            pq.write_table(pa.Table.from_pylist(part).append_column("file_index", [[9] * 3]), file)
        elif kind == 1:
            file.write_text("\n".join(map(json.dumps, part)))
        else:
            write_csv(file, part, delimiter=",;"[kind - 2])
    many, one = read(tmp_path / "rows")[0], read(rows)[0]
    assert many | {"origin": None, "file": None} == one | {"origin": None, "file": None}


@pytest.mark.parametrize(
    ("last", "message"), [("u,b,good", ", data row 2: rating"), ("u,b", ": line 3: a row")]
)
def test_a_fault_among_many_files_names_its_file_and_row(refused, tmp_path, last, message):
    for number in range(20):
        lines = ["user_id,item_id,rating", "u,a,5", last if number == 17 else "u,b,4"]
        (tmp_path / f"{number}.csv").write_text("\n".join(lines))
    assert f"/17.csv{message}" in refused("prepare", f"data={tmp_path}")


def test_every_use_of_data_says_which_header_served_as_what(tmp_path, capsys):
    others = {f"extra{n}": [1, 1] for n in range(12)}
    source = write_csv(tmp_path / "a.csv", table(label=[1, 0], comment=[3, 4], **others))
    for data in source, source, tmp_path / "out":  # built, found again, and given as prepared data
        run("prepare", f"data={data}", f"out={tmp_path / 'out'}", "vectors=none")
        said = capsys.readouterr().err
        assert "rating from label" in said and "extra10, extra11" in said and "from 0 to 1" in said
        assert "the header 'comment' is not read" in said
    assert [row["liked"] for row in sorted(prepared_rows(data), key=lambda r: r["item_id"])] == [True, False]
    assert manifest(data)["options"]["positive_above"] == 0


def test_a_downloaded_folder_is_answered_with_the_file_to_pick(refused, tmp_path):
    (tmp_path / "README.txt").write_text("About\n=====\n")
    write_csv(tmp_path / "films.csv", [{"movieId": 1, "title": "A"}])
    rows = write_csv(tmp_path / "log.csv", [{"userId": n, "movieId": 1} for n in range(9)])
    assert f"give one file: {rows}. " in refused("prepare", f"data={tmp_path}")
    (tmp_path / "films.csv").rename(tmp_path / "articles.csv")
    assert f"such as data={rows}" in refused("prepare", f"data={tmp_path}")


def article_folder(folder, ids=("a", "b", "c"), **judged):
    """The titles and abstracts stand in separate files, as Semantic Scholar's do."""
    (folder / "articles").mkdir(parents=True)
    write_csv(folder / "articles/1.csv", [{"key": name, "title": "deep nets"} for name in ids])
    write_csv(folder / "articles/2.csv", [{"key": name, "summary": "graph theory"} for name in ids])
    judged = {"source": ["a", "a"], "target": ["b", "c"]} | judged
    rows = [dict(zip(judged, row, strict=True)) for row in zip(*judged.values(), strict=True)]
    write_csv(folder / "train.csv", rows)
    return f"data={folder}", "vectors=none", "columns.query_id=source"


@pytest.mark.parametrize(("scores", "labels"), [([2, 0], [0, 2]), ([0.8, 0.3], [1, 1]), ([0, 0], [1, 1])])
def test_article_tables_may_each_have_their_own_headers(refused, tmp_path, capsys, scores, labels):
    words = article_folder(tmp_path / "in", score=scores)
    assert "columns.article_id=[key,HEADER]" in refused("prepare", *words, "columns.article_id=key")
    run("prepare", *words, "columns.article_id=[key,target]", f"out={tmp_path / 'out'}")
    said = capsys.readouterr().err
    assert "abstract from summary" in said and ("'score' is not read" in said) == (labels == [1, 1])
    assert sorted(pq.read_table(tmp_path / "out/train")["labels"][0].as_py()) == labels
    assert set(pq.read_table(tmp_path / "out/articles")["text"].to_pylist()) == {"deep nets\ngraph theory"}
