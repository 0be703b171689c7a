"""The stored index of ids finds what the one in memory does."""

import numpy as np
import pyarrow as pa
import pytest

from dist_rec.core.errors import DistRecError
from dist_rec.data.id_index import IdIndex, id_arrays, id_keys
from dist_rec.data.known_ids import KnownIds, spelling_key, spelling_keys

# The last two have the same CRC-32.
KNOWN = ["7", "007", "0012", "sku-1", "AB-2", "aB3", "Zoë", "@a", " x y", "1e5", "-", "plumless", "buckeroo"]
GIVEN = [
    *KNOWN,
    "07",
    "12.0",
    "SKU-1",
    "ab-2",
    "AB3",
    "zoe\u0308",
    "'@a",
    "x y",
    "",
    "8",
    "PLUMLESS",
    "\ud800",
]


def outcome(ids, given):
    try:
        return ids.find(given, "the id")
    except DistRecError as error:
        return str(error)


@pytest.mark.parametrize("of_users", [False, True])
@pytest.mark.parametrize("known", [KNOWN, KNOWN[:4], [*KNOWN, "ab3"], []])
def test_every_spelling_is_found_as_in_memory(known, of_users):
    ids = pa.array(["unread", *known], pa.string())[1:]
    index = IdIndex(id_arrays(ids, of_users))
    plain = KnownIds(ids, set(known), of_users)
    assert [outcome(index, given) for given in GIVEN] == [outcome(plain, given) for given in GIVEN]
    assert [index.get(name) for name in known] == list(range(len(known)))
    assert index[np.arange(len(known))].tolist() == index.texts.to_pylist() == known
    assert spelling_keys(ids).to_pylist() == list(map(spelling_key, known))


def test_appended_and_later_ids_are_found():
    ids = pa.array(["a", "b", "c"])
    keys = {"id_keys": np.sort(id_keys(ids[:2])), "id_added_keys": id_keys(ids[2:], first=2)}
    index = IdIndex(id_arrays(ids, of_users=True) | keys)
    assert index.numbers(pa.array(["c", "d", "a"])).to_pylist() == [2, None, 0]
    assert index.find("C", "the user") == "c"
    listed = index.followed_by(IdIndex(id_arrays(pa.array(["D"]), of_users=True)))
    assert (len(listed), listed.get("D"), listed.get("c")) == (4, 3, 2)
    assert listed.find("C", "the user") is None
