"""What a saved model holds of the users' profiles: cohorts and their lifts, and no cell of the file."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.id_index import IdIndex, id_arrays
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.profiles.cohorts import Cohorts
from dist_rec.data.views import TrainingData
from dist_rec.models.lift_counts import ShownUsers, add_lifts, count_lifts, has_same_profiles, places_in
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import own_users
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.shards import read_pieces
from dist_rec.storage.storage import Location
from dist_rec.training.increment import Increment


def write_lifts(
    data: TrainingData, increment: Increment | None, world: World, folder: Location
) -> StoredArrays:
    """Write the lifts of the rows that `data` shows. Every rank calls this."""
    if increment is None or "profiles" not in increment.before.manifest:
        return count_lifts(data, world, folder)
    is_scored = not data.is_refit and increment.earlier.has_stored("scored_lifts")
    earlier = increment.earlier.stored("scored_lifts" if is_scored else "lifts")
    users = increment.own_users(world)
    shown = increment.before if is_scored else replace(increment.before, last_split="test")
    before = ShownUsers(shown, increment.rows_before(users, HISTORY_COLUMNS))
    after = ShownUsers(data, increment.rows_after(users, HISTORY_COLUMNS))
    return add_lifts(earlier, before, after, world, folder)


def write_profiles(
    data: TrainingData, increment: Increment | None, lifts: StoredArrays, world: World, folder: Location
) -> None:
    """`lifts` are of the rows that `data` shows. As with the popular list, served ones count all rows."""
    if world.leads:
        lifts.share_to(folder / ("lifts" if data.is_refit else "scored_lifts"))
    if not data.is_refit:
        write_lifts(replace(data, last_split="test"), increment, world, folder / "lifts")
    if increment is None or not has_same_profiles(increment.before, data, world):
        _write_cohorts(data, world, folder)
    elif world.leads:
        _keep_cohorts(increment, world, folder)


def _write_cohorts(data: TrainingData, world: World, folder: Location) -> None:
    """Write the cohorts, and those of each user who has no row."""
    profiles = data.profiles()
    users = own_users(data, world)
    blocks = read_pieces(data.shards("users").pieces(users.start, users.stop), ["user_id"])
    has_rows = world.sum(places_in(profiles, [one_chunk(block[0]) for block in blocks]) >= 0) > 0
    if world.leads:
        cohorts, members = Cohorts.of(profiles)
        (folder / "cohorts.parquet").write_table(cohorts.table)
        _write_without_rows(profiles.ids, members, np.flatnonzero(~has_rows), world, folder)


def _keep_cohorts(increment: Increment, world: World, folder: Location) -> None:
    (increment.earlier.version.folder / "cohorts.parquet").share_to(folder / "cohorts.parquet")
    arrays = increment.earlier.stored("profiles")
    index = IdIndex(arrays)
    new_users = increment.users[increment.users >= increment.before.sizes.all_users]
    with_rows = index.numbers(increment.rows_after(new_users, ["user_id"])["user_id"]).drop_null().to_numpy()
    if not len(with_rows):
        arrays.share_to(folder / "profiles")
        return
    members = Ragged(arrays["cohorts"], arrays["offsets"])
    _write_without_rows(index.texts, members, np.delete(np.arange(len(index)), with_rows), world, folder)


def _write_without_rows(
    ids: pa.Array, members: Ragged, rows: np.ndarray, world: World, folder: Location
) -> None:
    """The first rank alone writes the ids and the cohorts of the users in these `rows`."""
    own = members.take(rows)
    arrays = id_arrays(ids.take(rows), of_users=True) | {
        "cohorts": own.values.astype(np.int32),
        "offsets": own.offsets,
    }
    write_arrays(folder / "profiles", World(world.device), arrays)
