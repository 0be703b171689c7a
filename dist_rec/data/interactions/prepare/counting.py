"""The counts of the table `kept`, and what a manifest says of them.

Each is a sum over users, so an update can subtract what its users had and add what they have.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.histories import TEST, TRAIN, VALID
from dist_rec.data.interactions.prepare.habits import lists_repeats
from dist_rec.data.interactions.prepare.item_totals import IN_ALL, IN_TRAINING, Limits
from dist_rec.data.prepare.partitions import Partitions

# SQL that names a row's basket, as `number_baskets` tells them apart.
_BASKET = """hash(user_hash, time, basket_key,
    CASE WHEN basket_key IS NULL THEN if(time IS NULL, origin::UBIGINT, session_key) END)"""


class Counts(NamedTuple):
    rows: int
    positives: int
    valid_rows: int
    test_rows: int
    never_standing: int  # repeats that stand for their user and item in no split
    standing: int  # when every row is read
    standing_liked: int
    training: int  # that stand in training
    training_liked: int
    training_weight: float  # of those
    scored_valid: int
    scored_test: int
    baskets: int
    split_baskets: int  # one that lies in two splits counts twice
    training_baskets: int
    sessions: int  # that have a `session_id`
    users: int
    training_users: int
    complete_users: int  # who have every item

    def as_training(self) -> "Counts":
        """Return the counts of the same rows, once all of them train. Their weight is not kept up."""
        return self._replace(
            valid_rows=0,
            test_rows=0,
            never_standing=self.rows - self.standing,
            training=self.standing,
            training_liked=self.standing_liked,
            training_weight=0,
            scored_valid=0,
            scored_test=0,
            split_baskets=self.baskets,
            training_baskets=self.baskets,
            training_users=self.users,
        )

    def replacing(self, before: "Counts", after: "Counts") -> "Counts":
        return Counts._make(total - old + new for total, old, new in zip(self, before, after, strict=True))


def count_rows(rows: Partitions, habits: dict[str, Any], items: int) -> Counts:
    sql = f"""FROM (
        SELECT count(*) AS rows, count(*) FILTER (liked) AS positives,
               count(*) FILTER (split = {VALID}) AS valid_rows, count(*) FILTER (split = {TEST}) AS test_rows,
               count(*) FILTER (replaced <= split) AS never_standing,
               count(*) FILTER ({IN_ALL}) AS standing, count(*) FILTER (liked AND {IN_ALL}) AS standing_liked,
               count(*) FILTER ({IN_TRAINING}) AS training,
               count(*) FILTER (liked AND {IN_TRAINING}) AS training_liked,
               fsum(weight) FILTER (liked AND {IN_TRAINING}) AS training_weight
        FROM kept),
    (SELECT ({_scored(VALID, habits)}) AS scored_valid, ({_scored(TEST, habits)}) AS scored_test),
    (SELECT count(*) AS baskets, sum(bit_count(splits)) AS split_baskets, sum(splits & 1) AS training_baskets
     FROM (SELECT bit_or(1 << split) AS splits FROM kept GROUP BY {_BASKET})),
    (SELECT count(DISTINCT hash(user_hash, session_key)) AS sessions FROM kept WHERE session_key NOT NULL),
    (SELECT count(*) AS users, count(*) FILTER (trains) AS training_users,
            count(*) FILTER (items = {items}) AS complete_users
     FROM (SELECT min(split) = {TRAIN} AS trains, count(*) FILTER ({IN_ALL}) AS items
           FROM kept GROUP BY user_id))"""
    return Counts(
        *(total or 0 for total in rows.aggregate(f"({sql})", *map("sum({})".format, Counts._fields)))
    )


def _scored(split: int, habits: dict[str, Any]) -> str:
    """SQL that counts the items liked in a split. Unless repeats are listed, only new ones count."""
    if lists_repeats(habits):
        return f"""SELECT count(*) FROM kept
            SEMI JOIN (FROM kept WHERE liked AND split = {split}) USING (draw)
            WHERE liked AND split <= {split} AND replaced > {split}"""
    return f"""SELECT count(*) FROM kept
        ANTI JOIN (FROM kept WHERE split < {split} AND replaced = {split}) USING (draw)
        WHERE liked AND split = {split} AND replaced > {split}"""


def require_positives(rows: Partitions, counts: Counts, options: DataOptions) -> None:
    if not counts.training_users:
        raise DistRecError("the split leaves no training rows")
    if not counts.training_liked:
        [highest] = rows.aggregate(f"kept WHERE {IN_TRAINING}", "max(rating)")
        if highest is None or highest > options.positive_above:
            raise DistRecError(
                "every training row is a dislike; give the events weights above 0 with events="
            )
        raise DistRecError(
            f"no training row is rated above positive_above={options.positive_above:g} "
            f"(the highest rating is {highest:g}); lower positive_above"
        )


def summary_of(
    counts: Counts,
    limits: Mapping[str, Limits],
    counted_rows: int,
    habits: dict[str, Any],
    item_positives: np.ndarray,
    report: dict[str, int],
) -> dict[str, Any]:
    """Return keys of the manifest. The data had `counted_rows` when the `limits` were found."""
    train_rows = counts.rows - counts.valid_rows - counts.test_rows
    report = report | {
        "rows kept": counts.rows,
        "positives": counts.positives,
        "train rows": train_rows,
        "valid rows": counts.valid_rows,
        "test rows": counts.test_rows,
        "baskets": counts.split_baskets if counts.split_baskets != counts.rows else 0,
        "sessions": counts.sessions,
        "repeats among the next positives, in percent": round(100 * habits["repeat_share"]),
        "users": counts.users,
        "users without a training row": counts.users - counts.training_users,
        "users who have every item": counts.complete_users,
        "items": len(item_positives),
        "items without a training positive": int((item_positives == 0).sum()),
    }
    return {
        "sizes": {
            **habits,
            "mean_basket": train_rows / counts.training_baskets,
            "users": counts.training_users,
            "all_users": counts.users,
            "items": len(item_positives),
            "rows": counts.training,
            "disliked": counts.training - counts.training_liked,
            "mean_weight": float(np.float32(counts.training_weight / counts.training_liked)),
        },
        "positives": {
            "train": counts.training_liked,
            "valid": counts.scored_valid,
            "test": counts.scored_test,
        },
        "report": report,
        "tally": {
            "counts": counts.as_training()._asdict(),
            "limits": limits["all"]._asdict(),
            "counted_rows": counted_rows,
        },
    }
