"""Writing the arrays of a `BasketIndex`: each rank its own customers' baskets, or an update what changed."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.data.catalogue.similarity import features_by_column, joined_features
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.interactions.basket_table import read_baskets
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.interactions.recency import Clock
from dist_rec.data.interactions.user_lists import UserLists
from dist_rec.data.views import TrainingData
from dist_rec.models.basket_index import REACH
from dist_rec.models.list_index import index_lists, replace_lists
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.counting import Amounts, added, appended, own_users, sampled, summed, write_changed
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location
from dist_rec.training.increment import Increment

_HALF_LIVES = 0.25, 0.04, 0.01  # as shares of all baskets. Pairs fade by the first, and popularity by each
_FEWEST_BASKETS = 50  # in a half-life
_FLOOD_SHARE = 0.01  # one customer's baskets count for no more than this share of all,
_FLOOD_BASKETS = 20  # or than so many
_BLOCK_BASKETS = 2**18
_UNDATED = -(2.0**50)  # earlier than any time


class _Scales(NamedTuple):
    """They stay fixed between full counts, so what a customer adds follows from their baskets alone."""

    clock: Clock  # an age is the share of the baskets that are newer
    half_lives: np.ndarray
    limits: np.ndarray  # of one customer's baskets: faded by each half-life, and then as the clock counts

    @classmethod
    def of(cls, baskets: UserLists, world: World) -> "_Scales":
        limit = _flood_limit(world.sum([len(baskets.times)])[0])
        step, (times, counts) = sampled(world, baskets.times, _counts(baskets, limit))
        clock = Clock.of(times, step * counts)
        half_lives = np.fmax(_HALF_LIVES, _FEWEST_BASKETS / clock.rows)
        limits = [_flood_limit(step * clock.faded(times, half_life).sum()) for half_life in half_lives]
        return cls(clock, half_lives, np.array([*limits, limit]))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        fadings = np.array([self.clock.fading(half_life) for half_life in self.half_lives])
        return self.clock.arrays | {"half_lives": self.half_lives, "limits": self.limits, "fadings": fadings}

    def weights(self, baskets: UserLists) -> np.ndarray:
        """Return [half-lives, baskets]. No customer's can decide what is popular."""
        by_user = baskets.by_user
        ages = self.clock.ages(baskets.times)
        weights = np.empty((len(self.half_lives), len(ages)), np.float32)
        for own, half_life, limit in zip(weights, self.half_lives, self.limits[:-1], strict=True):
            faded = np.exp2(ages / -half_life)
            # The limit is in today's baskets. For one who has come since the full count, it is in their last.
            limits = limit * faded[by_user.offsets[1:] - 1].clip(min=1)
            totals = np.bincount(by_user.owners, faded, len(by_user))
            own[:] = faded * (limits / np.fmax(totals, limits)).repeat(by_user.lengths)
        return weights


def _flood_limit(baskets: float) -> float:
    return max(_FLOOD_BASKETS, _FLOOD_SHARE * baskets)


def _counts(baskets: UserLists, limit: float) -> np.ndarray:
    """Return what each basket counts for, if a customer's together count for no more than `limit`."""
    lengths = baskets.by_user.lengths
    return (limit / lengths.clip(min=limit)).repeat(lengths)


def is_among_newest(baskets: UserLists, share: float, world: World) -> np.ndarray:
    """Return which of this rank's baskets are in that share of all. Some basket always is not."""
    counts = _counts(baskets, _flood_limit(world.sum([len(baskets.times)])[0]))
    ordered = _in_order(baskets)
    times, users, counts = sampled(world, ordered.times, ordered.users, counts)[1]
    order = times.argsort(kind="stable")
    counted = counts[order].cumsum()
    last = order[max(0, counted.searchsorted((1 - share) * counted[-1]) - 1)]
    return (ordered.times > times[last]) | ((ordered.times == times[last]) & (ordered.users > users[last]))


def _in_order(baskets: UserLists) -> UserLists:
    """Of the baskets without a time, each customer's last is taken for the newest."""
    is_dated = np.isfinite(baskets.times)
    if is_dated.all():
        return baskets
    return baskets._replace(times=np.where(is_dated, baskets.times, _UNDATED - baskets.followers))


def count_baskets(
    data: TrainingData, baskets: UserLists, world: World, folder: Location, beside: Mapping[str, np.ndarray]
) -> StoredArrays:
    """`baskets` are of this rank's own users. The first rank's arrays `beside` are stored with the index."""
    users = own_users(data, world)
    items = _item_count(data)
    scales = _Scales.of(baskets, world)
    weights = scales.weights(baskets)
    whole = scales.arrays | {
        "item_totals": summed(_of_items(baskets, weights), (items, len(weights) + 1), world),
        "sums": world.sum(_sums(baskets, weights)),
    }
    own = index_lists(_in_order(baskets), weights[0], items, users, REACH, world)
    rows, columns = _of_customers(baskets, weights)
    totals = [np.bincount(rows - users.start, column, len(users)) for column in columns]
    own["customer_totals"] = np.stack(totals, axis=1).astype(np.float32)
    return write_arrays(folder, world, whole | dict(beside), own)


def changed_baskets(increment: Increment, world: World) -> tuple[UserLists, UserLists]:
    """Return the baskets of this rank's share of the changed users, before the update and after it."""
    users = increment.own_users(world)
    return (
        read_baskets(increment.before, [increment.rows_before(users, HISTORY_COLUMNS)]),
        read_baskets(increment.after, [increment.rows_after(users, HISTORY_COLUMNS)]),
    )


def add_baskets(earlier: StoredArrays, increment: Increment, world: World, folder: Location) -> StoredArrays:
    before, after = changed_baskets(increment, world)
    limits = earlier["limits"]
    times = np.append(before.times, after.times)
    counts = np.append(-_counts(before, limits[-1]), _counts(after, limits[-1]))
    is_dated = np.isfinite(times)
    moved = map(np.concatenate, zip(*world.gather((times[is_dated], counts[is_dated])), strict=True))
    scales = _Scales(Clock.stored_in(earlier).advanced(*moved), earlier["half_lives"], limits)
    old = scales.weights(before)
    new = scales.weights(after)
    items = _item_count(increment.after)
    users = increment.after.sizes.all_users
    of_items = [*_of_items(before, -old), *_of_items(after, new)]
    of_customers = [_of_customers(before, -old), _of_customers(after, new)]
    changes = {
        "item_totals": added(earlier["item_totals"], of_items, items, world),
        "customer_totals": added(earlier["customer_totals"], of_customers, users, world),
        **replace_lists(earlier, before, after, new[0], items, users, world),
    }
    sums = earlier["sums"] + world.sum(_sums(after, new) - _sums(before, old))
    return write_changed(folder, world, earlier, scales.arrays | {"sums": sums}, changes)


def _item_count(data: TrainingData) -> int:
    return data.sizes.items + data.sizes.items_without_rows


def _of_items(baskets: UserLists, weights: np.ndarray) -> Iterator[Amounts]:
    for first in range(0, len(baskets.times), _BLOCK_BASKETS):
        offsets = baskets.items.offsets[first : first + _BLOCK_BASKETS + 1]
        sizes = np.diff(offsets)
        own = weights[:, first : first + _BLOCK_BASKETS]
        columns = np.vstack([own, own[0] / np.sqrt(sizes, dtype=np.float32)])
        yield Amounts(baskets.items.values[offsets[0] : offsets[-1]], columns.repeat(sizes, axis=1))


def _of_customers(baskets: UserLists, weights: np.ndarray) -> Amounts:
    return Amounts(baskets.users, np.stack([weights[0], weights[0] * baskets.items.lengths]))


def _sums(baskets: UserLists, weights: np.ndarray) -> np.ndarray:
    """Return the weight of all lines, and the total of the items' pair weights."""
    sizes = baskets.items.lengths
    return np.array([(weights[0] * sizes).sum(), (weights[0] * np.sqrt(sizes)).sum()])


def write_attributes(
    data: TrainingData, world: World, folder: Location, increment: Increment | None = None
) -> StoredArrays:
    """Write each item's attributes, which are its words, categories and deciles.

    They are worked out again only if an entry of the catalogue has changed.
    """
    if increment is None or world.from_first(world.leads and not increment.has_same_entries):
        return write_arrays(folder, world, _attribute_arrays(data.catalogue()) if world.leads else {})
    earlier = increment.earlier.stored("baskets/catalogue")
    offsets = earlier["attribute_offsets"]
    blank = appended(offsets, np.full(_item_count(data) + 1 - len(offsets), offsets[-1]))
    return write_changed(folder, world, earlier, {}, {"attribute_offsets": blank})


def _attribute_arrays(catalogue: Catalogue) -> dict[str, np.ndarray]:
    columns = features_by_column(catalogue)
    features = joined_features([csr_array((len(catalogue), 0), dtype=np.float32), *columns])
    by_attribute = features.tocsc()
    is_text = np.array([kind == "text" for kind in catalogue.kinds.values()], bool)
    return {
        "attributes": features.indices.astype(np.int32),
        "attribute_offsets": features.indptr.astype(np.int64),
        "attribute_shares": np.square(features.data, dtype=np.float32),
        "sharers": by_attribute.indices.astype(np.int32),
        "sharer_offsets": by_attribute.indptr.astype(np.int64),
        "is_word": is_text.repeat([column.shape[1] for column in columns]),
    }
