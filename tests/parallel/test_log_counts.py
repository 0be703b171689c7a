"""Habits, votes, baskets and lifts of generated logs: on one rank and three, in full and added to."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dist_rec.commands.command import model_command_config
from dist_rec.commands.train.worker import new_task
from dist_rec.config import TrainConfig
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.basket_table import read_baskets
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.user_lists import UserLists
from dist_rec.data.prepared import Prepared
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.data.views import TrainingData
from dist_rec.models.basket_index import Sums
from dist_rec.models.basket_model import BasketModel
from dist_rec.models.bundle import Bundle
from dist_rec.models.lift_counts import ShownUsers, add_lifts, lifts_of
from dist_rec.models.list_index import ListIndex, Reach, index_lists, replace_lists
from dist_rec.models.nearest_sessions import SessionSearch
from dist_rec.models.tafa_next import habits, votes
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.counted_data import Change, CountedData
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.habits import Habits
from dist_rec.models.tafa_next.log_counts import add_logs, count_logs
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import write_changed
from dist_rec.parallel.world import World
from dist_rec.recommend.profiles import SavedProfiles
from dist_rec.storage.arrays import INDEX, StoredArrays
from dist_rec.storage.storage import Location
from dist_rec.training import basket_fit
from dist_rec.training.increment import Increment
from dist_rec.training.saving import save_bundle
from tests import event_logs
from tests.event_logs import DAY, START
from tests.helpers import leave_process_group, run, write_csv

ALONE = World(torch.device("cpu"))
CUT = START + 63 * DAY
NEWCOMER = "u7"
LOGS = {"orders": event_logs.orders(users=60, days=70), "funnel": event_logs.funnel(users=60, days=70)}
# Of three ranks, one has no user at all, and two have none with new rows.
TWO_USERS = [
    row
    for row in LOGS["orders"]
    if row["user_id"] == "u1" or (row["user_id"] == "u2" and row["timestamp"] < CUT)
]


def count_everything(folder, name, world):
    """Count the earlier rows, add the later ones, and count all of them in full."""
    out = folder / f"{name} on {world.size}"
    config = model_command_config(TrainConfig, ["popular"])
    tasks = [
        new_task(config, Prepared.open(folder / f"{name} {when}"), world, refit=True)
        for when in ("before", "after", "after")
    ]
    for task, kind in zip(tasks, ("earlier", "added", "full"), strict=True):
        task.scratch = folder / "scratch" / out.name / kind
        if kind == "added":
            task.increment = Increment(
                Bundle.open(out / "earlier"), tasks[0].data, task.data, task.data.changed_users()
            )
        if kind == "full":
            task.basket_network = tasks[0].basket_network
        task.model.fit(task.data, 0)
        save_bundle(task, out / kind)

    increment = tasks[1].increment
    spec = replace(FeatureSpec.of(TafaNextConfig(), increment.before.sizes), repeats=True)
    before, after = (CountedData.viewing(task.data, spec, world=world) for task in tasks[:2])
    users = increment.own_users(world)
    change = Change(
        replace(before, chosen=increment.rows_before(users, HISTORY_COLUMNS)),
        replace(after, chosen=increment.rows_after(users, HISTORY_COLUMNS)),
    )
    timeline = before.timeline()
    earlier = count_logs(before, timeline, out / "earlier logs")
    timeline = timeline.advanced(*(data.large_histories() for data in change), world.gather)
    add_logs(earlier, change, timeline, out / "added logs")
    count_logs(after, timeline, out / "same clock logs")
    count_logs(after, after.timeline(), out / "full logs")


def count_logs_on(folder, world):
    with patch.object(votes, "_SAMPLE", 3), patch.multiple(basket_fit, _FEWEST_BASKETS=30, _MOST_BASKETS=29):
        for name in *LOGS, "two users":
            count_everything(Location.of(folder), name, world)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=3)
    count_logs_on(folder, World.current(torch.device("cpu")))
    leave_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log_counts")
    plans = [
        {"user_id": f"u{n}", "aisle": event_logs.aisle_of(min(event_logs.habits(f"u{n}")))} for n in range(55)
    ]
    items = event_logs.write(folder / "items.parquet", event_logs.catalogue())
    for name, rows in (LOGS | {"two users": TWO_USERS}).items():
        later = [row for row in rows if row["timestamp"] >= CUT]
        earlier = [row for row in rows if row["timestamp"] < CUT and row["user_id"] != NEWCOMER]
        if name in LOGS:
            later += [later[-1] | {"item_id": "novelty"}, later[-1] | {"user_id": NEWCOMER}]
        files = [f"data={event_logs.write(folder / 'log.parquet', earlier)}"]
        if name == "orders":
            files += [f"items={items}", f"profiles={write_csv(folder / 'users.csv', plans)}"]
        run("prepare", *files, "vectors=none", f"out={folder}/{name} before")
        new = Location.of(event_logs.write(folder / "new.parquet", later))
        add_rows(
            Prepared.open(Location.of(folder / f"{name} before")),
            [new],
            Location.of(folder / f"{name} after"),
        )
    count_logs_on(folder, ALONE)
    return folder


def stored(folder, *names):
    return StoredArrays.open(Location.of(folder.joinpath(*names)))


def saved(folder, name, kind):
    return Bundle.open(Location.of(folder / f"{name} on 1" / kind))


def all_rows(folder, name):
    return TrainingData.of(Prepared.open(Location.of(folder / f"{name} after")), refit=True)


def test_three_ranks_write_what_one_does(folder):
    torch.multiprocessing.spawn(rank_main, (folder,), nprocs=3)
    for name in *LOGS, "two users":
        one, three = (sorted((folder / f"{name} on {size}").rglob(INDEX)) for size in (1, 3))
        assert len(one) == len(three) > 15
        for files in zip(one, three, strict=True):
            expected, found = (stored(file.parent) for file in files)
            assert list(found) == list(expected)
            for key in expected:
                tolerance = 1e-5 if expected[key].dtype.kind == "f" else 0
                np.testing.assert_allclose(
                    found[key], expected[key], tolerance, tolerance, err_msg=f"{files} {key}"
                )


@pytest.mark.parametrize("name", LOGS)
def test_added_habits_are_those_of_a_full_count(folder, name):
    earlier, added, same_clock, full = (
        Habits(stored(folder, f"{name} on 1", f"{kind} logs", "habits"))
        for kind in ("earlier", "added", "same clock", "full")
    )
    assert earlier.now < CUT < added.now == full.now
    items = np.arange(len(earlier.items.gaps))
    for some in earlier, same_clock, full:
        some.items.work_out(items)
    with patch.object(habits, "_FEW_ITEMS", 0):
        for block in np.array_split(np.random.default_rng(0).permutation(len(added.items.gaps)), 9):
            added.items.work_out(np.append(block, block[:3]))
    for table in "features", "gaps", "quantities", "shares":
        np.testing.assert_allclose(getattr(added.items, table), getattr(same_clock.items, table), 2e-3, 2e-3)
    moved, left = (
        np.abs(some.items.features[items] - full.items.features[items]).mean() for some in (earlier, added)
    )
    assert left < 0.15 * moved


@pytest.mark.parametrize("name", LOGS)
def test_added_sessions_vote_as_those_of_a_full_count(folder, name):
    users = next(all_rows(folder, name).all_logs())
    found = []
    for kind in "added", "same clock":
        search = SessionSearch(stored(folder, f"{name} on 1", f"{kind} logs", "votes"))
        queries = search.queries(users.items, users.baskets, 0.7, 1.5)
        offsets, items, shares = search.votes(queries, 1000, 0.75, 0.7)
        found.append(np.zeros(queries.shape))
        found[-1][Ragged(items, offsets).owners, items] = shares
    assert found[0].any(1).all()
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize("name", LOGS)
def test_added_baskets_are_those_of_a_full_count(folder, name):
    earlier, added, full = (
        BasketModel.of(saved(folder, name, kind)).index for kind in ("earlier", "added", "full")
    )
    data = replace(all_rows(folder, name), targets=saved(folder, name, "full").targets)
    baskets = read_baskets(data, data.shards("users").read(HISTORY_COLUMNS))
    assert len(earlier.baskets) < len(added.baskets) == len(baskets.times)
    items = np.arange(full.item_count)
    users = np.arange(data.sizes.all_users)
    for read in lambda index: index.of_items(items, 4), lambda index: index.of_customers(users, 4):
        found, expected = (index.baskets.take(read(index).values) for index in (added, full))
        np.testing.assert_equal((found.values, found.offsets), (expected.values, expected.offsets))
    # A half-life is a share of the baskets of the last full count, so the two differ a little.
    for totals in lambda index: index.popularity(items), lambda index: index.baskets_and_lines(users):
        assert np.abs(totals(added) - totals(full)).sum() < 0.1 * totals(full).sum()
    assert added.total_weight == pytest.approx(added.item_weights(items).sum(), rel=1e-4)
    np.testing.assert_equal(added.attributes.offsets, full.attributes.offsets)


def test_added_lifts_have_the_counts_of_a_full_count(folder):
    versions = [saved(folder, "orders", kind) for kind in ("added", "full")]
    np.testing.assert_equal(*(dict(bundle.stored("profiles")) for bundle in versions))
    assert SavedProfiles(saved(folder, "orders", "earlier")).ids.to_pylist() == [NEWCOMER]
    of_logs = [stored(folder, "orders on 1", f"{kind} logs", "lifts") for kind in ("added", "full")]
    for arrays in [bundle.stored("lifts") for bundle in versions], of_logs:
        assert len(arrays[0]["added_cells"]) > 20
        added, full = map(ProfileLifts, arrays)
        cohorts, items = np.indices((len(arrays[1]["columns"]), len(arrays[1]["item_likes"]))).reshape(2, -1)
        np.testing.assert_allclose(
            added.counts(cohorts, items, False), full.counts(cohorts, items, False), 1e-5
        )
        np.testing.assert_equal(vars(added.members), vars(full.members))


def test_an_update_without_changed_users_changes_no_lift(folder, tmp_path):
    data = all_rows(folder, "orders")
    earlier = saved(folder, "orders", "full").stored("lifts")
    nobody = ShownUsers(data, data.users_numbered(np.zeros(0, int), HISTORY_COLUMNS))
    np.testing.assert_equal(
        dict(add_lifts(earlier, nobody, nobody, ALONE, Location.of(tmp_path))), dict(earlier)
    )
    none = Ragged.empty(0)
    own = lifts_of(none, np.zeros(0), none, earlier["columns"], data.sizes.items, ALONE)[1]
    assert all(array.dtype == earlier[name].dtype for name, array in own.items())


def as_lists(histories, users):
    """A history is a list of times and items."""
    lists = [(user, *one) for user in users for one in histories.get(user, [])]
    items = Ragged.from_lists([items for _, _, items in lists])
    owners, times = (
        np.array([one[place] for one in lists], kind) for place, kind in enumerate((np.int32, float))
    )
    return UserLists(items.with_values(items.values.astype(np.int32)), owners, times)


def test_the_index_gives_the_newest_lists_through_many_updates(tmp_path):
    rng = np.random.default_rng(0)
    histories = {user: [] for user in range(20)}
    for time in range(200):
        histories[rng.integers(20)].append((time, rng.integers(12, size=rng.integers(1, 5)).tolist()))
    lists = as_lists(histories, range(20))
    own = index_lists(lists, lists.times + 1, 12, range(20), Reach(5, 1), ALONE)
    arrays = write_arrays(Location.of(tmp_path / "full"), ALONE, own=own)
    assert len(arrays["weights"]) < 50
    for update in range(1, 12):
        users = sorted({*rng.integers(19 + update, size=3).tolist(), 19 + update})
        before = as_lists(histories, users)
        for user in users:
            history = histories.setdefault(user, [])
            carried = history.pop()[1] if history and rng.random() < 0.5 else []
            history.append((100 * (update + 1) + user, [*carried, int(rng.integers(12 + update))]))
        after = as_lists(histories, users)
        changes = replace_lists(arrays, before, after, after.times + 1, 12 + update, 20 + update, ALONE)
        assert len(changes["users"].rows) == len(users)
        arrays = write_changed(Location.of(tmp_path / str(update)), ALONE, arrays, {}, changes)
        index = ListIndex(arrays)
        newest_first = sorted((one for history in histories.values() for one in history), reverse=True)
        for item in range(12 + update):
            found = index.newest(index.by_item, np.array([item]), 5).values
            listed = [(index.weights[number] - 1, index.items[number].tolist()) for number in found]
            assert listed == [one for one in newest_first if item in one[1]][:5]
        latest = index.newest(index.by_user, np.array(list(histories)), 1).values
        assert [index.items[number].tolist() for number in latest] == [
            own[-1][1] for own in histories.values()
        ]


@pytest.mark.parametrize("width", [50, 2**20])
def test_sums_of_a_few_lists_equal_dense_ones(width):
    rng = np.random.default_rng(0)
    values = rng.integers(50, size=400) * (width // 50 & -1024 or 1)  # in a wide table, all want one slot
    lists = Ragged.from_lengths(values, np.full(100, 4))
    for chosen in np.zeros(0, int), rng.integers(100, size=20):
        weights = rng.random(len(chosen))
        expected = np.bincount(lists.take(chosen).values, weights.repeat(4), width)
        asked = np.append(values, [1, width - 1])
        assert Sums.of(lists, chosen, [weights], width).at(asked)[:, 0] == pytest.approx(expected[asked])
