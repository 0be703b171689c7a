"""A generated log of a taproom, with what `tafa_next` should find planted in it.

Users keep to two styles. Beers come in series, which they drink in order. Cider is a niche. New beers keep
arriving, and draw users at once. Users try other styles now and then, and hate those.
"""

import random

import pyarrow as pa
import pyarrow.parquet as pq

STYLES = ["stout", "lager", "sour", "porter", "wheat", "bitter", "cider"]
SERIES, LENGTH, DAYS, DAY = 8, 4, 100, 86_400
ARRIVING = 16  # beers of each style but cider, one every six days; the last have no rows yet


def beer(style, series, place):
    return f"{style}-{series}-{place}"


def catalogue():
    ids = [beer(style, n, place) for style in STYLES for n in range(SERIES) for place in range(LENGTH)]
    ids += [beer(style, "new", n) for style in STYLES[:-1] for n in range(ARRIVING + 3)]
    return [{"item_id": id_, "style": id_.split("-")[0]} for id_ in ids]


def log(users=900):
    rng, rows = random.Random(0), []
    for user in range(users):
        own = rng.sample(STYLES[:-1], 2)
        if user % 15 == 0:
            own[0] = "cider"
        drunk = {}
        for day in sorted(rng.sample(range(DAYS), 7)):
            style, luck, rating = rng.choice(own), rng.random(), rng.choice([4, 5])
            if luck < 0.2:
                style, rating = rng.choice([other for other in STYLES[:-1] if other not in own]), 0.5
            first = rng.randrange(LENGTH - 1)
            series = int(SERIES * rng.random() ** 1.5)
            visit = [beer(style, series, place) for place in range(first, first + 1 + (rating > 1))]
            if luck > 0.7 and style != "cider":
                visit = [beer(style, "new", day // 6)]
            for place, item in enumerate(visit):
                drunk.setdefault(item, (rating, 1.7e9 + day * DAY + rng.randrange(600) + 600 * place))
        rows += [
            {"user_id": f"u{user}", "item_id": item, "rating": rating, "timestamp": time}
            for item, (rating, time) in drunk.items()
        ]
    return rows


def write(folder, users=900):
    """Returns the words that name the files."""
    for name, rows in ("log", log(users)), ("beers", catalogue()):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
    return f"data={folder}/log.parquet", f"items={folder}/beers.parquet"
