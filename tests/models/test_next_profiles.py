"""`tafa_next`'s re-ranker reads the lift of a user's profile."""

import random

import numpy as np

from dist_rec import fit

COUNTRIES = ["FR", "DE", "ES"]
USERS = [f"u{number:03d}" for number in range(600)]
PROFILES = [{"user_id": user, "country": COUNTRIES[number % 3]} for number, user in enumerate(USERS)]
SMALL = {"dim": 8, "sequence_dim": 8}


def generated_log():
    """Everyone begins with a basic item, which says nothing of them, and goes on with their country's."""
    rng = random.Random(0)
    rows = []
    for number, user in enumerate(USERS):
        split = ["train", "train", "valid", "test"][number // 3 % 4]
        start = 1.7e9 + rng.randrange(10**7)
        rows.append(
            {"user_id": user, "item_id": f"basic-{rng.randrange(4)}", "timestamp": start, "split": "train"}
        )
        own = f"{COUNTRIES[number % 3]}-{rng.randrange(8)}"
        rows.append({"user_id": user, "item_id": own, "timestamp": start + 3600, "split": split})
    return rows


def countries(results):
    return {row["item_id"][:2] for row in results.to_list()}


def test_a_profile_helps_where_a_history_says_little(tmp_path):
    log = generated_log()
    model = fit("tafa_next", log, profiles=PROFILES, epochs=1, refit=False, model=SMALL, out=tmp_path / "run")
    assert model.metrics["test"]["recall@10"]["mean"] > 0.9  # a history alone gives 10 of 24
    for country in COUNTRIES:
        assert countries(model.recommend_new(["basic-0"], 5, profile={"country": country})) == {country}

    user = USERS[10]  # who is German, and has only a test row of their country
    own = [row for row in log if row["user_id"] == user]
    stored = model.recommend(user, 5).to_pandas()
    for same in model.recommend_new([], 5, user=user), model.recommend_new(own, 5, profile={"country": "DE"}):
        np.testing.assert_allclose(same.to_pandas().score, stored.score, atol=1e-3)
    assert countries(model.recommend_new([], 3, user=user, profile={"country": "FR"})) == {"FR"}
    assert model.explain(["basic-0", "basic-1"], "FR-0").drivers

    model = model.update(profiles=[{"user_id": user, "country": "ES"}], epochs=0, force=True)
    assert countries(model.recommend(user, 3)) == {"ES"}
