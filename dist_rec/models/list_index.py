"""Stored baskets or sessions, with the newest ones of each item and of each user.

Each rank stores its own users' lists, and the postings of one range of the items. An update appends lists
and links, and changes a few weights and heads.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.user_lists import UserLists
from dist_rec.parallel.counting import appended, own_offsets, starts_of
from dist_rec.parallel.world import World
from dist_rec.storage.array_changes import Changes

if TYPE_CHECKING:
    from dist_rec.kernels.postings import Postings


class Reach(NamedTuple):
    """How many of the newest lists a search may read. A list beyond both counts is not stored."""

    of_item: int
    of_user: int


class ListIndex:
    """It reads the arrays of `index_lists`, and copies none."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        from dist_rec.kernels.postings import Postings, newest_lists  # it loads Numba

        self.items = Ragged(arrays["items"], arrays["offsets"])
        self.users = arrays["users"]
        self.weights = arrays["weights"]  # 0 for a list that has been replaced
        self.by_item, self.by_user = (
            Postings(*(arrays[f"{name}_{part}"] for part in Postings._fields)) for name in ("item", "user")
        )
        self._newest_lists = newest_lists

    def newest(self, postings: "Postings", keys: np.ndarray, counts: np.ndarray | int) -> Ragged:
        """Return the numbers of each key's newest lists, the very newest first."""
        limits = np.full(len(keys), counts, np.int64)
        return Ragged(*self._newest_lists(postings, keys.astype(np.int64), limits, self.weights))

    def lengths(self, lists: np.ndarray) -> np.ndarray:
        return self.items.offsets[lists + 1] - self.items.offsets[lists]


def index_lists(
    lists: UserLists, weights: np.ndarray, items: int, users: range, reach: Reach, world: World
) -> dict[str, np.ndarray]:
    """Return this rank's rows of the index's arrays. `lists` are all those of its `users`."""
    starts = starts_of(len(weights), world)
    newest = _newest_of_items(lists, starts[world.rank], items, reach.of_item, world)
    # Each rank learns which of its lists the others' items reach, and answers with their new numbers.
    holders = (starts.searchsorted(newest.values, "right") - 1).astype(np.int16)
    order = holders.argsort(kind="stable")
    bounds = np.bincount(holders, minlength=world.size).cumsum()[:-1]
    asked = [wanted - starts[world.rank] for wanted in world.exchange(np.split(newest.values[order], bounds))]
    is_kept = lists.followers < reach.of_user
    for wanted in asked:
        is_kept[wanted] = True
    first = starts_of(is_kept.sum(), world)[world.rank]
    numbers = (first - 1 + is_kept.cumsum()).astype(np.int32)
    newest.values[order] = np.concatenate(world.exchange([numbers[wanted] for wanted in asked]))
    del asked, order

    kept = lists.where(is_kept)
    of_users = numbers[is_kept] - kept.places + kept.followers
    lengths = np.bincount(kept.users - users.start, minlength=len(users))
    return {
        "offsets": own_offsets(kept.items.lengths, world),
        "items": kept.items.values,
        **kept.columns,
        "users": kept.users,
        "places": lists.places[is_kept],
        "weights": weights[is_kept].astype(np.float32),
        **_postings("item", newest, world),
        **_postings("user", Ragged.from_lengths(of_users, lengths), world),
    }


def _newest_of_items(lists: UserLists, first: int, items: int, count: int, world: World) -> Ragged:
    """Return the newest lists of this rank's range of the items, numbered through all ranks."""
    values = lists.items.values
    lines = world.sum(np.bincount(values, minlength=items)).cumsum()
    bounds = [0, *lines.searchsorted(lines[-1] * np.arange(1, world.size) / world.size), items]
    sent = []
    for low, high in pairwise(map(int, bounds)):
        theirs = lists.items.where((values >= low) & (values < high))
        lengths = theirs.lengths.astype(np.int32)
        holders = np.flatnonzero(lengths)
        sent.append(
            (theirs.values - low, lengths[holders], lists.times[holders], (first + holders).astype(np.int32))
        )
    values, lengths, times, numbers = (
        np.concatenate(world.exchange(column)) for column in zip(*sent, strict=True)
    )
    del sent, theirs
    offsets = np.append(0, lengths).cumsum(dtype=np.int32 if len(values) < 2**31 else np.int64)
    shape = len(lengths), bounds[world.rank + 1] - bounds[world.rank]
    newest_first = np.argsort(-times, kind="stable")
    by_item = csr_array((np.ones(len(values), bool), values, offsets), shape=shape)[newest_first].tocsc()
    by_item.sum_duplicates()
    return Ragged(numbers[newest_first][by_item.indices], by_item.indptr).first(count)


def _postings(name: str, runs: Ragged, world: World) -> dict[str, np.ndarray]:
    return {
        f"{name}_offsets": own_offsets(runs.lengths, world),
        f"{name}_runs": runs.values,
        f"{name}_heads": np.full(len(runs), -1, np.int32),
        f"{name}_links": np.zeros((0, 2), np.int32),
    }


def replace_lists(
    stored: Mapping[str, np.ndarray],
    before: UserLists,
    after: UserLists,
    weights: np.ndarray,
    items: int,
    users: int,
    world: World,
) -> dict[str, Changes]:
    """Return, on the first rank, what gives some users their lists `after`, with these weights.

    The lists that a user's history still begins with stay where they are.
    """
    is_new = ~after.unchanged_in(before)
    own = after.where(is_new), after.places[is_new], weights[is_new], _outdated(stored, before, after)
    if not (gathered := world.gather_on_first(own)):
        return {}
    parts, *columns = zip(*gathered, strict=True)
    new = UserLists.joined(parts)
    places, weights, outdated = map(np.concatenate, columns)
    numbers = len(stored["weights"]) + np.arange(len(weights))
    tails = {
        "offsets": stored["offsets"][-1] + new.items.offsets[1:],
        "items": new.items.values,
        **new.columns,
        "users": new.users,
        "places": places,
    }
    oldest_first = np.argsort(-new.times, kind="stable")[::-1]  # equal times go as in a run
    distinct = new.items.union().take(oldest_first)
    return {
        **{name: appended(stored[name], values) for name, values in tails.items()},
        "weights": Changes(np.append(outdated, numbers), np.append(np.zeros(len(outdated)), weights)),
        **_linked(stored, "item", distinct.values, numbers[oldest_first][distinct.owners], items),
        **_linked(stored, "user", new.users, numbers, users),
    }


def _outdated(stored: Mapping[str, np.ndarray], before: UserLists, after: UserLists) -> np.ndarray:
    """Return the stored numbers of the lists that `after` no longer has. Some may never have been stored."""
    is_gone = ~before.unchanged_in(after)
    users, firsts, counts = np.unique(before.users[is_gone], return_index=True, return_counts=True)
    index = ListIndex(stored)
    found = index.newest(index.by_user, users, counts)
    return found.values[stored["places"][found.values] >= before.places[is_gone][firsts][found.owners]]


def _linked(
    stored: Mapping[str, np.ndarray], name: str, keys: np.ndarray, lists: np.ndarray, key_count: int
) -> dict[str, Changes]:
    """Put each of the `lists`, in turn, at the head of its key's chain."""
    offsets, heads, links = (stored[f"{name}_{part}"] for part in ("offsets", "heads", "links"))
    order = keys.argsort(kind="stable")
    keys = keys[order]
    numbers = len(links) + np.arange(len(keys))
    is_first = np.diff(keys, prepend=-1) > 0
    is_last = np.diff(keys, append=key_count) > 0
    following = np.where(is_first, -1, numbers - 1)
    has_head = is_first & (keys < len(heads))
    following[has_head] = heads[keys[has_head]]
    blank = appended(heads, np.full(key_count - len(heads), -1))
    return {
        f"{name}_offsets": appended(offsets, np.full(len(blank.rows), offsets[-1])),
        f"{name}_heads": Changes(*map(np.append, blank, (keys[is_last], numbers[is_last]))),
        f"{name}_links": appended(links, np.stack([lists[order], following], axis=1)),
    }
