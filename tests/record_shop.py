"""A generated record shop, whose catalogue has every kind of column, for the tests of the list rules."""

import random
from collections import Counter, defaultdict
from datetime import date, timedelta

GENRES = ["jazz", "folk", "metal (NWOBHM)", "x' OR '1'='1"]
WORDS = ["saxophone swing brass", "banjo ballad fiddle", "riff amplifier thrash", "techno synth beat"]
MOODS = ["calm", "loud", "warm", "dark", "raw"]
ITEMS, WITH_ROWS, USERS = 96, 80, 120
FORMULA = '=HYPERLINK("http://example.invalid")'


def entry(number):
    """Items take the genres in turn. Some have no value in a column, and item 7 is not in the catalogue."""
    rng = random.Random(number)
    # No two titles are the same, since rounding would settle their tie.
    mood = " ".join(word for bit, word in enumerate(MOODS) if (number // 4) >> bit & 1)
    return {
        "item_id": f"i{number:02d}",
        "title": FORMULA if number == 1 else f"{WORDS[number % 4]} {mood}".strip(),
        "genre": GENRES[number % 4],
        "label": rng.choice(["007", "b", "c", "d", "e", "f", None]),
        "tags": rng.choice([None, rng.sample(["live", "mono", "@home", "rare"], rng.randrange(3))]),
        "price": rng.choice([None, 0.0, 2.5, 5.0, 9.5]),
        "Release Date": rng.choice([None, date(2020, 1, 1) + timedelta(number)]),
        "score": number,
    }


ENTRIES = [entry(number) for number in range(ITEMS) if number != 7]
BY_ID = defaultdict(dict, {row["item_id"]: row for row in ENTRIES})


def generated_rows():
    """User n likes the genre n % 4. Items 72 to 79 have a row or two, and i10 is the hit of the last days."""
    rng, rows = random.Random(0), []
    for user in range(USERS):
        own = rng.sample(range(user % 4, 72, 4), 9) + rng.sample(range(72), 2)
        for item in dict.fromkeys(own + ([72 + user % 8] if user < 12 else [])):
            row = {"user_id": f"u{user}", "item_id": f"i{item:02d}", "text": WORDS[item % 4]}
            row["text"] += f" {MOODS[item % 5]}" if rng.random() < 0.3 else ""
            rows.append(row | {"timestamp": 1e9 + (1e6 if item == 10 else rng.randrange(10**5))})
    return [row | {"split": "valid" if number % 20 == 3 else "train"} for number, row in enumerate(rows)]


ROWS = generated_rows()
SEEN = defaultdict(set)
for _row in ROWS:
    SEEN[_row["user_id"]].add(_row["item_id"])
FITTED = Counter(row["item_id"] for row in ROWS if row["split"] == "train")
ALL_IDS = [f"i{number:02d}" for number in range(ITEMS)]
