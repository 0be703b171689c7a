"""Generated event logs, each with what a model should find planted in it.

Every generator is seeded and returns rows as dicts, oldest first. `write` makes a file of them.
"""

import random

import pyarrow as pa
import pyarrow.parquet as pq

START = 1_700_006_400  # a midnight
DAY = 86_400
AISLES = ["bakery", "dairy", "drinks", "garden", "pantry", "pets"]
STAPLES = [f"{aisle}-staple-{n}" for aisle in AISLES for n in range(8)]
DURABLES = [f"{aisle}-durable-{n}" for aisle in AISLES for n in range(20)]
COMPLEMENTS = {item: item.replace("durable", "accessory") for item in DURABLES}
PAGES = [f"{aisle}-page-{n}" for aisle in AISLES for n in range(25)]
NEXT_PAGE = {page: PAGES[place - place % 25 + (place + 7) % 25] for place, page in enumerate(PAGES)}


def aisle_of(item):
    return item.split("-")[0]


def habits(user):
    """Return the staples of a user of `orders`, each with the days that it lasts them."""
    rng = random.Random(f"habits of {user}")
    staples = [item for item in STAPLES if aisle_of(item) in _own_aisles(user)]
    return {item: rng.choice([7, 14, 21, 28]) for item in rng.sample(staples, 4)}


def orders(users=200, days=112, seed=0):
    """Return a shop's order lines, with `basket_id` and `quantity`.

    Each user keeps to two aisles, shops once a week, and rebuys their `habits` when those run out.
    Nobody buys one of the `DURABLES` twice. Four in five come with their item of `COMPLEMENTS`, which is
    never sold alone. One in twenty is returned two days later, as a row of negative quantity.
    """
    rng = random.Random(seed)
    rows = []
    for number in range(users):
        user = f"u{number}"
        intervals = habits(user)
        first_day = rng.randrange(21)
        due = {item: first_day + rng.randrange(interval) for item, interval in intervals.items()}
        unbought = [item for item in DURABLES if aisle_of(item) in _own_aisles(user)]
        for day in range(first_day, days, 7):
            time = START + day * DAY + rng.randrange(8 * 3600, 20 * 3600)
            lines = {item: rng.randint(1, 4) for item in intervals if due[item] <= day}
            due |= {item: day + intervals[item] for item in lines}
            if unbought and rng.random() < 0.5:
                durable = unbought.pop(_skewed(rng, len(unbought)))
                lines[durable] = 1
                if rng.random() < 0.8:
                    lines[COMPLEMENTS[durable]] = 1
                if rng.random() < 0.05 and day + 2 < days:
                    rows.append(
                        _row(user, durable, time + 2 * DAY, basket_id=f"r{number}-{day}", quantity=-1)
                    )
            for item in rng.sample(list(lines), len(lines)):
                rows.append(_row(user, item, time, basket_id=f"o{number}-{day}", quantity=lines[item]))
    return _by_time(rows)


def funnel(users=200, days=112, seed=0):
    """Return the events `click`, `cart` and `purchase`, with a `session_id` for each visit.

    Everyone clicks the first three of the `DURABLES` most, and nobody buys those. Users buy only staples of
    their two aisles, each of which they clicked and put in the cart in that visit or the one before.
    """
    rng = random.Random(seed)
    rows = []
    for number in range(users):
        user = f"u{number}"
        staples = [item for item in STAPLES if aisle_of(item) in _own_aisles(user)]
        cart = []
        for day in sorted(rng.sample(range(days), 7)):
            browsed = staples[_skewed(rng, len(staples))]
            clicked = [rng.choice(DURABLES[:3]), rng.choice(DURABLES), browsed]
            events = [("click", item) for item in rng.sample(clicked, 3)]
            events += [("purchase", item) for item in cart]
            cart = []
            if rng.random() < 0.6:
                events.append(("cart", browsed))
                if rng.random() < 0.4:
                    events.append(("purchase", browsed))
                else:
                    cart.append(browsed)
            time = START + day * DAY + rng.randrange(8 * 3600, 20 * 3600)
            for step, (event, item) in enumerate(events):
                rows.append(_row(user, item, time + 60 * step, event=event, session_id=f"v{number}-{day}"))
    return _by_time(rows)


def sessions(count=1500, seed=0):
    """Return anonymous sessions of two to eight views, an hour apart. A session is its own `user_id`.

    A view is the `NEXT_PAGE` of the one before in 55% of the steps and an earlier page of the session in
    20%. Otherwise it is any of the `PAGES` of the session's aisle.
    """
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        aisle = rng.choice(AISLES)
        pages = [page for page in PAGES if aisle_of(page) == aisle]
        viewed = [pages[_skewed(rng, len(pages))]]
        for _ in range(1 + _skewed(rng, 7)):
            luck = rng.random()
            if luck < 0.55:
                viewed.append(NEXT_PAGE[viewed[-1]])
            else:
                viewed.append(rng.choice(viewed if luck < 0.75 else pages))
        for step, page in enumerate(viewed):
            rows.append(_row(f"s{number}", page, START + 3600 * number + 30 * step))
    return rows


def catalogue():
    """Return an entry for every item of the three logs."""
    return [
        {"item_id": item, "title": item.replace("-", " "), "aisle": aisle_of(item)}
        for item in [*STAPLES, *DURABLES, *COMPLEMENTS.values(), *PAGES]
    ]


def write(path, rows):
    """Write the rows as Parquet, and return the path."""
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def _own_aisles(user):
    return random.Random(f"aisles of {user}").sample(AISLES, 2)


def _skewed(rng, count):
    """Draw a number below `count`, the low ones more often."""
    return int(count * rng.random() ** 2)


def _row(user, item, time, **cells):
    return {"user_id": user, "item_id": item, "timestamp": time, **cells}


def _by_time(rows):
    return sorted(rows, key=lambda row: row["timestamp"])
