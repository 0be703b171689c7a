"""`profiles=`, from the file to the lists, and through updates and erasures."""

import random
from collections import defaultdict
from datetime import date

import pyarrow.parquet as pq
import pytest

from dist_rec import DistRecError, fit, load
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.profiles import SavedProfiles
from dist_rec.storage.storage import Location
from tests.helpers import run, write_csv
from tests.live_runs import traces
from tests.serving import server

COUNTRIES = ["FR", "DE", "Spain"]
ITEMS = [f"item-{number:02d}" for number in range(30)]
CATALOGUE = [{"item_id": item, "shelf": f"shelf {n % 2}"} for n, item in enumerate([*ITEMS, "brand-new"])]
USERS = [f"user-{number:03d}" for number in range(120)]
LURKER = "lurker-zed"  # who has a profile and no row


def favourites(country):
    return set(ITEMS[COUNTRIES.index(country) :: 3])


def generated_log():
    """A user mostly takes their country's items. The last thirty users come only in the test period."""
    rng = random.Random(0)
    rows = []
    for number, user in enumerate(USERS):
        own = favourites(COUNTRIES[number % 3])
        order = sorted(ITEMS, key=lambda item: rng.random() * (1 if item in own else 8))
        for place, item in enumerate(order[:6]):
            split = "test" if number >= 90 else "valid" if place == 5 else "train"
            time = 1.7e9 + 1e6 * ["train", "valid", "test"].index(split) + rng.randrange(10**6)
            rows.append({"user_id": user, "item_id": item, "timestamp": time, "split": split})
    return rows


def profile_of(number, user):
    return {
        "user_id": user,
        "Home Country": "Tuvalu" if number == 3 else COUNTRIES[number % 3],
        "tier": number % 3 + 7,
        "joined": date(2020 + number % 3, 1 + number % 11, 1 + number % 23).isoformat(),
        "email": f"{user}@secret.example",
        "first_name": ["Annabelle", "Bartholomew"][number % 2],
        "loyalty_id": 990_000_000 + number,
        "Telefon": f"+49 7777 {1000 + number}",
    }


LOG = generated_log()
PROFILES = [profile_of(number, user) for number, user in enumerate([*USERS, LURKER])]
COUNTRY_ONLY = [{"user_id": row["user_id"], "country": row["Home Country"]} for row in PROFILES]


def ids(results):
    return [row["item_id"] for row in results.to_list()]


def country_served(model, user):
    [country] = [
        one for one in COUNTRIES if set(ids(model.recommend(user, 4, unknown="fail"))) <= favourites(one)
    ]
    return country


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiles")
    profiles = write_csv(folder / "profiles.csv", PROFILES)
    return fit("rp3beta", LOG, profiles=profiles, items=CATALOGUE, refit=False, out=folder / "run")


@pytest.fixture
def ours(tmp_path, monkeypatch):
    """The folder of everything that dist_rec writes."""
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "ours" / "storage"))
    return tmp_path / "ours"


def test_a_visitor_gets_what_users_like_them_take(shop):
    for number, country in enumerate(COUNTRIES):
        profile = {"Home Country": country, "tier": 7 + number, "joined": f"{2020 + number}-06-15"}
        assert set(ids(shop.recommend_new([], 5, profile=profile))) <= favourites(country)


def test_a_model_that_cannot_read_a_visitor_s_history_takes_their_profile(shop, tmp_path):
    settings = {"epochs": 1, "refit": False, "device": "cpu", "model": {"dim": 4}}
    other = fit("cdae", LOG, profiles=PROFILES, out=tmp_path / "run", **settings)
    profile = {"home_country": "FR"}
    assert other.recommend_new([], profile=profile) == shop.recommend_new([], profile=profile)
    assert other.metrics["test"]["ndcg"] == shop.metrics["test"]["ndcg"]  # all of them are visitors


def test_a_value_matches_in_any_spelling_and_an_unknown_one_is_ignored(shop):
    expected = shop.recommend_new([], profile={"Home Country": "FR", "tier": 7})
    assert expected != shop.recommend_new([])
    for profile in (
        {"home_country": " fr ", "tier": "7"},
        {"HomeCountry": ["Fr", "Atlantis"], "Tier": 7.0, "joined": "", "email": "anyone@example.org"},
        {"home_country": "FR", "tier": "007", "joined": float("nan")},
    ):
        assert shop.recommend_new([], profile=profile) == expected
    for profile in {}, {"home_country": "Atlantis", "tier": 99}, {"home_country": "Tuvalu"}, {"tier": None}:
        assert shop.recommend_new([], profile=profile) == shop.recommend_new([])


@pytest.mark.parametrize(
    ("profile", "said"),
    [
        ({"home_county": "FR"}, "no column 'home_county'; the nearest is 'Home Country'"),
        ({"tier": "gold"}, "profile.tier: 'gold' is not a number"),
        ({"home_country": {"not": "FR"}}, "neither text nor a number"),
        ("FR", "must map columns to values"),
    ],
)
def test_a_profile_that_cannot_be_read_is_an_error(shop, profile, said):
    with pytest.raises(DistRecError, match=said):
        shop.recommend_new([], profile=profile)


def test_the_list_rules_hold(shop):
    profile = {"home_country": "DE", "tier": 8}
    everything = ids(shop.recommend_new([], 30, profile=profile))
    on_shelf = [item for item in everything[1:] if ITEMS.index(item) % 2]
    rules = {"where": {"shelf": "shelf 1"}, "deny": everything[:1]}
    assert ids(shop.recommend_new([], 5, profile=profile, **rules)) == on_shelf[:5]
    assert len(shop.recommend_new([], 5, profile=profile, max_per={"shelf": 2})) == 4
    assert ids(shop.recommend_new([], 4, profile=profile, new_share=0.25)) == [*everything[:3], "brand-new"]


def test_a_user_without_rows_is_known_by_their_profile(shop, tmp_path):
    given = shop.recommend_new([], profile={key: PROFILES[-1][key] for key in list(PROFILES[-1])[1:]})
    for unknown in "popular", "skip", "fail":
        found = shop.recommend(LURKER, unknown=unknown)
        assert (ids(found), found.unknown) == (ids(given), [])
    assert ids(shop.recommend_new([], user=LURKER)) == ids(shop.rank(LURKER, ITEMS))[:10] == ids(given)

    asked = write_csv(tmp_path / "asked.csv", [{"user_id": user} for user in (LURKER, "nobody", USERS[0])])
    barred = write_csv(tmp_path / "barred.csv", [{"user_id": USERS[1], "item_id": ITEMS[0]}])
    for words, count in ([], 121), ([f"users={asked}", "unknown=skip"], 2), ([f"exclude={barred}"], 121):
        run("export", f"run={shop.path}", "k=10", f"out={tmp_path / 'top.parquet'}", *words)
        lists = defaultdict(list)
        for row in pq.read_table(tmp_path / "top.parquet").to_pylist():
            lists[row["user_id"]].append(row["item_id"])
        assert (len(lists), lists[LURKER]) == (count, ids(given))


def test_the_server_takes_a_profile(shop):
    with server(shop.path) as client:

        def answer(**body):
            return client.post("/v1/recommend", json=body)

        expected = shop.recommend_new([], profile={"home_country": "Spain", "tier": 9}).to_list()
        assert (
            answer(profile={"home_country": "spain", "tier": 9, "joined": None}).json()["items"] == expected
        )
        assert answer(user_id=LURKER, unknown="fail").json()["items"] == shop.recommend(LURKER).to_list()
        refusal = answer(profile={"planet": "Mars"})
        assert refusal.is_client_error and "no column 'planet'" in refusal.text


def test_users_who_are_new_in_the_test_period_are_scored_as_visitors(shop, tmp_path):
    run("export", f"run={shop.path}", "split=test", "k=10", f"out={tmp_path / 'top.parquet'}")
    listed = {(row["user_id"], row["item_id"]) for row in pq.read_table(tmp_path / "top.parquet").to_pylist()}
    wanted = [(row["user_id"], row["item_id"]) for row in LOG if row["split"] == "test"]
    recall = sum(pair in listed for pair in wanted) / len(wanted)
    assert shop.metrics["test"]["recall@10"]["mean"] == pytest.approx(recall)
    assert recall > 0.7


def test_held_out_rows_do_not_reach_the_lifts_that_they_score(shop, tmp_path):
    moved = [
        row | {"item_id": ITEMS[ITEMS.index(row["item_id"]) - 1]} if row["split"] == "test" else row
        for row in LOG
    ]
    other = fit("rp3beta", moved, profiles=PROFILES, items=CATALOGUE, refit=False, out=tmp_path / "run")
    lists = []
    for number, model in enumerate([shop, other]):
        run("export", f"run={model.path}", "split=test", "k=10", f"out={tmp_path / f'{number}.parquet'}")
        lists.append(pq.read_table(tmp_path / f"{number}.parquet"))
    assert lists[0] == lists[1]


def test_nothing_that_identifies_people_is_stored(shop):
    assert not traces(
        shop.path.removesuffix("model"), words=("secret.example", "Annabelle", "990000001", "49 7777")
    )
    assert not traces(shop.path, words=("Tuvalu", "tuvalu", PROFILES[0]["joined"]))


@pytest.mark.parametrize(
    ("profiles", "said"),
    [
        (
            [row | {"user_id": f"crm-{n}"} for n, row in enumerate(PROFILES)],
            "lists none of the users.*'crm-0'",
        ),
        ([{key: row[key] for key in ("user_id", "email")} for row in PROFILES], "no column that groups"),
        ([*PROFILES, PROFILES[0] | {"tier": 9}], "contradicts itself"),
    ],
)
def test_a_file_that_cannot_help_stops_the_training(profiles, said, tmp_path):
    with pytest.raises(DistRecError, match=said):
        fit("popular", LOG, profiles=profiles, out=tmp_path / "run")


def test_profiles_follow_updates_rollbacks_and_retraining(ours):
    model = fit("popular", LOG, out=ours / "run")
    with pytest.raises(DistRecError, match="trained with profiles=FILE"):
        model.recommend_new([], profile={"country": "FR"})
    model = model.update(profiles=COUNTRY_ONLY)
    assert country_served(model, LURKER) == "FR"
    assert model.update(profiles=COUNTRY_ONLY).version == model.version

    model = fit("popular", LOG, profiles=COUNTRY_ONLY, out=ours / "run", replace=True)
    changes = [{"user_id": LURKER, "Country": "DE"}, {"user_id": "0042", "Country": "spain"}]
    model = model.update(profiles=changes)
    assert [country_served(model, user) for user in (LURKER, 42)] == ["DE", "Spain"]
    model = model.update(version="previous")
    assert country_served(model, LURKER) == "FR"
    model = model.update(profiles=[{"user_id": "third", "country": "FR"}])
    assert [country_served(model, user) for user in (LURKER, 42, "third")] == ["DE", "Spain", "FR"]

    newer = [*COUNTRY_ONLY, {"user_id": "third", "country": "DE"}]
    model = fit("popular", LOG, profiles=newer, out=ours / "run", replace=True)
    assert [country_served(model, user) for user in (LURKER, 42, "third")] == ["DE", "Spain", "DE"]


def test_an_erasure_removes_a_profile_from_every_copy_for_good(ours):
    gone = [LURKER, USERS[0]]
    model = fit("popular", LOG, profiles=COUNTRY_ONLY, out=ours / "run")
    model = model.update(profiles=[{"user_id": user, "country": "DE"} for user in gone])
    model = model.update(version="previous")
    for user in gone:
        assert traces(ours, words=[user])
        model = model.update(remove_users=[user])
        assert not traces(ours, words=[user])
    model.update(profiles=[*COUNTRY_ONLY, {"user_id": "another", "country": "DE"}])
    assert not traces(ours, words=gone)
    fit("popular", LOG, profiles=COUNTRY_ONLY, out=ours / "run", replace=True)
    assert not traces(ours, words=gone)
    assert load(ours / "run").recommend(gone).unknown == gone


def test_a_profile_stays_with_its_user_when_their_first_rows_come(ours):
    profiles = [*COUNTRY_ONLY, {"user_id": "0042", "country": "DE"}]
    model = fit("popular", LOG, profiles=profiles, refit=False, out=ours / "run")
    rows = [{"user_id": user, "item_id": ITEMS[-1], "timestamp": 1.704e9} for user in ("42", USERS[0])]
    bundle = Bundle.open(Location.of(model.update(rows, force=True).path))
    saved = SavedProfiles(bundle)
    numbers = bundle.ids("users").to_pylist()
    assert saved.ids.to_pylist() == [LURKER]
    for user, country in ("42", "DE"), (USERS[0], "FR"):
        assert saved.lifts.members[numbers.index(user)] == saved.of_values({"country": country})
