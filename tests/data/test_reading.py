"""Files as people save them: the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import resource
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_rec.config import ReadOptions
from dist_rec.data.demo.reviews_and_articles import demo_reviews
from dist_rec.data.read.columns import REVIEWS, Columns
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.storage.storage import Location
from tests.helpers import (
    exported_lists,
    manifest,
    prepared_rows,
    run,
    run_process,
)

ROWS = demo_reviews(users=12, albums_per_genre=3).to_pylist()
ROWS[0] |= {"text": 'Café swing;\n"riffs", 12" dub', "rating": 3.5}
ROWS[1] |= {"rating": None, "timestamp": None}
HEADERS = list(ROWS[0])


def delimited(rows=ROWS, headers=HEADERS, change=None, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerows([headers] * bool(headers))
    for row in rows:
        writer.writerow(
            [change[key](v) if v is not None and key in (change or {}) else v for key, v in row.items()]
        )
    return text.getvalue()


def moment(form):
    return {"timestamp": lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime(form)}


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO())
    return sink.getvalue()


PLACES = [f"columns.{name}={place}" for place, name in enumerate(HEADERS)]
SAVED = {
    "semicolons and decimal commas": (
        "a.csv",
        delimited(delimiter=";", change={"rating": lambda r: f"{r:.1f}".replace(".", ",")}),
    ),
    "tabs": ("a.tsv", delimited(delimiter="\t")),
    "CRLF and a byte-order mark": ("a.csv", "\ufeff" + delimited(lineterminator="\r\n")),
    "mixed line ends": ("a.csv", delimited().replace("\n", "\r\n", 9)),
    "a line of spaces": ("a.csv", delimited() + "   \n"),
    "everything quoted": ("a.csv", delimited(quoting=csv.QUOTE_ALL)),
    "blank rows": ("a.csv", "\n" + delimited().replace(".\nlistener", ".\n\n,,,,\nlistener") + "\n\n"),
    "a title": ("a.csv", "Reviews, by user; 2024\n\n" + delimited()),
    "a title of two lines": ("a.csv", '"Reviews\nof 2024",,,,\n' + delimited()),
    "a JSON array with a byte-order mark": ("a.json", "\ufeff" + json.dumps(ROWS)),
    "no header, and decimal commas": (
        "a.csv",
        delimited(headers=None, delimiter=";", change={"rating": lambda r: f"{r:.1f}".replace(".", ",")}),
        *PLACES,
    ),
    "a title that a spreadsheet padded": ("a.csv", "Reviews,,,,\n,,,,\n" + delimited()),
    "other case and spaces": (
        "a.csv",
        delimited(headers=[" User ID", "ITEM_ID ", "Rating", "TimeStamp", "Text"]),
    ),
    "RecBole": (
        "a.inter",
        delimited(
            headers=["user_id:token", "item_id:token", "rating:float", "timestamp:float", "text:token_seq"],
            delimiter="\t",
        ),
    ),
    "padded ids": ("a.csv", delimited(change={"item_id": lambda name: f" {name} "})),
    "NA for missing": ("a.csv", delimited().replace(",,,", ",NA,NULL,")),
    "gzip": ("a.csv.gz", gzip.compress(delimited().encode())),
    "zstd": ("a.csv.zst", pa.compress(delimited().encode(), "zstd", asbytes=True)),
    "a JSON array": ("a.json", json.dumps(ROWS, indent=2)),
    "JSON lines with a byte-order mark": ("a.jsonl", "\ufeff" + "\r\n".join(map(json.dumps, ROWS))),
    "JSON lines named only .gz": ("part_0.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "JSON with many optional keys, and nested ones that differ by case": (
        "a.jsonl",
        "\n".join(
            json.dumps(row | {f"key{n}": 1, "style": {"Size": 1, "size": 2}}) for n, row in enumerate(ROWS)
        ),
    ),
    "Parquet without an extension": ("export-0", parquet(**pa.Table.from_pylist(ROWS).to_pydict())),
    "quotes escaped by a backslash": (
        "a.csv",
        delimited(doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    ),
    "well-known headers": (
        "a.csv",
        delimited(headers=["CustomerID", "sku", "Score", "created_at", "comment"]),
    ),
    "milliseconds": ("a.csv", delimited(change={"timestamp": lambda seconds: seconds * 1000})),
    "ISO times": ("a.csv", delimited(change=moment("%Y-%m-%dT%H:%M:%SZ"))),
    "day first": ("a.csv", delimited(change=moment("%d/%m/%Y %H:%M:%S")), "date_format=%d/%m/%Y %H:%M:%S"),
    "cp1252": ("a.csv", delimited().encode("cp1252"), "encoding=cp1252"),
    "UTF-16": ("a.txt", delimited(delimiter="\t").encode("utf-16"), "encoding=utf-16"),
    "other names": (
        "a.csv",
        delimited(headers=["Who's it", "text", "rating", "when", "body"]),
        "columns.user_id=Who's it",
        "columns={item_id:text,timestamp:when,text:body}",
    ),
    "no header": ("a.csv", delimited(headers=None), *PLACES),
}


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def prepare(source, *words):
    run("prepare", f"data={source}", f"out={source}.out", "vectors=none", "split_by=time", *words)
    return source.with_name(f"{source.name}.out")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    pq.write_table(pa.Table.from_pylist(ROWS), source := tmp_path_factory.mktemp("clean") / "a.parquet")
    return manifest(prepare(source))["fingerprint"]


@pytest.mark.parametrize("form", SAVED)
def test_it_prepares_as_the_clean_file_does(clean, tmp_path, form):
    name, content, *words = SAVED[form]
    assert manifest(prepare(saved(tmp_path / name, content), *words))["fingerprint"] == clean


def test_hive_folders_supply_a_column(clean, tmp_path):
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), tmp_path / "table", partition_cols=["rating"])
    assert manifest(prepare(tmp_path / "table"))["fingerprint"] == clean


@pytest.mark.parametrize("seed", range(12))
def test_any_table_reads_back_as_it_was_written(tmp_path, seed):
    rng = random.Random(seed)
    bits = ["a", "7", "0", " ", ",", ";", "\t", '"', "'", "\nx", "\\", "é", "好", "#", "{", "NA", "|"]

    def cell():
        return f"{rng.choice('aZ0#')}{''.join(rng.choices(bits, k=rng.randrange(6)))}x"

    rows = [{"user_id": cell(), "item_id": cell(), "text": cell()} for _ in range(60)]
    form = {"delimiter": ",;\t|"[seed % 4], "lineterminator": rng.choice(["\n", "\r\n"])}
    content = json.dumps(rows) if seed >= 8 else delimited(rows, list(rows[0]), **form)
    file = saved(tmp_path / ("a.json" if seed >= 8 else "a.csv"), content)
    with workspace() as work:
        Reader(work, ReadOptions(quotes=True)).load("found", [Location.of(file)], REVIEWS)
        assert work.table("SELECT user_id, item_id, text FROM found").to_pylist() == rows


def test_a_file_that_does_not_quote_keeps_its_quotation_marks(tmp_path):
    source = saved(
        tmp_path / "a.tsv", 'user_id\titem_id\ttext\ttimestamp\na\tb\t"Great amp\t1\na\tc\tmy 12"\t2\n'
    )
    texts = pq.read_table(prepare(source, "quotes=false") / "users")["texts"].to_pylist()
    assert texts == [['"Great amp', 'my 12"']]


@pytest.mark.parametrize("delimiter", ["::", " "])
def test_movielens_and_pair_files_have_no_header(tmp_path, delimiter):
    source = saved(tmp_path / "a.dat", "1,10,5,7\n1,20,2,8\n".replace(",", delimiter))
    assert [(r["item_id"], r["liked"]) for r in prepared_rows(prepare(source, *PLACES[:4]))] == [
        ("10", True),
        ("20", False),
    ]


def test_integer_ids_in_one_file_match_the_same_ids_as_text_in_another(tmp_path):
    (tmp_path / "rows").mkdir()
    big = 9007199254740993
    pq.write_table(pa.table({"user_id": [7, big], "item_id": [1.0, 2.0]}), tmp_path / "rows/a.parquet")
    saved(
        tmp_path / "rows/b.jsonl",
        f'{{"user_id": {big}, "item_id": 3.0}}\n{{"user_id": null, "item_id": 1}}\n',
    )
    saved(tmp_path / "rows/c.csv", "user_id,item_id\n7,2\n007,1\n")
    run("train", "popular", f"data={tmp_path / 'rows'}", f"out={tmp_path / 'run'}")
    pq.write_table(pa.table({"user_id": [7, big]}), tmp_path / "users.parquet")
    run("export", f"run={tmp_path / 'run'}", f"out={tmp_path / 'top'}", f"users={tmp_path / 'users.parquet'}")
    assert exported_lists(tmp_path / "top") == {"7": ["3"], str(big): ["1"]}


def test_a_plain_list_keeps_an_id_that_is_a_likely_header(tmp_path):
    file = saved(tmp_path / "users.txt", "ann\nuser\nbob\n")
    with workspace() as work:
        Reader(work, ReadOptions()).load("found", [Location.of(file)], Columns(("user_id",)))
        assert work.table("FROM found")["user_id"].to_pylist() == ["ann", "user", "bob"]


def test_ids_that_are_long_or_decimal_numbers_keep_their_digits(tmp_path):
    wide = pa.array(map(Decimal, ["5", "0", "120", "2.50"]), pa.decimal256(76, 38))
    files = {
        saved(tmp_path / "a.parquet.gzip", parquet(user_id=wide, item_id=[1] * 4)): ["5", "0", "120", "2.5"],
        saved(tmp_path / "a.jsonl", json.dumps({"user_id": 10**24 + 1, "item_id": 1})): [str(10**24 + 1)],
    }
    for file, ids in files.items():
        with workspace() as work:
            Reader(work, ReadOptions()).load("found", [Location.of(file)], REVIEWS)
            assert work.table("FROM found")["user_id"].to_pylist() == ids


TOP = "user_id,item_id,timestamp,text\n"
REFUSED = {
    "an ambiguous date": (
        "a.csv",
        TOP + "u,a,01/02/2024,x\n",
        "data row 1: timestamp '01/02/2024' can be read in two ways, and no other date settles it; set",
    ),
    "another date format": (
        "a.csv",
        TOP + "u,a,1/2/2024,x\nu,b,2/30/2024,x\n",
        "data row 2: timestamp '2/30/2024' does not fit",
        "date_format=%d/%m/%Y",
    ),
    "Latin-1": (
        "a.csv",
        (TOP + "u,a,1,x\nu,b,1,café\n").encode("latin-1"),
        "line 3: it is not UTF-8 text; give its encoding",
    ),
    "Latin-1 JSON": (
        "a.jsonl",
        '{"user_id":"é","item_id":1}'.encode("latin-1"),
        "it is not UTF-8 text; give its encoding",
    ),
    "UTF-16": ("a.csv", (TOP + "u,a,1,x\n").encode("utf-16"), "encoding=utf-16"),
    "no such encoding": ("a.csv", TOP, "unknown encoding: klingon", "encoding=klingon"),
    "a wrong encoding": ("a.csv", TOP + "u,a,1,é\n", "not text in the given encoding", "encoding=ascii"),
    "stray quotes": (
        "a.tsv",
        TOP.replace(",", "\t") + 'u\ta\t1\t"Great\nu\tb\t2\tmy 12"\n',
        "data row 1: text",
    ),
    "a quote that ends early": (
        "a.tsv",
        TOP.replace(",", "\t") + 'u\ta\t1\t"Great" amp\n',
        "set quotes=false",
    ),
    "two files in one": (
        "a.csv",
        "user_id,item_id\nu,a\n" * 2,
        "data row 2: user_id 'user_id' repeats the header",
    ),
    "no header": ("a.csv", "u,a,5\n", "Set columns.user_id= to its header or, without one, to its place"),
    "a mistyped header": (
        "a.csv",
        TOP + "u,a,1,x\n",
        "columns.rating=scor: no file has",
        "columns.rating=scor",
    ),
    "a workbook that is cut off": ("a.xlsx", b"PK\3\4", "cannot read the workbook"),
    "a tail of zeros": ("a.csv", TOP + "u,a,1,x\n" + "\0" * 2_000_001, "a row is longer"),
    "a wrong checksum": (
        "a.csv.gz",
        gzip.compress(TOP.encode() + b"u,a,1,x\n", 0).replace(b"u,a", b"v,a"),
        "incorrect data check",
    ),
    "nothing": ("a.csv", "", "has no rows"),
    "dates as numbers": (
        "a.csv",
        TOP + "u,a,31012024,x\nu,b,1022024,x\n",
        "end in a year; say",
        "split_by=time",
    ),
    "no time to split by": ("a.csv", TOP + "u,a,,x\n", "no row has a timestamp", "split_by=time"),
    "rounded ids": (
        "a.parquet",
        parquet(user_id=[1.0, 2.0**53], item_id=[1, 2]),
        "data row 2: user_id '9007199254740992' was saved as a floating-point number",
    ),
    "a list of lists": ("a.parquet", parquet(user_id=[1], item_id=[[[1, 2]]]), "holds many values"),
    "a long id": ("a.csv", TOP + f"u,{'a' * 1001},1,x\n", "is longer than 1,000 characters"),
    "a long review": ("a.csv", TOP + f"u,a,1,{'x' * 500_001}\n", "data row 1: text"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_it_is_refused_with_the_cause_and_nothing_is_written(refused, tmp_path, fault):
    name, content, message, *words = REFUSED[fault]
    line = refused("prepare", f"data={saved(tmp_path / name, content)}", f"out={tmp_path / 'out'}", *words)
    assert message in line and (name in line or "columns." in line) and len(line) < 500
    assert [path.name for path in tmp_path.iterdir()] == [name]


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (1000 * 2**20,) * 2)


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.csv.zst", TOP + "u,a,1,", "x", "a row is longer than 2,000,000 bytes"),
        (
            "a.jsonl.zst",
            '{"user_id":"u","item_id":"a","text":"',
            "x",
            "a record is longer than 16,000,000 bytes",
        ),
        (
            "a.jsonl.zst",
            '{"user_id":"u","item_id":' + "[" * 10**6 + "]" * 10**6 + "}\n",
            "",
            "holds many values",
        ),
    ],
    ids=["a line", "a record", "nesting"],
)
def test_input_past_the_limits_is_refused_under_a_memory_cap(
    tmp_path, monkeypatch, name, start, filler, message
):
    """The first two files unpack to 2 GB."""
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # mimalloc reserves 1 GB that it never touches
    frames = [pa.compress(part.encode(), "zstd", asbytes=True) for part in (start, filler * 2**24)]
    source = saved(tmp_path / name, frames[0] + frames[1] * 128 * len(filler))
    result = run_process(
        "prepare", f"data={source}", f"out={tmp_path / 'out'}", "cpus_per_worker=1", preexec_fn=cap_memory
    )
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_what_is_odd_but_usable_is_counted(tmp_path, capsys):
    rows = "user_id,item_id,rating,text,split\nall,a,5,,train\nall,b,,,train\nall,c,5,,valid\n"
    rows += ",a,5,,train\nlate,c,4,,test\n"
    run(
        "train", "tafa_rank", f"data={saved(tmp_path / 'a.csv', rows)}", f"out={tmp_path / 'run'}", "epochs=1"
    )
    said = " ".join(capsys.readouterr().err.split())
    assert "no user or item id 1 " in said and "blank rating 1 " in said
    [data] = tmp_path.glob("run/data/training-*")
    for label in (
        "users without a training row",
        "users who have every item",
        "items without a training positive",
    ):
        assert manifest(data)["report"][label] == 1
    assert "the data has no review text" in said


def test_every_raw_file_prepares_with_no_option(shared, tmp_path):
    for source in (shared / "data" / "raw").iterdir():
        run("prepare", f"data={source}", f"out={tmp_path / source.name}", "vectors=none")
        with gzip.open(source, "rt", newline="") as file:
            rows = list(csv.DictReader(file) if ".csv" in source.name else map(json.loads, file))
        pairs = {
            (row.get("reviewerID") or row["user_id"], row.get("parent_asin") or row["asin"]) for row in rows
        }
        assert {(row["user_id"], row["item_id"]) for row in prepared_rows(tmp_path / source.name)} == pairs
        assert manifest(tmp_path / source.name)["sizes"]["words"] > 500


@pytest.mark.parametrize("layout", ["{}/part-0.csv", "{}-00000-of-00001.csv", "ml.{}.inter"])
def test_a_split_may_be_named_anywhere_below_the_source(tmp_path, layout):
    root = tmp_path / "test" / "rating=high"  # what is above the source means nothing
    for split, item in ("train", "a"), ("validation", "b"), ("test", "c"):
        Location.of(root / layout.format(split)).write_bytes(f"user_id,item_id\nu,{item}\n".encode())
    (root / "_SUCCESS").touch(), (root / "empty.csv").touch()
    for source in root, root / "*":
        run("prepare", f"data={source}", f"out={tmp_path / 'out'}")
        assert {row["item_id"]: row["split"] for row in prepared_rows(tmp_path / "out")} == {
            "a": "train",
            "b": "valid",
            "c": "test",
        }


def test_pythons_nan_among_strings_is_a_missing_value(tmp_path):
    rows = [{"user_id": user, "item_id": "a", "timestamp": 1} for user in ("u", float("nan"))]
    assert [
        row["user_id"]
        for row in prepared_rows(prepare(saved(tmp_path / "a.json", json.dumps(rows)), "split_by=random"))
    ] == ["u"]
