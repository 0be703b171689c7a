"""Delta tables, zip files and workbooks give their rows, and a format that is not read is named."""

import gzip
import io
import json
import re
import struct
import uuid
import zipfile
import zlib
from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from deltalake import DeltaTable, write_deltalake

from dist_rec.config import ReadOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.read.columns import REVIEWS
from dist_rec.data.read.files import find_files
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.storage.storage import Location
from tests.helpers import prepared_rows, run

TABLE = pa.table(
    {
        "user_id": ["ann", "gone", "bob", "gone", "cy"],
        "item_id": ["a", "a", "b", "b", "c"],
        "event": ["view", "view", "add to cart", "add to cart", None],
    }
)
LIVE = [("ann", "a", "view"), ("bob", "b", "add to cart"), ("cy", "c", None)]


def read(source, selected="user_id, item_id, event", **options):
    with workspace() as work:
        Reader(work, ReadOptions(**options)).load("found", find_files(Location.of(str(source))), REVIEWS)
        return work.db.sql(f"SELECT {selected} FROM found ORDER BY ALL").fetchall()


def delta_table(folder, **settings):
    write_deltalake(folder, TABLE, **settings)
    DeltaTable(folder).delete("user_id = 'gone'")
    return folder


@pytest.mark.parametrize("path", ["lake/events", "lake", "lake/*", "lake/**/*.parquet", "lake/events/*/*"])
def test_a_delta_table_gives_its_live_rows(tmp_path, path):
    delta_table(tmp_path / "lake/events", partition_by=["event"])
    assert read(tmp_path / path) == LIVE


@pytest.mark.parametrize("path", ["events", "events/event=*", "*"])
def test_a_delta_table_on_any_store(store, tmp_path, path):
    Location.of(delta_table(tmp_path / "events", partition_by=["event"])).copy_folder_to(store / "events")
    assert read(store / path) == LIVE
    assert read(store / "events/event=view") == LIVE[:1]


def test_whole_partitions_are_read_and_a_lone_file_is_refused(tmp_path):
    table = delta_table(tmp_path / "events", partition_by=["event"])
    assert read(table / "event=add*") == LIVE[1:2]
    assert read(table / "event=__HIVE_DEFAULT_PARTITION__") == LIVE[2:]
    for file in table.glob("event=view/*.parquet"):
        with pytest.raises(DistRecError, match=f"part of a Delta table.*give {table}$"):
            read(file)


def test_deletion_vectors_and_column_mapping_are_applied(store, tmp_path):
    """The table is written here as the Delta protocol describes it, without the library that reads it."""
    table = tmp_path / "events"
    (table / "_delta_log").mkdir(parents=True)
    pq.write_table(TABLE.rename_columns(["col-0", "col-1", "col-2"]), table / "part-0.parquet")
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 3)  # of the rows 1 and 3
    framed = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (table / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(framed)
    mapping = [
        {"delta.columnMapping.id": n + 1, "delta.columnMapping.physicalName": f"col-{n}"} for n in range(3)
    ]
    fields = [
        {"name": name, "type": "string", "nullable": True, "metadata": own}
        for name, own in zip(TABLE.column_names, mapping, strict=True)
    ]
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors", "columnMapping"))
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "0" * 20,
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": 2,
    }
    actions = {
        "protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features},
        "metaData": {
            "id": "events",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": fields}),
            "partitionColumns": [],
            "configuration": {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "3"},
        },
        "add": {
            "path": "part-0.parquet",
            "partitionValues": {},
            "size": (table / "part-0.parquet").stat().st_size,
            "modificationTime": 0,
            "dataChange": True,
            "stats": '{"numRecords": 5}',
            "deletionVector": vector,
        },
    }
    lines = (json.dumps({name: action}) for name, action in actions.items())
    (table / f"_delta_log/{0:020d}.json").write_text("\n".join(lines))
    Location.of(table).copy_folder_to(store / "events")
    assert read(store / "events") == LIVE


def test_a_new_version_is_prepared_anew_though_no_data_file_changed(tmp_path):
    write_deltalake(table := tmp_path / "events", TABLE.drop_columns("event"), partition_by=["user_id"])
    users = []
    for _ in range(2):
        run("prepare", f"data={table}", f"out={tmp_path / 'out'}", "vectors=none")
        users.append({row["user_id"] for row in prepared_rows(tmp_path / "out")})
        DeltaTable(table).delete("user_id = 'gone'")
        DeltaTable(table).create_checkpoint()
    assert users == [{"ann", "bob", "cy", "gone"}, {"ann", "bob", "cy"}]


def test_a_delta_table_that_lost_a_file_is_refused(tmp_path):
    table = delta_table(tmp_path / "events")
    for file in table.glob("*.parquet"):
        file.unlink()
    with pytest.raises(DistRecError, match=f"cannot read {table}"):
        read(table)


@pytest.mark.parametrize("path", ["", "t", "t/data", "t/data/*.parquet", "t/data/0.parquet"])
@pytest.mark.parametrize(
    ("name", "mark"), [("Iceberg", "metadata/00001-a.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, name, mark, path):
    Location.of(tmp_path / "t/data/0.parquet").write_table(TABLE)
    Location.of(tmp_path / "t" / mark).write_bytes(b"{}")
    with pytest.raises(DistRecError, match=f"{name} table"):
        read(tmp_path / path)


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, own in files.items():
            archive.writestr(name, own)
    return content.getvalue()


def workbook(sheets, change=lambda book: None):
    settings = {"in_memory": True, "default_date_format": "dd/mm/yyyy hh:mm"}
    with xlsxwriter.Workbook(content := io.BytesIO(), settings) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
        change(book)
    return content.getvalue()


HEADER = ["user_id", "item_id", "event"]


def test_a_zip_file_is_read_as_a_folder(store):
    files = {
        "export/1.csv": "user_id,item_id,event\nann,a,view\n",
        "export/2.jsonl.gz": gzip.compress(json.dumps(dict(zip(HEADER, LIVE[1], strict=True))).encode()),
        "export/3.xlsx": workbook({"Sheet1": [HEADER, LIVE[2]]}),
        "export/README.txt": "Your export, as requested",
        "export/.DS_Store": b"\0\0\0\1Bud1",
        "__MACOSX/export/._1.csv": b"\0\5\x16\7",
    }
    (archive := store / "export.zip").write_bytes(zipped(files))
    assert read(archive) == read(store) == LIVE
    assert read(archive / "export/*.csv") == LIVE[:1]


@pytest.mark.parametrize("name", ["shop.zip", "shop.xlsx"])
def test_an_archive_of_several_tables_names_the_one_to_give(refused, tmp_path, name):
    tables = {
        "Orders": [HEADER[:2], ["ann", "a"], ["bob", "b"]],
        "Products": [["item_id", "title"], ["a", "Amp"], ["b", "Bow"]],
    }
    texts = {table: "\n".join(map(",".join, rows)) for table, rows in tables.items()}
    (archive := tmp_path / name).write_bytes(zipped(texts) if name == "shop.zip" else workbook(tables))
    out = f"out={tmp_path / 'out'}"
    advised = re.search(r"give one file: (\S+)\. ", refused("prepare", f"data={archive}", out))[1]
    assert advised == f"{archive}/Orders"
    for source in advised, archive:
        run("prepare", f"data={source}", f"items={archive}/Products", out, "vectors=none")
        assert pq.read_table(tmp_path / "out/catalogue.parquet")["title"].to_pylist() == ["Amp", "Bow"]
    assert "has no Sales; it holds Orders, Products" in refused("prepare", f"data={archive}/Sales", out)


def test_cells_are_read_as_a_spreadsheet_holds_them(tmp_path):
    rows = [
        ["Orders in March"],
        [],
        ["User ID", "Item ID", "Date", "Rating"],
        [17001, 4006381333931, datetime(2024, 3, 1, 8, 4, 5), 4.5],
        [None, "007", date(2024, 3, 2), True],
        ["Zoë", 1.1, None, None],
    ]

    def merge_the_user(book):
        book.worksheets()[0].merge_range(3, 0, 4, 0, 17001, book.add_format())

    (file := tmp_path / "a.xlsx").write_bytes(workbook({"March": rows}, merge_the_user))
    assert read(file, "user_id, item_id, timestamp::TIMESTAMP, rating", encoding="cp1252") == [
        ("17001", "007", datetime(2024, 3, 2), "1"),
        ("17001", "4006381333931", datetime(2024, 3, 1, 8, 4, 5), "4.5"),
        ("Zoë", "1.1", None, None),
    ]


def test_sheets_are_joined_without_notes_and_hidden_ones(tmp_path):
    sheets = {
        "2023": [HEADER, LIVE[0]],
        "2024": [HEADER, *LIVE[1:]],
        "Notes": [["Made on", "Monday"]],
        "Empty": [],
    }
    sheets["Old"] = [HEADER, ["gone", "a", "view"]]
    (tmp_path / "a.xlsx").write_bytes(workbook(sheets, lambda book: book.worksheets()[-1].hide()))
    (tmp_path / "~$a.xlsx").write_bytes(b"\5owner")
    assert read(tmp_path) == LIVE
    assert read(tmp_path / "a.xlsx/Old") == [("gone", "a", "view")]


def test_a_sheet_that_goes_on_without_a_header_is_not_passed_over(tmp_path):
    (file := tmp_path / "a.xlsx").write_bytes(workbook({"1": [HEADER, LIVE[0]], "2": LIVE[1:]}))
    with pytest.raises(DistRecError, match=r"a\.xlsx/2 has no column user_id"):
        read(file)


def test_an_update_takes_each_container(tmp_path):
    (base := tmp_path / "base.csv").write_text("user_id,item_id\nann,a\nann,b\nbob,b\ncy,c\n")
    run("train", "popular", f"data={base}", f"out={tmp_path / 'run'}")
    write_deltalake(tmp_path / "delta", pa.table({"user_id": ["bob"], "item_id": ["a"]}))
    (tmp_path / "a.zip").write_bytes(zipped({"a.csv": "user_id,item_id\ncy,a\n"}))
    (tmp_path / "a.xlsx").write_bytes(workbook({"New": [HEADER[:2], ["cy", "b"]]}))
    for name in "delta", "a.zip", "a.xlsx":
        run("update", f"run={tmp_path / 'run'}", f"data={tmp_path / name}")
    assert len(json.loads((tmp_path / "run/updates.json").read_text())) == 3


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("feed.txt", b'\xef\xbb\xbf<?xml version="1.0"?>\n<rss/>', "it is XML"),
        ("feed.gz", gzip.compress(b"<products>\n <product/></products>"), "it is XML"),
        ("report.xls", b"<html><table></table></html>", "it is HTML"),
        ("library.txt", b"% Encoding: UTF-8\n\n@Article{k,\n title={T}}", "it is BibTeX"),
        ("library", b"TY  - JOUR\nER  - \n", "it is RIS"),
        ("shop.db", b"SQLite format 3\0\x10", "it is an SQLite database"),
        ("rows.feather", b"ARROW1\0\0", "it is Arrow or Feather"),
        ("a.zip", zipped({"t/_delta_log/0.json": "{}"}), "unpack it first"),
        ("a.zip", zipped({"a.csv": "user_id,item_id\nu,a\n"})[:-9], "cannot read the zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DistRecError, match=said):
        read(tmp_path / name)


@pytest.mark.parametrize(("name", "delimiter"), [("a.xls", "\t"), ("a.dat", "::")])
def test_text_is_read_whatever_its_name(tmp_path, name, delimiter):
    (tmp_path / name).write_text("<n>,user_id,item_id,event\n1,ann,a,view\n".replace(",", delimiter))
    assert read(tmp_path / name) == LIVE[:1]
