"""A tiny generated log with one user who will be erased, and ways to look into what is stored."""

import random

import pyarrow as pa
import pyarrow.parquet as pq

from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location

GONE, SECRET = "zelda-quux", "xyzzyplugh"  # her id, and a word that only she writes
ITEMS = [f"tea-{number:02d}" for number in range(24)]
DAY = 86_400


def log(first_day, days, users=40):
    """Each user takes another item every day, so no user and item come twice."""
    rows = []
    for user in [GONE, *(f"u{number}" for number in range(users))]:
        rng = random.Random(user)
        order = sorted(ITEMS, key=lambda item: rng.random() * (3 + ITEMS.index(item)))
        for day in range(first_day, first_day + days):
            text = f"{SECRET} brew" if user == GONE else f"{order[day]} {('smoky', 'sweet')[day % 2]}"
            time = 1.7e9 + day * DAY + rng.randrange(DAY)
            rows.append(
                {"user_id": user, "item_id": order[day], "rating": 5, "timestamp": time, "text": text}
            )
    return rows


OLD, MONDAY, TUESDAY, WEDNESDAY = log(0, 8), log(8, 1), log(9, 1), log(10, 1)


def pairs(*logs, without=()):
    rows = [(row["user_id"], row["item_id"]) for rows in logs for row in rows]
    return sorted(pair for pair in rows if not set(pair) & set(without))


def served_pairs(run):
    """The users and items of the served version's rows, which its data must have too."""
    bundle = Bundle.open(Location.of(str(run)))
    served, stored = (
        sorted(
            (user["user_id"], ids[item])
            for ids in [bundle.catalogue.ids.to_pylist()]
            for table in source.shards("users").read(["user_id", "items"])
            for user in table.to_pylist()
            for item in user["items"]
        )
        for source in (bundle, Prepared.open(bundle.prepared))
    )
    assert served == stored
    return served


def traces(*folders, words=(GONE, SECRET)):
    """The files that have one of the words, in their bytes or in their decoded tables."""
    found = []
    for file in (file for folder in folders for file in Location.of(str(folder)).files()):
        content = file.read_bytes()
        if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
            content += repr(pq.read_table(pa.BufferReader(content)).to_pydict()).encode()
        elif content.startswith(b"ARROW1") and content.endswith(b"ARROW1"):
            content += repr(pa.ipc.open_file(content).read_all().to_pydict()).encode()
        if any(word.encode() in content for word in words):
            found.append(file.uri)
    return found
