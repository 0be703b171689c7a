"""Writing the arrays of `ProfileLifts`: each rank counts its own users' likes, or an update what changed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import RECENT_SHARE
from dist_rec.data.profiles.cohorts import FEWEST_USERS, Cohorts
from dist_rec.data.profiles.lifts import ABOVE_ALL, ProfileLifts, counts_at
from dist_rec.data.profiles.measuring import Pairs, fit_columns
from dist_rec.data.views import TrainingData
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import (
    Amounts,
    added,
    appended,
    own_blocks,
    own_offsets,
    sampled,
    starts_of,
    summed,
    write_changed,
)
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

Arrays = dict[str, np.ndarray]
_PAIRS = 20_000


class ShownUsers(NamedTuple):
    """Some rows of the `users` table, and the data that says which of their rows a model may see."""

    data: TrainingData
    users: pa.Table


class _Counts(NamedTuple):
    cells: np.ndarray  # ascending
    observed: np.ndarray
    of_items: Amounts
    of_cohorts: np.ndarray


def count_lifts(data: TrainingData, world: World, folder: Location) -> StoredArrays:
    """The data must have profiles."""
    ids: list[pa.Array] = []

    def blocks() -> Iterator[Histories]:
        for users in own_blocks(data, world):
            ids.extend(users["user_id"].chunks)
            yield data.histories(users)

    likes, times = _distinct_likes(blocks())
    profiles = data.profiles()
    cohorts, listed = Cohorts.of(profiles)
    members = _members(profiles, listed, ids)
    del profiles, listed
    return write_arrays(
        folder, world, *lifts_of(likes, times, members, cohorts.columns, data.sizes.items, world)
    )


def add_lifts(
    earlier: StoredArrays, before: ShownUsers, after: ShownUsers, world: World, folder: Location
) -> StoredArrays:
    """Each rank gives its share of the changed users. The columns keep their priors and weights.

    Other profiles may make other cohorts, and so are counted in full.
    """
    data = after.data
    if not has_same_profiles(before.data, data, world):
        return count_lifts(data, world, folder)
    stored = ProfileLifts(earlier).members
    known = stored.take(before.users["user"].to_numpy())
    new = Ragged.empty(0)
    if len(ids := after.users["user_id"][len(known) :]):
        profiles = data.profiles()
        new = _members(profiles, Cohorts.of(profiles)[1], ids.chunks)
    signed = []
    for sign, shown, members in (-1, before, known), (1, after, known.followed_by(new)):
        likes = _distinct_likes(map(shown.data.histories, filter(len, [shown.users])))[0]
        counts = _counts(
            likes, members, earlier["is_usable"], earlier["compares_all"].item(), data.sizes.items
        )
        signed.append(
            _Counts(
                counts.cells, sign * counts.observed, counts.of_items.times(sign), sign * counts.of_cohorts
            )
        )
    tables = [table for own in world.gather([own[:2] for own in signed]) for table in own]
    cells, observed = _merged([(earlier["added_cells"][:-1], earlier["added"][:-1]), *tables])
    whole = {
        "added_cells": np.append(cells[observed != 0], ABOVE_ALL),
        "added": np.append(observed[observed != 0], np.float32(0)),
        "cohort_likes": earlier["cohort_likes"] + world.sum(signed[0].of_cohorts + signed[1].of_cohorts),
        "likes": earlier["likes"] + world.sum([sum(own.of_items.columns.sum() for own in signed)]),
    }
    new = Ragged.joined(world.gather(new))
    changes = {
        "item_likes": added(earlier["item_likes"], [own.of_items for own in signed], data.sizes.items, world),
        "members.values": appended(stored.values, new.values),
        "members.offsets": appended(stored.offsets, stored.offsets[-1] + new.offsets[1:]),
    }
    return write_changed(folder, world, earlier, whole, changes)


def has_same_profiles(before: TrainingData, after: TrainingData, world: World) -> bool:
    old, new = (data.folder / "profiles.parquet" for data in (before, after))
    return world.from_first(world.leads and "profiles" in before.manifest and old.digest() == new.digest())


def places_in(profiles: Catalogue, ids: list[pa.Array]) -> np.ndarray:
    """Return for each profile the place of its user among the `ids`, or -1."""
    wanted = pa.chunked_array([chunk.cast(profiles.ids.type) for chunk in ids], profiles.ids.type)
    return pc.index_in(profiles.ids, wanted.combine_chunks()).fill_null(-1).to_numpy()


def _members(profiles: Catalogue, listed: Ragged, ids: list[pa.Array]) -> Ragged:
    """Return the cohorts of these users, who may have no profile. `listed` has those of each profile."""
    places = places_in(profiles, ids)
    rows = np.flatnonzero(places >= 0)
    rows = rows[places[rows].argsort()]
    lengths = np.zeros(sum(map(len, ids)), np.int64)
    lengths[places[rows]] = listed.lengths[rows]
    return Ragged.from_lengths(listed.take(rows).values, lengths)


def _distinct_likes(blocks: Iterable[Histories]) -> tuple[Ragged, np.ndarray]:
    """Return the users' liked items, and the last time of each. The rows may have repeats."""
    parts = [(np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0))]
    for users in blocks:
        liked = users.positives
        pairs = (liked.owners << 32) + liked.values
        order = pairs.argsort(kind="stable")
        last = order[np.flatnonzero(np.diff(pairs[order], append=-1))]
        lengths = np.bincount(liked.owners[last], minlength=len(users))
        parts.append((liked.values[last], lengths, users.times[users.liked][last]))
    items, lengths, times = map(np.concatenate, zip(*parts, strict=True))
    return Ragged.from_lengths(items, lengths), times


def lifts_of(
    likes: Ragged, times: np.ndarray, members: Ragged, columns: np.ndarray, items: int, world: World
) -> tuple[Arrays, Arrays]:
    """Return the arrays that the first rank has whole, and this rank's rows of the others.

    `likes` are the distinct items of each of its users, at these `times`, and `members` their cohorts.
    """
    has_likes = likes.lengths > 0
    is_usable, compares_all = _usable_cohorts(
        members.where(has_likes[members.owners]), has_likes, len(columns), world
    )
    counts = _counts(likes, members, is_usable, compares_all, items)
    cells, observed = _own_cells(counts, world)
    whole = {
        "added_cells": np.array([ABOVE_ALL]),
        "added": np.zeros(1, np.float32),
        "item_likes": summed([counts.of_items], (items, 1), world),
        "cohort_likes": world.sum(counts.of_cohorts),
        "likes": world.sum([counts.of_items.columns.sum()]),
        "is_usable": is_usable,
        "compares_all": np.array([compares_all]),
        "columns": columns,
        "priors": np.ones(len(columns), np.float32),
        "weights": np.zeros(len(columns), np.float32),
    }
    own = {
        "members.values": members.values.astype(np.int32),
        "members.offsets": own_offsets(members.lengths, world),
    }
    counted = members.where(is_usable[members.values] & has_likes[members.owners])
    if (pairs := _recent_pairs(likes, times, counted, world)) is not None:
        cohorts = pairs.cohorts.values.astype(np.int64) << 32
        asked = np.unique([cohorts + listed[pairs.cohorts.owners] for listed in (pairs.liked, pairs.other)])
        found = world.sum(counts_at(cells, observed, asked)).astype(np.float32)
        if world.leads:
            needed = {"cells": np.append(asked, ABOVE_ALL), "observed": np.append(found, np.float32(0))}
            priors, weights = fit_columns(ProfileLifts(whole | own | needed), pairs, columns)
            whole["priors"] = priors[columns].astype(np.float32)
            whole["weights"] = (weights[columns] * (whole["cohort_likes"] > 0)).astype(np.float32)
    end = None if world.rank == world.size - 1 else -1
    return whole, own | {"cells": cells[:end], "observed": observed[:end]}


def _usable_cohorts(
    members: Ragged, has_likes: np.ndarray, cohorts: int, world: World
) -> tuple[np.ndarray, bool]:
    """Return which cohorts may have a lift, and whether their users are compared with all others.

    Users who have a profile are often the keener ones, so they are compared with each other where that is
    possible. A cohort of nearly all of them would give the few others away, as a small one would its own.
    """
    sizes = world.sum(np.bincount(members.values, minlength=cohorts))
    compared = world.sum([(members.lengths > 0).sum(), has_likes.sum()])
    among_members, among_all = np.minimum(sizes, compared[:, None] - sizes) >= FEWEST_USERS
    return (among_members, False) if among_members.any() else (among_all, True)


def _counts(likes: Ragged, members: Ragged, is_usable: np.ndarray, compares_all: bool, items: int) -> _Counts:
    of_cohorts = counts_matrix(members.where(is_usable[members.values]), len(is_usable)).T.tocsr()
    table = (of_cohorts @ counts_matrix(likes, items)).sorted_indices()
    cells = (np.arange(len(is_usable)) << 32).repeat(np.diff(table.indptr)) + table.indices
    compared = likes.values[(compares_all | (members.lengths > 0)).repeat(likes.lengths)]
    of_items = Amounts(compared, np.broadcast_to(1.0, (1, len(compared))))
    return _Counts(cells, table.data, of_items, of_cohorts @ likes.lengths.astype(np.float64))


def _own_cells(counts: _Counts, world: World) -> tuple[np.ndarray, np.ndarray]:
    """Return this rank's range of the cells and then `ABOVE_ALL`, with all ranks' counts of them."""
    sample = np.sort(np.append(sampled(world, counts.cells)[1][0], ABOVE_ALL))
    cuts = counts.cells.searchsorted(sample[len(sample) * np.arange(1, world.size) // world.size])
    tables = zip(*(world.exchange(np.split(column, cuts)) for column in counts[:2]), strict=True)
    return _merged([*tables, (np.array([ABOVE_ALL]), np.zeros(1, np.float32))])


def _merged(tables: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    cells, counts = map(np.concatenate, zip(*tables, strict=True))
    order = cells.argsort(kind="stable")  # it merges the sorted runs
    cells = cells[order]
    firsts = np.flatnonzero(np.diff(cells, prepend=-1))
    return cells[firsts], np.add.reduceat(counts[order], firsts)


def _recent_pairs(likes: Ragged, times: np.ndarray, cohorts: Ragged, world: World) -> Pairs | None:
    """Each user is drawn equally often, however many rows they have. All ranks make the same draws."""
    is_member = cohorts.lengths > 0
    times = np.fmax(times, -np.inf)
    if not len(sample := sampled(world, times[is_member.repeat(likes.lengths)])[1][0]):
        return None
    recent = likes.where(times >= np.quantile(sample, 1 - RECENT_SHARE, method="inverted_cdf"))
    rng = np.random.default_rng(0)

    def drawn(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw from all ranks' values. Return which draws fell on this rank's, and on which."""
        starts = starts_of(len(values), world)
        places = rng.integers(starts[-1], size=_PAIRS) - starts[world.rank]
        draws = np.flatnonzero((places >= 0) & (places < len(values)))
        return draws, values[places[draws]]

    def shared(draws: np.ndarray, values: np.ndarray) -> np.ndarray:
        return world.sum(np.bincount(draws, values, _PAIRS)).astype(np.int64)

    draws, users = drawn(np.flatnonzero(is_member & (recent.lengths > 0)))
    places = rng.integers(shared(draws, recent.lengths[users]))[draws]
    liked = shared(draws, recent.values[recent.offsets[users] + places])
    other = shared(*drawn(recent.values))
    distinct, owners = np.unique(users, return_inverse=True)
    likes_other = shared(draws, likes.take(distinct).contains(owners, other[draws])) > 0
    order = np.concatenate(world.gather(draws)).argsort()
    of_draws = Ragged.joined(world.gather(cohorts.take(users))).take(order)
    return Pairs(of_draws, liked, other, likes_other)
