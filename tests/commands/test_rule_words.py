"""How a list rule's words and values are read."""

import numpy as np
import pyarrow as pa

from dist_rec.config.rule_words import split_rule_words
from dist_rec.data.catalogue.table import KIND, Catalogue
from dist_rec.recommend.conditions import matching


def test_words_are_taken_as_they_are_written():
    words = [
        "where.a=[x, 'y,z',null,\"null\"]",
        "where.b.max=007",
        "where.c=a,b",
        "where.d=null",
        "show=e",
        "k=1",
    ]
    where = {"a": ["x", "y,z", None, "null"], "b.max": "007", "c": "a,b", "d": [None]}
    assert split_rule_words(words) == ({"where": where, "max_per": {}, "show": ["e"]}, ["k=1"])


def test_a_day_covers_its_times_and_truth_values_have_any_case():
    moments = pa.array(["2020-01-30 23:59:59", "2020-01-31 00:00:00", "2020-01-31 23:59:59", None])
    table = pa.table({"item_id": list("abcd")})
    table = table.append_column(
        pa.field("at", pa.timestamp("us"), metadata={KIND: "date"}), [moments.cast("timestamp[us]")]
    )
    table = table.append_column(
        pa.field("on", pa.bool_(), metadata={KIND: "category"}), [[True, False, None, True]]
    )
    for where, expected in [
        ({"at": "2020-01-31"}, "bc"),
        ({"at.max": "2020-01-31"}, "abc"),
        ({"at": {"min": "2020-01-31T01:00:01+01:00"}}, "c"),
        ({"on": True}, "ad"),
        ({"on": "FALSE"}, "b"),
        ({"on.not": False}, "acd"),
        ({"on": []}, ""),
    ]:
        assert "".join(np.array(list("abcd"))[matching(Catalogue(table), where)[0]]) == expected
