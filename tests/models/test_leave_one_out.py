"""An explanation reads a long history once, and gives what scoring it again without each item would."""

import random

import numpy as np
import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.item_scoring import without_each
from tests import event_logs
from tests.helpers import SMALL_NEXT, prepared_users, run, task_for

ITEMS = 90
WORDS = ["smoky", "sweet", "bitter", "thin", "rich", "sour"]


def generated_rows(repeats):
    """Histories are longer than what the recent features read, and some rows share a moment."""
    rng = random.Random(0)
    rows = []
    for user in range(40):
        draw = rng.choices if repeats else rng.sample
        for item in draw(range(30 if repeats else ITEMS), k=rng.randrange(5, 45)):
            row = {
                "user_id": f"u{user}",
                "item_id": f"i{item}",
                "timestamp": 1.7e9 + 86_400 * rng.randrange(60),
            }
            if not repeats:
                row |= {"rating": rng.randrange(1, 6), "text": " ".join(rng.sample(WORDS, 2))}
            rows.append(row)
    return rows


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    entries = [{"item_id": f"i{n}", "kind": f"k{n % 5}", "price": 1.5 * n} for n in range(ITEMS)]
    profiles = [{"user_id": f"u{n}", "country": "FR" if n % 2 else "DE"} for n in range(40)]
    tables = [
        f"{key}={event_logs.write(folder / f'{key}.parquet', rows)}"
        for key, rows in [("items", entries), ("profiles", profiles)]
    ]
    for name in "reviews", "orders":
        data = event_logs.write(folder / f"{name}.parquet", generated_rows(repeats=name == "orders"))
        run("prepare", f"data={data}", *tables, "vectors=none", f"out={folder / name}")
    return folder


def shaken_model(name, data, words):
    task = task_for(name, data, *SMALL_NEXT, "model.window=3", *words)
    model = task.model.eval()
    task.finish()
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.forget_generator()
    return model


@pytest.mark.parametrize(
    "name, data, words",
    [
        ("tafa_next", "reviews", []),
        ("tafa_next", "reviews", ["model.baskets=false", "model.tied=false", "model.ratings=false"]),
        ("tafa_next", "reviews", ["model.times=false", "model.cooccurrence=false", "model.user_text=false"]),
        ("tafa_next", "orders", []),
        ("tafa_next", "orders", ["model.times=false"]),
        ("tafa_rank", "reviews", []),
    ],
)
def test_leaving_an_item_out_equals_reading_the_rest_again(prepared, monkeypatch, name, data, words):
    model = shaken_model(name, prepared / data, words)
    assert model.reads_repeats == (name == "tafa_next" and data == "orders")
    if model.reranks:
        store = model.feature_store
        monkeypatch.setattr(type(store), "constants", store.constants._replace(hop_items=6, recent_rows=5))
    users = model.rows_read(Histories.from_table(prepared_users(prepared / data)), "test")
    rng = np.random.default_rng(0)
    for number in range(8):
        user = users.take(np.array([number]))
        user = user.where(np.arange(len(user.liked)) < (number if number < 3 else ITEMS))
        items = user.items.values
        rows = np.sort(np.unique(items, return_index=True)[1])[number % 2 :]
        (copies,) = without_each(user, items[rows])
        expected = model.user_vectors(copies)
        np.testing.assert_allclose(model.vectors_without(user, rows), expected, atol=1e-4)

        for item in (*items[:1], rng.integers(ITEMS)) if model.reranks else ():
            generator = model.candidate_generator()
            parts = rng.normal(size=(len(copies), len(model.parts))).astype(np.float32)
            plain = generator(copies, Ragged.singles(np.full(len(copies), item)), lambda _, own=parts: own)
            found = generator.candidates_without(user, rows, item, parts)
            np.testing.assert_allclose(found.features, plain.features, atol=1e-3)
            np.testing.assert_allclose(found.scores, plain.scores, atol=1e-3)
