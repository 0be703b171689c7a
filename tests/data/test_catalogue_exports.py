"""Catalogues and profiles as shops export them: which column is the id, variants, tags and prices."""

import re
import shlex

import pandas as pd
import pyarrow as pa
import pytest

from dist_rec import fit, load
from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.prepare.column_types import typed_column
from dist_rec.data.catalogue.prepare.layout import Layout
from dist_rec.data.catalogue.prepare.variants import with_product_values
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.workspace import workspace
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests.helpers import run


class Shop:
    """A log of the given items, and a catalogue of the given lines."""

    def __init__(self, folder, ids, lines, header="item_id"):
        self.folder = folder
        rows = [f"u{user},{item}" for user in range(4) for item in ids[user % 2 :]]
        log = self.file("log.csv", [f"user_id,{header}", *rows])
        self.words = [f"data={log}", f"items={self.file('items.txt', lines)}", f"out={folder / 'out'}"]

    def file(self, name, lines):
        (self.folder / name).write_text("\n".join(lines) + "\n", "utf-8")
        return self.folder / name

    def prepared(self, *words):
        run("prepare", *self.words, "vectors=none", *words)
        return entries(Prepared.open(Location.of(self.folder / "out")).catalogue())

    def trained(self, *words):
        run("train", "popular", *self.words, *words)
        return load(self.folder / "out")


def entries(catalogue):
    return {row.pop("item_id"): row for row in catalogue.table.to_pylist()}


def stored(model):
    return entries(Bundle.open(Location.of(model.path)).catalogue)


def advised(message):
    return [shlex.split(word)[0] for word in re.findall(r"'\w+_columns\.[^']*'|\w+_columns\.\S+", message)]


def films(outer_ids):
    return ["movie_id,id,title", *(f"{outer},{n},Film {n}" for n, outer in enumerate(outer_ids, 1))]


def test_of_two_id_columns_the_one_that_joins_is_taken_in_updates_too(tmp_path, capsys):
    model = Shop(tmp_path, "12345", films([2, 3, 900, 901, 902]), "movie_id").trained()
    assert "column id has 5 of the 5 items that have rows (100%)" in capsys.readouterr().err
    assert stored(model)["2"] == {"movie_id": "3", "title": "Film 2"}
    model = model.update(items=[{"movie_id": 1, "id": 6, "title": "New"}])
    assert [stored(model)[item]["title"] for item in "16"] == ["Film 1", "New"]
    assert stored(model.update(items=[{"item_id": 2, "title": "Two"}]))["2"]["title"] == "Two"
    with pytest.raises(DistRecError, match="has no id, and movie_id is another column"):
        model.update(items=[{"movie_id": 1, "title": "Whose?"}])


def test_two_id_columns_that_both_join_stop_and_each_advised_key_works(tmp_path, refused):
    shop = Shop(tmp_path, "12345", films([5, 4, 3, 2, 1]), "movie_id")
    keys = advised(refused("prepare", *shop.words))
    titles = {key: shop.prepared(key)["1"]["title"] for key in keys}
    assert titles == {"item_columns.item_id=movie_id": "Film 5", "item_columns.item_id=id": "Film 1"}
    assert shop.prepared("columns.item_id=[id,movie_id]")["1"]["title"] == "Film 1"


@pytest.mark.parametrize(
    ("ids", "lines"),
    [
        ("123", ["id,product_id,title", "1,1,first", "2,2,b", "3,3,c"]),
        ("123", ["id,item_id,title", "3,1,first", "2,2,b", "1,3,c"]),
        ("1234", ["sku,position,shelf_id,title", "1,4,1,first", "2,3,1,b", "3,2,2,c", "9,1,4,d"]),
        (["a-1", "a-2"], ["ID,Artikelnummer,title", "7,a-1,first", "8,a-2,b"]),
        (["a-1", "a-2"], ["title,Variant SKU", "first,'a-1", "b,'a-2"]),
        (["a-1", "a-2"], ["Spring range;", "Nr;title", "a-1;first", "a-2;b"]),
        (["a-1", "a-2"], ["Spring range", "title,Variant SKU", "first,a-1", "b,a-2"]),
        (["a-1", "a-2"], ["Nr;title", "a-1;first", "a-2;b"]),
        (["a-1", "a-2"], ["id,see also,title", "a-1,a-2,first", "a-2,a-1,b"]),
    ],
)
def test_the_id_column_is_found_without_a_key(tmp_path, ids, lines):
    assert Shop(tmp_path, ids, lines).prepared()[ids[0]]["title"] == "first"


def test_a_catalogue_of_which_little_joins_stops_unless_its_id_is_given(tmp_path, refused):
    shop = Shop(tmp_path, "12345", ["id,title", *(f"{n},Film {n}" for n in (1, 70, 80, 90))])
    message = refused("prepare", *shop.words)
    assert "lacks 4 of the 5 items" in message
    assert shop.prepared(advised(message)[-1])["1"] == {"title": "Film 1"}
    assert "no such column" in refused("prepare", *shop.words, "item_columns.item_id=code")


HEADERLESS = ["1::One: Again::Noir", "9::Unseen, The::War|Noir", "2::Two::War|Noir", "3::Three::War"]


def test_a_catalogue_without_a_header_is_read_and_its_columns_can_be_named(tmp_path):
    shop = Shop(tmp_path, "123", HEADERLESS)
    assert shop.prepared()["9"] == {"column_1": "Unseen, The", "column_2": ["War", "Noir"]}
    log = shop.file("bare.dat", [f"u{user}::{item}" for user in range(3) for item in (1, 2, 3)])
    shop.words[0] = f"data={log}"
    assert shop.prepared("columns.user_id=0", "columns.item_id=1")["1"]["column_1"] == "One: Again"
    (tmp_path / "run").mkdir()
    shop = Shop(tmp_path / "run", "123", HEADERLESS)
    model = shop.trained("item_columns.item_id=0", "item_columns.title=1", "item_columns.genres=2")
    listed = model.recommend("stranger", where={"genres": "Noir"}, show=["title"]).to_list()
    assert {row["title"] for row in listed} == {"Unseen, The", "One: Again", "Two"}
    model = model.update(items=shop.file("more.dat", ["5::Five::War", "4::Four::War|Farce"]))
    model = model.update(items=pd.DataFrame({"genres": ["Noir"], "item_id": [3]}))
    model = model.update(items=shop.file("more.csv", ["movie_id,title", "2,Second"]))
    found = stored(model)
    assert found["4"] == {"title": "Four", "genres": ["War", "Farce"]} and "movie_id" not in found
    assert (found["3"]["genres"], found["2"]["title"]) == (["Noir"], "Second")


def test_profiles_are_joined_by_the_column_that_has_the_users(tmp_path):
    log = [
        {"user_id": f"p{n}@example.com", "item_id": f"i{(n + k) % 7}"} for n in range(60) for k in range(3)
    ]
    people = [(n, f"p{n}@example.com", ["golf; tea", "tea", "tea; ski"][n % 3]) for n in range(60)]
    profiles = pd.DataFrame(people, columns=["Customer ID", "Email", "Interests"])
    model = fit("popular", log, profiles=profiles, out=tmp_path / "run")
    assert Bundle.open(Location.of(model.path)).data["profiles"] == {
        "Customer ID": "text",
        "Interests": "list",
    }
    model = model.update(profiles=[{"Customer ID": 3, "Email": "new@example.com", "Interests": "ski; golf"}])
    found = Prepared.open(Location.of(Bundle.open(Location.of(model.path)).manifest["prepared"])).profiles()
    assert found.of_items(pa.array(["new@example.com"])).column("Interests").to_pylist() == [["ski", "golf"]]


def filled(lines):
    header, *rows = (line.split(",") for line in lines)
    cells = pa.table({name: [row[n] or None for row in rows] for n, name in enumerate(header)})
    cells = cells.cast(pa.schema(dict.fromkeys(header, pa.large_string())))
    found = with_product_values(cells, Layout())[0]
    return [",".join(cell or "" for cell in row.values()) for row in found.to_pylist()]


@pytest.mark.parametrize(
    ("header", "rows"),  # a value after `+` is blank in the file
    [
        (
            "item_id,Handle,Title,Vendor,Barcode,Colour",
            "c-s,cap,Cap,Ash,401,red c-l,CAP,+Cap,+Ash,, ,cap,+Cap,+Ash,, "
            "h-s,hat,Hat,,,tan h-l,hat,+Hat,,,grey",
        ),
        ("item_id,handleId,name,price", "c-s,cap,+Cap,+9 ,cap,Cap,9 h,hat,Hat,"),
        (
            "item_id,ID,Name,Parent,Categories,Weight,Sale price",
            "cap,20,Cap,,Hats,3,8 c-s,21,CapS,cap,+Hats,+3, c-l,22,CapL,id:20,+Hats,4, bag,23,Bag,,,,",
        ),
        (
            "item_id,Product ID,Title,Option Value 1,Tags",
            "c-s,7,Cap,S,wool c-l,+7,+Cap,L,+wool h-s,8,Hat,S, h-l,+8,+Hat,L,",
        ),
        ("item_id,Item,Name,Brand", "cap,Product,Cap,Ash c-s,Variant,+Cap,+Ash ,Image,, hat,Product,Hat,"),
        (
            "item_id,Serie,Titel,Marke",
            " ".join(f"{n}s,g{n},T{n},M{n % 2} {n}l,g{n},+T{n},+M{n % 2}" for n in range(5)),
        ),
        # These are ordinary catalogues with gaps.
        ("item_id,brand,title,price", "a,Ash,Cap,3 b,Ash,, c,Elm,Hat,4 d,Elm,,"),
        ("item_id,title,brand,product_url", "a,Cap,Ash,x b,,, c,Hat,Elm,y d,,,"),
        ("item_id,item_group_id,title,colour", "a,1,Cap,red b,1,Cap, c,2,Hat,tan d,2,Hat,grey"),
        ("item_id,parent_id,title,brand", "a,,Cap,Ash b,a,CapL, c,a,CapS,Ash"),
        ("item_id,parent_category_id,title,brand", "1,,Cap,Ash 2,1,Hat, 3,1,Bag,"),
    ],
)
def test_variants_take_their_products_values_and_other_gaps_stay(header, rows):
    given = [re.sub(r"\+[^,]*", "", row) for row in rows.split()]
    assert filled([header, *given]) == rows.replace("+", "").split()


PRODUCTS = [
    "Handle,Title,Vendor,Tags,Variant SKU,Variant Price,Image Src",
    'cap,Cap,Ash,"wool, warm",c-s,"1.200,50 €",1.png',
    'cap,,,,c-l,"9,00 €",',
    "cap,,,,,,2.png",
    'hat,Hat,Elm,"straw",h-s,"7,50 €",3.png',
    'hat,,,,h-l,"8,50 €",4.png',
]


def test_an_export_of_products_is_filtered_and_updated_as_it_was_read(tmp_path):
    shop = Shop(tmp_path, ["c-s", "c-l", "h-s", "h-l"], PRODUCTS)
    model = shop.trained()

    def listed(**rules):
        return sorted(row["item_id"] for row in model.recommend("stranger", **rules).to_list())

    assert listed(where={"Vendor": "Ash"}) == listed(where={"Tags": "warm"}) == ["c-l", "c-s"]
    assert listed(where={"Variant Price": {"min": 8, "max": 10}}) == ["c-l", "h-l"]
    assert len(listed(max_per={"Vendor": 1})) == 2
    more = ['bag,Bag,Oak,"jute, big",b-s,2.000 €,', "bag,,,,b-l,3 €,", "hat,,,,h-xl,4 €,"]
    model = model.update(items=shop.file("more.csv", [PRODUCTS[0], *more]))
    found = {item: [row["Vendor"], row["Tags"], row["Variant Price"]] for item, row in stored(model).items()}
    assert found["b-s"] == ["Oak", ["jute", "big"], 2000] and found["b-l"] == ["Oak", ["jute", "big"], 3]
    assert found["h-xl"] == ["Elm", ["straw"], 4]
    with pytest.raises(DistRecError, match=r"prices in €, and some are now in \$"):
        model.update(items={"Variant SKU": ["c-s", "c-l"], "Variant Price": ["$3", None]})


def test_the_columns_in_which_a_products_rows_differ_can_be_left_out(tmp_path, refused):
    shop = Shop(tmp_path, ["cap", "hat"], PRODUCTS)
    keys = advised(refused("prepare", *shop.words))
    assert shop.prepared(*keys)["hat"] == {
        "Title": "Hat",
        "Vendor": "Elm",
        "Tags": ["straw"],
        "Image Src": "3.png",
    }


def typed(header, cells, **options):
    with workspace() as work:
        return typed_column(work, header, pa.array(cells), DataOptions(**options)).values.to_pylist()


@pytest.mark.parametrize(
    ("header", "cells", "first"),
    [
        ("Tags", ["gift, blue", "sale, red"], ["gift", "blue"]),
        ("mood", ["calm, dark", "dark, slow", "calm", "slow"], ["calm", "dark"]),
        ("mood", ["calm &amp; warm;dark", "dark;calm &amp; warm"], ["calm &amp; warm", "dark"]),
        (
            "Categories",
            ["Men > Hats\\, Caps, Sale", "Men > Hats\\, Caps", "Sale, Bags", "Bags"],
            ["Men > Hats, Caps", "Sale"],
        ),
        ("colours", ["red, tan", "red, grey", "blue, tan", "blue, grey"], ["red", "tan"]),
        ("city", ["Salem, OR", "Salem, MA", "Dover, OR", "Dover, MA"] * 3, None),
        ("author", ["Ash, Mary", "Ash, Jo", "Elm, Mary", "Elm, Jo", "Homer"] * 3, None),
        ("maker", ["Ash, Inc.", "Elm, Inc.", "Oak"] * 9, None),
        ("product_name", ["Cap, red", "Cap", "Cap, tan"] * 3, None),
        ("categories", ["Toys, Games > Dice", "Toys, Games > Cards"] * 3, None),
        ("size", ["1,5 l", "1,25 l", "2,5 l", "5 l"] * 3, None),
    ],
)
def test_tags_are_lists_and_names_with_commas_are_not(header, cells, first):
    assert typed(header, cells)[0] == (first or cells[0])


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["10.00 USD", "1,250.50 usd", "NA", None], [10, 1250.5, None, None]),
        (["$1,200", "-$5", "0"], [1200, -5, 0]),
        (["10,00\xa0€", "1\u202f250,50 €", "7,- €"], [10, 1250.5, 7]),
        (["1.200 €", "15 €"], [1200, 15]),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
        (["R$ 1.234,56"], [1234.56]),
        (["₹1,23,456"], [123456]),
        (["99 kr.", "5,50 kr"], [99, 5.5]),
        (["$3.459", "$2"], None),
        (["$1.50", "$2,50"], None),
        (["10 USD", "9 EUR"], None),
        (["500 GSM", "80 GSM"], None),
        (["$", "$$"], None),
    ],
)
def test_prices_in_one_currency_are_numbers(cells, numbers):
    assert typed("price", cells) == (numbers or cells)


def test_a_filter_on_prices_that_are_no_numbers_says_why(tmp_path):
    shop = Shop(tmp_path, "ab", ["id,price,fuel", "a,10 USD,$3.459", "b,9 EUR,$2"])
    model = shop.trained()
    with pytest.raises(DistRecError, match="several currencies, such as EUR and USD"):
        model.recommend("u0", where={"price": {"max": 9}})
    with pytest.raises(DistRecError, match="decimal=point"):
        model.recommend("u0", where={"fuel": {"max": 9}})
    assert typed("fuel", ["$3.459", "$2"], decimal="point") == [3.459, 2]
