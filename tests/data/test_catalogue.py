"""The catalogue, from users' files to the saved model."""

import io
import json
import sys
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_rec
from dist_rec.config import DataOptions
from dist_rec.data.catalogue.prepare.column_types import typed_column
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.workspace import workspace
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests.helpers import run

COLUMNS = ["item_id", "title", "brand", "tags", "price", "year", "added", "in stock", "zip"]
ENTRIES = [
    dict(zip(COLUMNS, row, strict=True))
    for row in [
        ("a", '=HYPERLINK("x")', "NA", ["red", "it's, big"], 1.5, 2019, date(2020, 1, 31), True, "01234"),
        ("b", "Crème\nbrûlée", "NA", [], 0.0, None, None, False, "10115"),
        ("d", "1984", "Acme", ["é"], None, 2021, date(1969, 7, 20), None, None),
        ("new", None, "Acme", None, 12.25, 2024, date(2024, 2, 29), True, "01234"),
    ]
]
KINDS = ["text", "category", "list", "number", "number", "date", "category", "text"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    path.write_text("user_id,item_id\n" + "".join(f"u{u},{i}\n" for u in range(6) for i in "abcd"[u % 2 :]))
    return path


def prepared_with(rows, items, out, *words):
    run("prepare", f"data={rows}", f"items={items}", f"out={out}", *words)
    return Prepared.open(Location.of(out))


def save_in_folders(file):
    pq.write_to_dataset(pa.Table.from_pylist(ENTRIES), file, partition_cols=["brand"])


SAVED = {
    "clean.parquet": lambda file: pq.write_table(pa.Table.from_pylist(ENTRIES), file),
    "pandas.csv": lambda file: pd.DataFrame(ENTRIES).to_csv(file),
    "via_arrow.csv": lambda file: pa.Table.from_pylist(ENTRIES).to_pandas().to_csv(file, index=False),
    "excel.csv": lambda file: pd.DataFrame(ENTRIES[::-1]).to_csv(
        file, index=False, sep=";", decimal=",", encoding="utf-8-sig"
    ),
    "lines.jsonl": lambda file: file.write_text("\n".join(json.dumps(row, default=str) for row in ENTRIES)),
    "partitioned": save_in_folders,
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_catalogue(rows, tmp_path, name):
    SAVED[name](tmp_path / name)
    data = prepared_with(rows, tmp_path / name, tmp_path / "out")
    catalogue = data.catalogue()
    lacking = dict.fromkeys(COLUMNS) | {"item_id": "c"}
    assert catalogue.table.to_pylist() == [*ENTRIES[:2], lacking, *ENTRIES[2:]]
    assert catalogue.kinds == dict(zip(COLUMNS[1:], KINDS, strict=True)) == data.manifest["catalogue"]
    assert (data.sizes.items, data.sizes.items_without_rows) == (4, 1)
    np.testing.assert_array_equal(catalogue.numbers("price"), [1.5, 0, np.nan, np.nan, 12.25])
    np.testing.assert_array_equal(catalogue.numbers("added")[:2], [1580428800, np.nan])
    assert catalogue.texts()[2].as_py() == "" and "it's, big" in catalogue.texts()[0].as_py()


@pytest.mark.parametrize(
    ("header", "cells", "kind", "values"),
    [
        ("n", ["1", "NA", " ", "-2.0"], "number", [1, None, None, -2]),
        ("n", ["1,5", "1,200"], "number", [1.5, 1.2]),
        ("n", ["1,250.75", "1,200", "#DIV/0!"], "number", [1250.75, 1200, None]),
        ("n", ["1.250,75", "1 200"], "number", [1250.75, 1200]),
        ("brand", ["Ze\u0301 Co", "Z\xe9\xa0Co "], "category", ["Z\xe9 Co"] * 2),
        ("n", ["1,200", "15"], "text", ["1,200", "15"]),
        ("n", ["1", "free", "1_0"], "text", ["1", "free", "1_0"]),
        ("n", ["12345678901234567890", "2"], "text", ["12345678901234567890", "2"]),
        ("brandId", ["7.0", "8", "nan"], "category", ["7", "8", None]),
        ("paid", ["7", "8"], "number", [7, 8]),
        (
            "t",
            ["2020-01-01T12:00:00+02:00", "2020-01-02"],
            "date",
            [datetime(2020, 1, 1, 10), datetime(2020, 1, 2)],
        ),
        ("t", ["31.01.2020", None], "date", [date(2020, 1, 31), None]),
        ("t", ["01/02/2020", "2020-01-02"], "date", [date(2020, 2, 1), date(2020, 1, 2)]),
        ("genres", ["A|B", "B", "A| A"], "list", [["A", "B"], ["B"], ["A"]]),
        ("line", ["Mug | Acme", "Cup | Zenith"], "text", ["Mug | Acme", "Cup | Zenith"]),
        ("path", ["[['a', 'b'], ['a', 'c']]", "[1, 2.50]"], "list", [["a", "b", "c"], ["1", "2.50"]]),
        ("film", ["[REC]", "Up"], "text", ["[REC]", "Up"]),
        ("description", ['["One.", "Two."]'], "text", ["One.\nTwo."]),
        ("details", ['{"a": 1}', '[{"b": 2}]', "[]"], None, None),
        ("vector", [str([0.5 + n for n in range(64)])], None, None),
        ("blank", ["", None], None, None),
    ],
)
def test_columns_are_typed_without_losing_a_value(header, cells, kind, values):
    with workspace() as work:
        typed = typed_column(work, header, pa.array(cells, pa.string()), DataOptions(date_format="%d.%m.%Y"))
    assert (typed and (typed[0], typed[1].to_pylist())) == (kind and (kind, values))


@pytest.mark.parametrize(
    ("decimal", "cells", "values"),
    [
        ("point", ["1,200", "1,234,567.5", "1234.567"], [1200, 1234567.5, 1234.567]),
        ("comma", ["1.200", "1,200", "1234.567"], [1200, 1.2, 1234.567]),
    ],
)
def test_decimal_settles_separators_of_thousands(decimal, cells, values):
    with workspace() as work:
        assert typed_column(work, "n", pa.array(cells), DataOptions(decimal=decimal))[1].to_pylist() == values


def test_a_column_that_is_nearly_numbers_or_dates_gets_a_warning(rows, tmp_path, capsys):
    lines = ["id;price;added;sold;zip;size", "a;5%;01/02/2020;1,200;01234;S", "b;7.5%;03/04/2020;15;10115;M"]
    (tmp_path / "items.csv").write_text("\n".join(lines))
    prepared_with(rows, tmp_path / "items.csv", tmp_path / "out")
    warnings = [line for line in capsys.readouterr().err.splitlines() if "taken as text" in line]
    expected = (
        ("price", "'5%'", "units"),
        ("added", "'01/02/2020'", "date_format="),
        ("sold", "'1,200'", "decimal="),
    )
    for warning, parts in zip(warnings, expected, strict=True):
        assert all(part in warning for part in parts)


def test_a_category_that_is_typed_in_several_ways_is_one(rows, tmp_path, capsys):
    brands = [
        "Acme Co",
        "ACME  CO.",
        "Acme Co",
        "Ａｃｍｅ Co",
        "Zenith",
        "",
        "Zenith",
        "Zenith",
        "Zenith",
        "Zenith",
    ]
    tags = ["red|Red|big", "red|big", "", *["big|BIG"] * 7]
    columns = {"brand": brands, "tags": tags, "unit": ["mW", "MW"] * 5, "shop_id": ["xyZ", "xyz"] * 5}
    pd.DataFrame({"item_id": list("abcdefghij"), **columns}).to_csv(tmp_path / "items.csv")
    found = prepared_with(rows, tmp_path / "items.csv", tmp_path / "out").catalogue().table.to_pydict()
    assert found["brand"] == [*["Acme Co"] * 4, "Zenith", None, *["Zenith"] * 4]
    assert found["tags"][:4] == [["red", "big"], ["red", "big"], None, ["big"]]
    assert (found["unit"], found["shop_id"]) == (columns["unit"], columns["shop_id"])
    assert "brand, 'ACME  CO.' is read as 'Acme Co', and likewise 1 more" in capsys.readouterr().err


def test_a_spreadsheets_days_are_dates_under_a_header_of_dates_if_the_user_says_so(rows, tmp_path, capsys):
    lines = ["id,launched,soldAt,cents,release_year", "a,45301,45301.5,45301,2020", "b,,45302,30000,2021"]
    (items := tmp_path / "items.csv").write_text("\n".join(lines))
    assert set(prepared_with(rows, items, tmp_path / "out").catalogue().kinds.values()) == {"number"}
    warned = [line.split()[4] for line in capsys.readouterr().err.splitlines() if "=spreadsheet" in line]
    assert warned == ["launched", "soldAt"]
    table = prepared_with(rows, items, tmp_path / "out", "date_format=spreadsheet").catalogue().table
    assert list(table.to_pylist()[0].values()) == [
        "a",
        date(2024, 1, 10),
        datetime(2024, 1, 10, 12),
        45301,
        2020,
    ]
    assert table["launched"][1].as_py() is None and "warning" not in capsys.readouterr().err


def test_a_line_of_totals_is_no_item_unless_it_has_rows(tmp_path, capsys):
    (rows := tmp_path / "rows.csv").write_text("user_id,item_id\nu,a\nu,sum\nv,a\n")
    (items := tmp_path / "items.csv").write_text("id,price\na,1\nsum,2\ntotal recall,3\nGrand Total,$6\n")
    catalogue = prepared_with(rows, items, tmp_path / "out").catalogue()
    assert catalogue.table.to_pydict() == {"item_id": ["a", "sum", "total recall"], "price": [1, 2, 3]}
    assert "'Grand Total' is taken as a line of totals" in capsys.readouterr().err


def test_a_title_that_the_locale_cannot_show_is_escaped_on_the_terminal(rows, tmp_path, monkeypatch):
    model = dist_rec.fit("popular", rows, items=pd.DataFrame(ENTRIES), out=tmp_path / "run")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    run("export", f"run={model.path}", "show=[title]", "seen=keep", f"out={tmp_path / 'top.csv'}")
    assert rb"Cr\xe8me" in shown.getvalue() and "Crème" in (tmp_path / "top.csv").read_text("utf-8")


def test_the_catalogue_is_part_of_the_fingerprint_and_its_order_is_not(rows, tmp_path):
    def fingerprint(*lines):
        (tmp_path / "items.csv").write_text("\n".join(["item_id,price,brand", *lines]))
        return prepared_with(rows, tmp_path / "items.csv", tmp_path / "out").manifest["fingerprint"]

    lines = ["a,1,x", "b,3,", "b,,y", "c,4,y", "z,5,x", "y,6,x"]
    assert fingerprint(*lines) == fingerprint(*lines[::-1], ",7,x") != fingerprint("a,10,x", *lines[1:])
    catalogue = Prepared.open(Location.of(tmp_path / "out")).catalogue()
    assert catalogue.ids.to_pylist() == list("abcdyz") and catalogue.column("price")[1].as_py() == 3


def test_a_catalogues_ids_are_matched_to_those_of_the_rows(rows, tmp_path):
    (items := tmp_path / "items.csv").write_text("item_id,price\nA,1\n'b,2\nc,3\nC,4\n")
    found = prepared_with(rows, items, tmp_path / "out").catalogue().table.to_pydict()
    assert found == {"item_id": list("abcdC"), "price": [1, 2, 3, None, 4]}


def test_ids_of_another_kind_are_shown(rows, tmp_path, refused, capsys):
    (items := tmp_path / "items.csv").write_text("item_id,price\nx-a,1\nx-b,2\n")
    assert "such as 'x-a', and the rows such as 'a'" in refused("prepare", f"data={rows}", f"items={items}")
    items.write_text("item_id,price\na,1\nx-b,2\nx-c,3\n")
    run("prepare", f"data={rows}", f"items={items}", "item_columns.item_id=item_id")
    assert "lacks 3 of the 4 items" in capsys.readouterr().err
    assert "is for reviews" in refused("prepare", "data=demo_articles", f"items={items}")


def test_a_catalogue_may_lie_beside_the_rows(rows, tmp_path):
    (folder := tmp_path / "shop").mkdir()
    (folder / "rows.csv").write_text(rows.read_text())
    SAVED["pandas.csv"](folder / "items.csv")
    assert prepared_with(folder, folder / "items.csv", tmp_path / "out").sizes.items_without_rows == 1


def test_a_model_keeps_its_catalogue_and_learns_the_same(rows, tmp_path):
    plain, listed = (
        Bundle.open(Location.of(dist_rec.fit("ease", rows, out=tmp_path / name, **settings).path))
        for name, settings in (("plain", {}), ("listed", {"items": pd.DataFrame(ENTRIES)}))
    )
    assert listed.catalogue.table.take([4]).to_pylist() == ENTRIES[3:]
    assert plain.catalogue.ids.to_pylist() == list("abcd") and not plain.catalogue.kinds
    assert plain.model().weights.equal(listed.model().weights)


def test_the_other_columns_of_articles_are_their_catalogue(article_folder, tmp_path):
    articles = pq.read_table(article_folder / "articles.parquet")
    years = pa.array([None if n % 5 == 0 else 2000 + n % 7 for n in range(len(articles))])
    (folder := tmp_path / "library").mkdir()
    pq.write_table(articles.append_column("year", years), folder / "articles.parquet")
    (folder / "train.parquet").write_bytes((article_folder / "train.parquet").read_bytes())
    run("prepare", f"data={folder}", f"out={tmp_path / 'out'}", "vectors=none")
    data = Prepared.open(Location.of(tmp_path / "out"))
    catalogue = data.catalogue()
    assert catalogue.kinds == {"title": "text", "year": "number"}
    assert catalogue.ids.to_pylist() == data.table("items")["article_id"].to_pylist()
    found = dict(zip(catalogue.ids.to_pylist(), catalogue.column("year").to_pylist(), strict=True))
    assert found == dict(zip(articles["article_id"].to_pylist(), years.to_pylist(), strict=True))
