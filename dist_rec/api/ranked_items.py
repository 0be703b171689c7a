"""What `rank` is given and what it returns: lists in which an unknown id keeps a place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_rec.api.values import Id, Ids, Numbering, Results, as_ids, as_mapping
from dist_rec.core.errors import DistRecError
from dist_rec.recommend.rules import ListRules
from dist_rec.search.ranking import Mask, Ranking


class Given(NamedTuple):
    """It holds one list's items, each once."""

    known: np.ndarray
    unknown: list[str]  # with the items that an update has removed

    @classmethod
    def of(cls, ids: Ids, items: Numbering, listable: Mask, policy: str) -> "Given":
        known = {}
        unknown = []
        for name in dict.fromkeys(as_ids(ids)):
            number = items.find(name)
            if number is None or (listable is not None and not listable[number]):
                unknown.append(name)
            else:
                known[number] = name
        if unknown and policy == "fail":
            raise DistRecError(f"items: {len(unknown):,} items are unknown, such as {unknown[0]!r}")
        return cls(np.array(list(known), np.int64), unknown)


def given_lists(
    users: Sequence[str | None], given: Ids | Mapping[Id, Ids], items: Numbering, listable: Mask, policy: str
) -> list[Given]:
    """Return each user's items. `given` is one list for them all, or maps each to their own."""
    if not isinstance(given, Mapping):
        return [Given.of(given, items, listable, policy)] * len(users)
    by_user = as_mapping(given, "items must be ids, or map each user to theirs")
    if missing := [user for user in users if user not in by_user]:
        raise DistRecError(f"items maps users to their items, and lacks the user {missing[0]!r}")
    return [Given.of(by_user[user or ""], items, listable, policy) for user in users]


def with_unknown_last(
    users: Sequence[str | None],
    found: Ranking,
    last: Sequence[Sequence[str]],
    items: Numbering,
    rules: ListRules,
    *unknown: list[str],
) -> Results:
    """Return each user's list followed by their `last` ids, whose score and shown columns are null."""
    last_ids = np.array([name for names in last for name in names], object)
    owners = np.concatenate([found.items.owners, np.arange(len(users)).repeat([len(own) for own in last])])
    order = np.argsort(owners, kind="stable")
    owners = owners[order]
    is_last = order >= len(found.scores)
    numbers = np.pad(found.items.values, (0, len(last_ids)))[order]
    columns = {
        "user_id": np.array(users, object)[owners],
        "item_id": np.concatenate([items.names[found.items.values], last_ids])[order],
        "rank": (np.arange(len(owners)) - owners.searchsorted(owners) + 1).astype(np.int32),
        "score": pa.array(np.pad(found.scores, (0, len(last_ids)))[order], pa.float32(), mask=is_last),
    }
    return Results(columns | rules.shown_of(pa.array(numbers, mask=is_last)), *unknown)
