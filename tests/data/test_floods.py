"""One user cannot decide what is popular, in training or in an update. The log is generated."""

import random

import pytest

from dist_rec import fit

START = 1_700_000_000
HITS = {f"hit{number}" for number in range(10)}


def people():
    """The hits are new, so they lead only while the people's last rows count as recent."""
    rng = random.Random(0)
    rows = []
    for moment in range(2000):
        item = f"hit{rng.randrange(10)}" if moment > 1600 and moment % 4 else f"old{rng.randrange(40)}"
        rows.append({"user_id": f"u{rng.randrange(200)}", "item_id": item, "timestamp": START + moment})
    return rows


def bot(items):
    return [
        {"user_id": "bot", "item_id": f"spam{number % items}", "timestamp": START + 2000 + number}
        for number in range(3000)
    ]


def top(model, user):
    return {row["item_id"] for row in model.recommend(user, 10, seen="keep").to_list()}


@pytest.mark.parametrize(("items", "repeats"), [(3000, "strongest"), (10, "sum")])
def test_a_bot_takes_no_place_in_the_popular_lists(items, repeats, tmp_path):
    settings = {"repeats": repeats, "refit": True, "split_by": "random"}
    trained = fit("recent_popular", people() + bot(items), **settings)
    updated = fit("recent_popular", people(), out=tmp_path, **settings).update(bot(items))
    for model in trained, updated:
        assert top(model, "stranger") == top(model, "u0") == HITS
