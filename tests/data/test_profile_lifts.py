"""Cohorts, and how much more they like each item, on generated likes."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.data.catalogue.table import KIND, Catalogue
from dist_rec.data.profiles.cohorts import Cohorts
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.models.lift_counts import lifts_of
from dist_rec.parallel.world import World
from dist_rec.recommend import by_profile

ITEMS = 60
USERS = 600
# Cohorts 0 to 2 are tastes, 3 to 5 the same again, 6 to 8 noise, and 9 and 10 the entries of a list.
COLUMNS = np.array([0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3])


def generated(seed=0):
    """Return each user's likes and cohorts. A list's first entry goes with the last three items."""
    rng = np.random.default_rng(seed)
    likes = []
    members = []
    for user in range(USERS):
        taste = user % 3
        entries = [cohort for cohort in (9, 10) if rng.random() < 0.5]
        odds = 1 / np.arange(3, ITEMS + 3) * np.where(np.arange(ITEMS) % 3 == taste, 4, 1)
        odds[-3:] *= 8 if 9 in entries else 0.1
        likes.append(rng.choice(ITEMS, 6, replace=False, p=odds / odds.sum()).tolist())
        members.append([taste, 3 + taste, 6 + rng.integers(3), *entries] if user % 10 else [])
    return likes, members


def measured(likes, members, columns=COLUMNS):
    likes = Ragged.from_lists(likes)
    times = np.full(len(likes.values), np.nan)
    whole, own = lifts_of(
        likes, times, Ragged.from_lists(members), columns, ITEMS, World(torch.device("cpu"))
    )
    return ProfileLifts(whole | own)


def plain_log_lift(arrays, likes, members, cohorts, item, own):
    compared = [items for items, profile in zip(likes, members, strict=True) if profile]
    entries = Counter(COLUMNS[cohorts])
    total = 0
    for cohort in cohorts:
        theirs = [items for items, profile in zip(likes, members, strict=True) if cohort in profile]
        share = sum(map(len, theirs)) / sum(map(len, compared))
        expected = share * max(0, sum(item in items for items in compared) - own)
        observed = sum(item in items for items in theirs) - own
        if observed < 2:
            observed = expected / (1 + expected)
        prior = arrays["priors"][cohort]
        lift = (observed + prior) / (expected + prior)
        total += arrays["weights"][cohort] / entries[COLUMNS[cohort]] * math.log(lift)
    return total


def test_lifts_equal_a_plain_count():
    likes, members = generated()
    lifts = measured(likes, members)
    users = np.arange(12)
    profiles = Ragged.from_lists(members).take(users)
    listed = Ragged.repeated(np.arange(ITEMS), len(users))
    stored = SimpleNamespace(numbers=users, cohorts=None, positives=Ragged.from_lists(likes).take(users))

    def plain(leaves_out):
        return [
            plain_log_lift(
                lifts.arrays, likes, members, members[user], item, leaves_out and item in likes[user]
            )
            for user in users
            for item in range(ITEMS)
        ]

    assert lifts.of_all_items(lifts.weighted(profiles)).ravel() == pytest.approx(plain(False), abs=1e-5)
    assert lifts.of_listed(profiles, listed) == pytest.approx(plain(False), abs=1e-5)
    assert lifts.of_candidates(stored, listed) == pytest.approx(plain(True), abs=1e-5)


def test_noise_gets_no_say_and_two_copies_of_a_column_share_one():
    lifts = measured(*generated())
    by_taste, twice, with_noise = (
        lifts.of_all_items(lifts.weighted(Ragged.from_lists([cohorts])))[0] for cohorts in ([0], [0, 3], [6])
    )
    is_theirs = np.arange(ITEMS) % 3 == 0
    assert twice[is_theirs].mean() - twice[~is_theirs].mean() == pytest.approx(math.log(4), abs=0.3)
    assert np.abs(by_taste).sum() < 0.7 * np.abs(twice).sum()
    assert np.abs(with_noise).max() < 0.05


def test_a_cohort_shows_nothing_that_only_one_of_its_users_has():
    likes, members = generated()
    likes = [[item for item in items if item > 1] for items in likes]
    likes[1].append(0)  # of taste 1
    likes[2].append(1)  # of taste 2
    lifts = measured(likes, members)
    scores = lifts.of_all_items(lifts.weighted(Ragged.from_lists([[1, 4], [2, 5]])))
    assert (scores[:, 0] == scores[:, 1]).all()
    profiles = Ragged.from_lists([[1, 4], [2, 5]])
    assert lifts.of_listed(profiles, Ragged.repeated(np.arange(2), 2)) == pytest.approx(scores[:, :2].ravel())
    for cohort in range(len(COLUMNS)):
        assert len(set(lifts.of_cohort(cohort, np.arange(2))[0])) == 1


def test_scoring_the_bestsellers_first_changes_no_list(monkeypatch):
    likes, members = generated()
    rng = np.random.default_rng(0)
    popularity = 1000 / rng.permutation(np.arange(1, ITEMS + 1))
    lists = by_profile.ByProfile(measured(likes, members), popularity, popularity)
    profiles = Ragged.from_lists(members[:30])
    searches = [
        (profiles, k, Ragged.from_lists(likes[:30]), allowed)
        for k in (1, 3, 25)
        for allowed in (None, rng.random(ITEMS) < 0.5)
    ]
    expected = [lists.search(*search) for search in searches]
    monkeypatch.setattr(by_profile, "_BESTSELLERS", 20)
    for search, plain in zip(searches, expected, strict=True):
        found = lists.search(*search)
        assert found.items.values.tolist() == plain.items.values.tolist()
        assert found.scores == pytest.approx(plain.scores, rel=1e-5)


@pytest.mark.parametrize(("size", "has_say"), [(4, False), (8, True), (USERS - 4, False)])
def test_a_cohort_needs_five_users_in_it_and_five_outside(size, has_say):
    likes = [[0, 1, 2] if user < size else [3, 4, 5] for user in range(USERS)]
    lifts = measured(likes, [[0] if user < size else [] for user in range(USERS)], np.array([0]))
    assert lifts.arrays["weights"].any() == (len(lifts.arrays["cells"]) > 1) == has_say


def cohorts_of(kind, values):
    schema = pa.schema(
        [("user_id", pa.string()), pa.field("x", pa.array(values).type, metadata={KIND: kind})]
    )
    return Cohorts.of(Catalogue(pa.table([list(map(str, range(len(values)))), values], schema=schema)))


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (list(range(100)), 10),
        ([0] * 850 + list(range(150)), 3),
        ([1, 7, 9] * 5 + [8, None], 3),
        ([None, 1.5], 0),
    ],
)
def test_a_request_s_number_finds_the_cohort_that_a_file_s_has(values, count):
    cohorts, members = cohorts_of("number", values)
    found = [None if value is None else cohorts.of_number("x", value) for value in values]
    assert len(cohorts) == count
    assert [members[user].tolist() for user in range(len(values))] == [
        [] if n is None else [n] for n in found
    ]


def test_spellings_are_one_cohort_and_rare_values_none():
    cohorts, members = cohorts_of("list", [["FR", "fr"]] * 3 + [["fr", "Tuvalu"]] * 2 + [None])
    assert cohorts.table["key"].to_pylist() == ["fr"]
    assert members.lengths.tolist() == [1] * 5 + [0]
