"""Checks of the new rows' ids. Each returns its complaint, or None.

Unknown ids alone are no damage, since users sign up and items are launched.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.prepare.earlier_rows import Earlier
from dist_rec.data.interactions.prepare.user_index import unnamed
from dist_rec.data.read.workspace import Workspace

_MOST_IDS = 2000  # unknown ones, which are taken apart in Python
_LONGEST_AFFIX = 48
_FEWEST_RENAMED = 3
_MANY = 20  # ids


class _Twin(NamedTuple):
    given: str
    known: str
    is_whole: bool  # whether all of the known id is in the given one


def swapped_columns(work: Workspace, earlier: Earlier) -> str | None:
    """Users and items may both be numbered from 1, so an id that is known as both proves nothing."""
    earlier.number("item", "SELECT user_id FROM fresh")
    if not work.table("FROM fresh SEMI JOIN numbered_items ON user_id = numbered_items.item_id LIMIT 1"):
        return None
    earlier.number("user", "SELECT item_id FROM fresh")
    crossed, user_is_item, user_is_only_user, user_is_new, item_is_new, item_is_only_user = work.value(
        """SELECT [avg((user_is_item AND item_is_user AND NOT user_is_user AND NOT item_is_item)::INT),
                   avg(user_is_item::INT), avg((user_is_user AND NOT user_is_item)::INT),
                   avg((NOT user_is_user)::INT), avg((NOT item_is_item)::INT),
                   avg((item_is_user AND NOT item_is_item)::INT)]
        FROM (SELECT user_id IN (SELECT user_id FROM numbered_users) AS user_is_user,
                     user_id IN (SELECT item_id FROM numbered_items) AS user_is_item,
                     item_id IN (SELECT user_id FROM numbered_users) AS item_is_user,
                     item_id IN (SELECT item_id FROM numbered_items) AS item_is_item
              FROM fresh)"""
    )
    users_are_items = user_is_item > 0.9 and user_is_only_user < 0.01
    items_are_users = item_is_only_user > 0.2 or min(user_is_new, item_is_new) > 0.9
    if crossed < 0.05 and not (users_are_items and items_are_users):
        return None
    return (
        f"the user and item columns seem swapped, as {user_is_item:.0%} of the user_ids are known items and "
        f"{item_is_new:.0%} of the item_ids are not; name them with columns.user_id= and columns.item_id="
    )


def renamed(work: Workspace, earlier: Earlier, of: str) -> str | None:
    """Find unknown ids that are known ones with a prefix or suffix added, lost or changed."""
    column = f"{of}_id"
    rows = work.value("SELECT count(*) FROM fresh")
    unknown = work.table(
        f"""SELECT {column} AS id, count(*) / {rows} AS share, sum(share) OVER () AS total
        FROM fresh ANTI JOIN numbered_{of}s USING ({column})
        GROUP BY {column} ORDER BY md5({column}) LIMIT {_MOST_IDS}"""
    ).to_pydict()
    shares = dict(zip(unknown["id"], unknown["share"], strict=True))
    if len(shares) < _FEWEST_RENAMED or unknown["total"][0] < 0.05:
        return None
    scale = unknown["total"][0] / sum(shares.values())  # from the sample to all unknown ids
    for (prefix, suffix), twins in _twins_by_affix(list(shares), earlier, of).items():
        share = scale * sum(shares[twin.given] for twin in twins)
        if len(twins) < _FEWEST_RENAMED or share < 0.05:
            continue
        alike = [name for name in shares if name.startswith(prefix) and name.endswith(suffix)]
        if 2 * len(twins) > len(alike) and not _is_coincidence(
            prefix, suffix, alike, twins, earlier.all_ids(of)
        ):
            example = min(twins)
            return (
                f"{share:.0%} of them have an unknown {column} that is a known one in another form, such as "
                f"{example.given[:100]!r} for {example.known[:100]!r}; write the ids as the earlier rows do"
            )
    return None


def _twins_by_affix(names: Sequence[str], earlier: Earlier, of: str) -> dict[tuple[str, str], list[_Twin]]:
    """For each prefix and suffix, list the names that are a known id once that is cut off."""
    cuts = [(name, *cut) for name in names for cut in _cuts(name)]
    rests = _outline(pa.array([rest for *_, rest in cuts], pa.string()))
    known = one_chunk(earlier.lookalikes(of, rests)["id"])
    whole = known.take(pc.index_in(rests, _outline(known))).to_pylist()
    partial = known.take(pc.index_in(rests, _outline(unnamed(known)))).to_pylist()
    twins = defaultdict(list)
    for (name, prefix, suffix, _), as_whole, as_part in zip(cuts, whole, partial, strict=True):
        if as_whole or (as_part and not suffix):
            twins[prefix, suffix].append(_Twin(name, as_whole or as_part, as_whole is not None))
    return twins


def _cuts(name: str) -> Iterator[tuple[str, str, str]]:
    """Yield a prefix, a suffix and the rest. No number is cut in two, or 1701 would be a form of 701."""
    yield "", "", name
    for place in range(1, len(name)):
        if not name[place - 1 : place + 1].isdigit():
            if place <= _LONGEST_AFFIX:
                yield name[:place], "", name[place:]
            if len(name) - place <= _LONGEST_AFFIX:
                yield "", name[place:], name[:place]


def _outline(ids: pa.Array) -> pa.Array:
    """Drop case, punctuation and the zeros that pad a number."""
    plain = pc.replace_substring_regex(pc.utf8_lower(ids), r"\.0+$|[^\pL\pN]", "")
    return pc.replace_substring_regex(plain, r"^(\pL*)0+([0-9])", r"\1\2", max_replacements=1)


def _is_coincidence(
    prefix: str, suffix: str, alike: Sequence[str], twins: Sequence[_Twin], known: pa.Array
) -> bool:
    """Tell whether ids that are really new would look like known ones. The `alike` all have the affix."""
    if not (prefix or suffix):  # as among short ids in which case counts
        return len(_outline(known).unique()) < 0.9 * len(known)
    has_affix = pc.and_(pc.starts_with(known, prefix), pc.ends_with(known, suffix))
    if pc.mean(has_affix).as_py() > 0.01:
        return True
    rests = [name.removeprefix(prefix).removesuffix(suffix) for name in alike]
    if not all(re.fullmatch(r"\W*\d+\W*", rest) for rest in rests):
        return False
    # A new series such as new-1, new-2 runs into the known numbers, but seldom ends just where they do.
    numbers = _numbers(rests)
    ends_alike = 0.8 * len(known) < max(numbers) - min(numbers) + 1 <= len(known)
    is_whole = any(twin.is_whole for twin in twins)
    return _is_series(numbers) and not (ends_alike and (is_whole or not _is_gapless(numbers)))


def _numbers(names: Sequence[str]) -> set[int]:
    found = (re.findall(r"\d{1,18}", name) for name in names)
    return {int(runs[-1]) for runs in found if runs}


def _is_series(numbers: set[int]) -> bool:
    """Tell whether the numbers were counted from the start, or are many and follow one another."""
    span = max(numbers) - min(numbers) + 1
    is_from_start = min(numbers) <= max(1, span / 10) and len(numbers) >= 0.4 * span
    return is_from_start or (len(numbers) >= _MANY and _is_gapless(numbers))


def _is_gapless(numbers: set[int]) -> bool:
    return sum(number + 1 in numbers for number in numbers) >= 0.85 * (len(numbers) - 1)


def unknown_items(work: Workspace, earlier: Earlier, listed_items: Callable[[], pa.Array]) -> str | None:
    """Known items go on being used during a launch. If they all vanish, the ids are of another system."""
    share, items, users = work.value(
        """SELECT [count(*) / (SELECT count(*) FROM fresh), count(DISTINCT item_id),
                   count(DISTINCT user_id)]
        FROM fresh ANTI JOIN numbered_items USING (item_id)"""
    )
    if share < 0.95 or min(items, users) < _MANY or _usual_share_of_new_items(work, earlier) > 0.5:
        return None
    names = one_chunk(work.table("SELECT item_id FROM fresh EXCEPT SELECT item_id FROM numbered_items")[0])
    is_listed = pc.is_in(names, listed_items().cast(names.type))
    numbers = _numbers(names.to_pylist())
    if pc.mean(is_listed).as_py() > 0.5 or (len(numbers) > 0.9 * len(names) and _is_series(numbers)):
        return None
    return (
        f"{share:.0%} of them are of unknown items, such as {pc.min(names).as_py()[:100]!r}; name the column "
        "of the earlier ids with columns.item_id=, or list the items in items= if they are new"
    )


def _usual_share_of_new_items(work: Workspace, earlier: Earlier) -> float:
    """Of the newest tenth of the earlier rows. It is high where items are short-lived, as news is."""
    if (since := work.value("SELECT quantile_disc(time, 0.9) FROM sample")) is None:
        return 0
    # A sample lacks the older rows of most rare items.
    totals, recent = earlier.data.table("items", ["all_positives", "all_recent"]).columns
    with work.seeing({"older": pa.table({"item": np.flatnonzero(pc.greater(totals, recent))})}):
        return work.value(
            """SELECT avg((item NOT IN (SELECT item FROM sample WHERE time < $1 UNION FROM older))::INT)
            FROM sample WHERE time >= $1""",
            since,
        )
