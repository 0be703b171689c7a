"""What `tafa_next`'s second stage counts: against plain twins, after updates, and on four ranks."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from scipy.sparse import csr_array, hstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import rows_of, strongest
from dist_rec.data.catalogue.similarity import joined_features, learned_features
from dist_rec.data.interactions import recency
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.interactions.prepare.adding import add_rows
from dist_rec.data.interactions.recency import Clock, Timeline
from dist_rec.data.prepared import Prepared
from dist_rec.data.views import TrainingData
from dist_rec.kernels.candidates import Scratch, generate_candidates
from dist_rec.models.tafa_next import attributes, candidates, counting, row_log, tables
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.count_table import CountTable, RowBlock, Scaling, add_to_table, write_table
from dist_rec.models.tafa_next.counted_data import Change, CountedData, coarse
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.rows import RatingScale
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location
from tests.helpers import leave_process_group, run

DAY = 86_400
START = 1_500_000_000
ITEMS = 90
SCALE = RatingScale(1, 3, 5)
ALONE = World(torch.device("cpu"))


def write_rows(file, rng, count, users, items, days):
    """Low numbers are the most active users and the most popular items."""
    pairs = np.unique((np.array([users, items]) * rng.random((count, 2)) ** 2).astype(int), axis=0)
    columns = {
        "user_id": [f"u{user}" for user in pairs[:, 0]],
        "item_id": [f"i{item}" for item in pairs[:, 1]],
        "rating": rng.integers(1, 6, len(pairs)),
        "timestamp": START + rng.integers(days.start * DAY, days.stop * DAY, len(pairs)),
    }
    pq.write_table(pa.table(columns), file)
    return file


def entry(item):
    return {
        "item_id": f"i{item}",
        "title": f"the w{item % 7} w{item % 11} and w{item % 7} of w{item + 20}",
        "brand": f"b{item % 9}" if item % 13 else None,
        "tags": [f"t{item % 4}", f"s{item % 5}"],
        "price": 1.5 + item % 17,
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`data0` has two years of rows. `data1` and `data2` each add 25 days, new users and new entries."""
    folder = tmp_path_factory.mktemp("counts")
    rng = np.random.default_rng(0)
    pq.write_table(pa.Table.from_pylist([*map(entry, range(ITEMS))]), folder / "items.parquet")
    rows = write_rows(folder / "0.parquet", rng, 4000, 400, ITEMS - 3, range(730))
    run("prepare", f"data={rows}", f"items={folder}/items.parquet", "positive_above=3", f"out={folder}/data0")
    for turn in 1, 2:
        days = range(705 + 25 * turn, 730 + 25 * turn)
        rows = write_rows(folder / f"{turn}.parquet", rng, 200, 500, ITEMS + turn, days)
        entries = [entry(ITEMS + turn - 1) | {"brand": "novel"}, entry(40 + turn) | {"item_id": f"i{turn}"}]
        pq.write_table(pa.Table.from_pylist(entries), folder / f"items{turn}.parquet")
        add_rows(
            prepared(folder, turn - 1),
            [Location.of(rows)],
            Location.of(folder / f"data{turn}"),
            catalogue=[Location.of(folder / f"items{turn}.parquet")],
        )
    return folder


def prepared(folder, turn):
    return Prepared.open(Location.of(folder / f"data{turn}"))


def viewed(folder, turn, world=ALONE, users=None):
    data = TrainingData.of(prepared(folder, turn), refit=True).with_whole_catalogue()
    chosen = (
        None if users is None else data.users_numbered(users[users < data.sizes.all_users], HISTORY_COLUMNS)
    )
    return CountedData.viewing(data, FeatureSpec.of(TafaNextConfig(), data.sizes), world=world, chosen=chosen)


def counted(data, out):
    return counting.count_rows(
        counting.count_catalogue(data, Location.of(out)), data, SCALE, Location.of(out)
    )


def updated(folder, out, world=ALONE):
    store = counted(viewed(folder, 0, world), out / "0")
    for turn in 1, 2:
        users = np.array_split(prepared(folder, turn).changed_users(), world.size)[world.rank]
        change = Change(*(viewed(folder, own, world, users) for own in (turn - 1, turn)))
        store = counting.add_rows(store, change, SCALE, Location.of(out / str(turn)))
    return store


@pytest.fixture(scope="module")
def store(folder):
    return counted(viewed(folder, 0), folder / "full")


@pytest.fixture(scope="module")
def later(folder):
    return updated(folder, folder / "updated")


def everyone(data):
    (users,) = data.large_histories()
    return users


def without_unit(table):
    return table.matrix().toarray() / table.arrays["unit"]


def plain_ages(times):
    return (times[None] > times[:, None]).mean(1)


def in_small_blocks(patch):
    patch.setattr(tables, "KEPT", 12)
    patch.setattr(tables, "_STRETCH", 10)
    patch.setattr(row_log, "_PLACES_AT_ONCE", 500)
    patch.setattr(row_log, "_BLOCK_CELLS", 100)
    patch.setattr(attributes.in_blocks, "__defaults__", (17,))


def test_cooccurrences_are_the_strongest_cosines_over_stretches_of_histories(folder, tmp_path, monkeypatch):
    in_small_blocks(monkeypatch)
    data = viewed(folder, 0)
    users = everyone(data)
    timeline = data.timeline()
    weights = np.where(users.liked, 1, 0.5) * (0.5 ** (4 * timeline.clock.ages(users.times))).clip(min=0.1)
    stretches = []
    for rows in map(users.items.places.__getitem__, range(len(users))):
        for own in np.split(rows, range(10, len(rows) - 9, 10)):
            stretches.append(np.bincount(users.items.values[own], weights[own], ITEMS))
    assert len(stretches) > len(users)
    cells = np.array(stretches)
    cells /= np.sqrt(np.outer(coarse(cells.sum(1).clip(min=1)), cells.sum(0).clip(min=1)))
    cosines = cells.T @ cells * (1 - np.eye(ITEMS))
    table = CountTable(tables.count_table("cooccurrence", data, timeline, Location.of(tmp_path)))
    assert without_unit(table) == pytest.approx(strongest(csr_array(cosines), 12).toarray(), rel=1e-4)
    matrix = table.matrix()
    assert np.median(matrix.data) == pytest.approx(1)
    sums = np.stack([matrix.sum(1), matrix.sum(0)], axis=1)
    assert table.degrees(np.arange(ITEMS)) == pytest.approx(np.log1p(sums), rel=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["cooccurrence"]


def test_attributes_and_likeness_are_the_catalogues_cosines(folder, store):
    columns = learned_features(viewed(folder, 0))
    assert len(columns) == 4
    for number, plain in enumerate(columns):
        rows = store.attributes.rows(np.arange(ITEMS), number)
        assert (rows @ rows.T).toarray() == pytest.approx((plain @ plain.T).toarray(), abs=1e-5)
    joined = joined_features(columns)
    cosines = (joined @ joined.T).toarray() * (1 - np.eye(ITEMS))
    assert without_unit(store.table("likeness")) == pytest.approx(cosines, abs=1e-5)


def test_further_columns_of_the_catalogue_join_the_first_ones(folder, tmp_path):
    data = viewed(folder, 0)
    stored = attributes.count_attributes(
        replace(data, spec=replace(data.spec, columns=3)), Location.of(tmp_path)
    )
    rows = attributes.Attributes(stored).rows(np.arange(ITEMS), 0)
    plain = hstack(learned_features(data)[::3])
    assert (rows @ rows.T).toarray() == pytest.approx((plain @ plain.T).toarray(), abs=1e-5)


def plain_item_features(data, ages, columns, growth=1):
    """`ages` are the rows' today, in the unit of the half-lives."""
    users = everyone(data)
    timeline = data.timeline()
    likes = timeline.limits.likes(users)
    lengths = coarse(users.items.lengths)[users.items.owners]

    def total(weights, half_life=None):
        factors = growth * 0.5 ** (ages / half_life) if half_life else np.ones(len(ages))
        return np.bincount(users.items.values, weights * factors, data.sizes.items)

    def among_similar(features, amounts, bases, prior):
        cosines = (features @ features.T).toarray() * (1 - np.eye(len(bases)))
        return np.log(
            (cosines @ amounts + prior * amounts.sum() / bases.sum()) / (cosines @ bases + prior) + 1e-6
        )

    rows = total(1)
    features = [np.log1p(rows), np.log(0.05 + total(likes / lengths))]
    features += [(total(own) + 3 * own.mean()) / (rows + 3) for own in (users.liked, SCALE.grades(users))]
    for column in columns:
        features.append(among_similar(column, total(likes), rows, 3))
        features.append(among_similar(column, total(likes, 1 / 16), np.ones_like(rows), 1))
    oldest = np.zeros(len(rows))
    np.maximum.at(oldest, users.items.values, ages)
    days = (users.times - timeline.clock.marks(1024)[-2]) / DAY + 365.25
    is_coming = (days > 0) & (days <= 60)
    coming = total(is_coming)
    before = total((days > -120) & (days <= 0))
    features += [
        np.sqrt(oldest / oldest.max()),
        np.log((coming + 2) / (before * coming.sum() / before.sum() + 2)),
        np.log1p(total(likes * is_coming)),
        *(np.log(0.05 + total(likes / np.sqrt(lengths), half_life)) for half_life in (1 / 16, 1 / 4)),
        np.log(0.1 + total(1, 1 / 64)),
        *(np.log(0.1 + total(likes, half_life)) for half_life in (1 / 4, 1 / 16, 1 / 64)),
    ]
    return np.stack(features, axis=1)


def item_features(store):
    return store.items.derived(np.arange(len(store.attributes)))[:, : store.spec.item_width]


def test_an_items_features_are_those_of_plain_sums(folder, store):
    data = viewed(folder, 0)
    plain = plain_item_features(
        data, data.timeline().clock.ages(everyone(data).times), learned_features(data)
    )
    assert item_features(store) == pytest.approx(plain, abs=1e-3)


def test_updates_give_the_features_of_all_rows_as_they_have_aged(folder, store, later):
    data = viewed(folder, 2)
    items = np.arange(data.sizes.items)
    assert len(items) == ITEMS + 2
    clock = Timeline.stored_in(later.parts["items"]).clock
    assert clock.elapsed > 0.05
    ages = clock.ages(everyone(data).times) + clock.elapsed
    columns = [later.attributes.rows(items, column) for column in range(4)]
    plain = plain_item_features(data, ages, columns, 1 + clock.elapsed)
    found = item_features(later)
    errors = np.abs(found - plain)
    seasons = [-8, -7]
    assert np.delete(errors, seasons, 1).mean(0).max() < 0.01
    # The season's ends now fall within periods of ten days. It has moved on by 50.
    moved = np.abs(item_features(store) - plain[:ITEMS])
    assert (errors[:, seasons].mean(0) < 0.4 * moved[:, seasons].mean(0)).all()
    assert later.parts["items"]["trending"].tolist() == np.argsort(-found[:, -1], kind="stable")[:25].tolist()
    assert (later.parts["items"]["is_cold"] == (np.expm1(found[:, 0]) < 4.5)).all()


@pytest.mark.parametrize("name", ["transitions", "cooccurrence"])
def test_updates_of_rows_that_are_not_pruned_give_the_table_of_a_full_count(folder, later, name, tmp_path):
    timeline = Timeline.stored_in(later.parts["items"])
    full = CountTable(tables.count_table(name, viewed(folder, 2), timeline, Location.of(tmp_path)))
    assert later.parts[name]["spans"][:, 2:].any()
    assert without_unit(later.table(name)) == pytest.approx(without_unit(full), rel=1e-3, abs=1e-5)


def test_new_and_changed_entries_get_their_rows_in_the_same_space(folder, store, later):
    number = viewed(folder, 2).catalogue().ids.to_pylist().index
    rows = later.attributes.rows(np.arange(ITEMS + 2))
    assert (rows[[number("i1")]] != rows[[number("i41")]]).nnz == 0
    unchanged = np.setdiff1d(np.arange(ITEMS), [number("i1"), number("i2")])
    assert (rows[unchanged][:, : store.attributes.count] != store.attributes.rows(unchanged)).nnz == 0
    brands = later.attributes.rows(np.array([ITEMS, ITEMS + 1]), 1)
    assert brands.indices[0] == brands.indices[1] >= store.attributes.count
    joined = joined_features([rows])
    cosines = (joined @ joined.T).toarray() * (1 - np.eye(ITEMS + 2))
    assert without_unit(later.table("likeness")) == pytest.approx(cosines, abs=1e-5)


@pytest.mark.parametrize("limit", ["MOST_GROWTH", "_MOST_ADDED_ROWS", "_MOST_REWRITTEN_ENTRIES"])
def test_a_large_update_or_an_overgrown_table_asks_for_a_full_count(
    folder, store, limit, tmp_path, monkeypatch
):
    monkeypatch.setattr(counting, "_SPARE_CELLS", 0)
    monkeypatch.setattr(counting, limit, 0.5)
    change = Change(*(viewed(folder, turn, users=prepared(folder, 1).changed_users()) for turn in (0, 1)))
    assert counting.add_rows(store, change, SCALE, Location.of(tmp_path)) is None


def test_rows_that_run_the_clock_too_far_ask_for_a_full_count(folder, store, tmp_path):
    """The newest of them would weigh more than a float32 holds."""
    rows = write_rows(
        tmp_path / "many.parquet", np.random.default_rng(1), 20_000, 3000, ITEMS, range(730, 760)
    )
    later = add_rows(prepared(folder, 0), [Location.of(rows)], Location.of(tmp_path / "data1"))
    users = later.changed_users()
    change = Change(viewed(folder, 0, users=users), viewed(tmp_path, 1, users=users))
    assert counting.add_rows(store, change, SCALE, Location.of(tmp_path / "added")) is None


def test_corrections_keep_each_rows_strongest_cells_and_are_few(tmp_path):
    rng = np.random.default_rng(0)
    items = np.arange(60)
    scaling = Scaling.none(60)
    plain = strongest(csr_array(rng.integers(9, size=(60, 60)).astype(np.float32)), 20)
    stored = write_table([RowBlock.of(items, plain)], scaling, ALONE, Location.of(tmp_path / "first"))
    for turn in range(12):
        added = csr_array((rng.integers(-9, 9, (60, 60)) * (rng.random((60, 60)) < 0.03)).astype(np.float32))
        cells = len(stored["cells"])
        blocks = [RowBlock.of(items, added)]
        stored = add_to_table(
            stored, blocks, scaling, scaling.scales, 20, ALONE, Location.of(tmp_path / str(turn))
        )
        plain = strongest(csr_array((plain + added).toarray().clip(min=0)), 20)
        assert (CountTable(stored).counts(items, 60) != plain).nnz == 0
        assert len(stored["cells"]) - cells <= (plain.nnz if turn else 2 * added.nnz)
        assert (np.diff(stored["spans"])[:, 2] < 20).all()


def generated(kernel_tables, own, found):
    weights = np.random.default_rng(0).random((len(own.values), 3), np.float32)
    offsets = np.zeros(len(own) + 1, np.int64)
    items = np.empty(ITEMS * len(own), np.int32)
    features = np.zeros((len(items), len(kernel_tables.scores) + 14), np.float32)
    lists = [(each.offsets, each.values.astype(np.int32)) for each in (own, found)]
    no_mask = np.zeros(0, bool)
    no_mask.flags.writeable = False
    given = rows_of(csr_array((0, 0)))
    scratch = Scratch.of(kernel_tables)
    generate_candidates(
        kernel_tables,
        (*lists[0], weights),
        given,
        lists[1],
        lists[0],
        no_mask,
        3,
        scratch,
        offsets,
        items,
        features,
    )
    return items[: offsets[-1]], features[: offsets[-1]]


def test_a_request_reads_corrections_and_finds_the_same_when_its_numbers_collide(folder, later, tmp_path):
    own = everyone(viewed(folder, 2)).items.take(np.arange(40)).union()
    found = Ragged.repeated(np.arange(0, ITEMS, 4), len(own))
    near = candidates._kernel_tables(later.spec, later)
    items, features = generated(near, own, found)

    def rewritten(table):
        rows = CountTable({"spans": table.spans, "cells": table.cells}).counts(
            np.arange(ITEMS + 2), ITEMS + 2
        )
        block = RowBlock.of(np.arange(ITEMS + 2), rows)
        spans = np.stack(
            [block.cells.offsets[:-1], block.cells.offsets[1:], *np.zeros((2, ITEMS + 2), int)], 1
        )
        return table._replace(spans=spans, cells=block.cells.values) if len(table.spans) else table

    def spread(rows):
        wide = np.zeros((step * len(rows), *rows.shape[1:]), rows.dtype)
        wide[::step] = rows
        return wide

    step = 2048  # so that the numbers share a few first slots
    far = near._replace(
        sparse=tuple(
            table._replace(
                spans=spread(table.spans),
                scales=spread(table.scales),
                cells=table.cells * np.int32([step, 1]),
            )
            for table in map(rewritten, near.sparse)
        ),
        is_cold=spread(near.is_cold),
        trending=step * near.trending,
        attribute_bounds=spread(near.attribute_bounds),
        attributes=near.attributes * np.int32([step, 1]),
        attribute_count=step * near.attribute_count,
    )
    again = generated(far, *(lists.with_values(step * lists.values) for lists in (own, found)))
    assert sorted(again[0] // step) == sorted(items)
    order, other = (
        np.lexsort([each[1][:, -1], each[1][:, -4], each[0]]) for each in ((items, features), again)
    )
    assert again[1][other] == pytest.approx(features[order], abs=1e-3)


def four_ranks_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=4)
    with pytest.MonkeyPatch.context() as patch:
        in_small_blocks(patch)
        updated(folder, folder / "four", World.current(ALONE.device))
    leave_process_group()


def test_four_ranks_count_and_update_as_one_does(folder, tmp_path, monkeypatch):
    torch.multiprocessing.spawn(four_ranks_main, (folder,), nprocs=4)
    in_small_blocks(monkeypatch)
    names = updated(folder, tmp_path).parts
    for turn in "0", "2":
        one, four = (
            {name: StoredArrays.open(Location.of(out / turn / name)) for name in names}
            for out in (tmp_path, folder / "four")
        )
        for name, part in one.items():
            assert list(part) == list(four[name])
            for key, array in part.items():
                if key == "cells" and turn == "2" and "spans" in part:  # corrections may be in any order
                    items = np.arange(ITEMS + 2)
                    expected, found = (
                        CountTable(own).counts(items, 512).toarray() for own in (part, four[name])
                    )
                    np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=name)
                elif array.dtype.kind == "f":
                    np.testing.assert_allclose(four[name][key], array, rtol=1e-5, atol=1e-6, err_msg=key)
                else:
                    np.testing.assert_array_equal(four[name][key], array, err_msg=f"{name} {key}")


def test_a_sample_of_the_rows_tells_nearly_their_ages(folder, monkeypatch):
    data = viewed(folder, 0)
    times = everyone(data).times
    assert data.timeline().clock.ages(times) == pytest.approx(plain_ages(times), abs=0.01)
    monkeypatch.setattr(recency, "_MOST_SAMPLED", 600)
    clock = data.timeline().clock
    assert len(clock.times) < len(times) / 3
    assert clock.rows == pytest.approx(len(times), rel=0.05)
    assert clock.ages(times) == pytest.approx(plain_ages(times), abs=0.05)


def test_a_clock_moves_on_past_wrong_dates_and_keeps_the_ages_that_it_gave():
    times = np.append(np.arange(990.0), np.full(10, 1e9))
    clock = Clock.of(times, np.ones(1000))
    later = clock.advanced(np.append(1000 + np.arange(100.0), [5, np.nan]), np.ones(102))
    assert later.elapsed == pytest.approx(0.1)
    assert later.fading(0.1) == pytest.approx(0.5)
    assert (later.ages(times[:990]) == clock.ages(times[:990])).all()
    assert later.ages(np.array([1099.0, np.nan])) == pytest.approx([-0.09, 1])
    assert later.advanced(np.array([1099.0, 1099.0]), np.array([1, -1])) is later
