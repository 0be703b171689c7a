"""From clean rows to numbered users and items, the items' statistics, and each shard's list of rows."""

from typing import Any

from dist_rec.config import DataOptions
from dist_rec.data.interactions.histories import SPLITS, TRAIN
from dist_rec.data.interactions.prepare.habits import count_baskets, lists_repeats
from dist_rec.data.interactions.recency import RECENT_SHARE, USUAL_USERS, most_recent_rows
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.scratch import write_scratch

# The rows that stand for their user and item in training, and when every row is read.
IN_TRAINING = f"split = {TRAIN} AND replaced > {TRAIN}"
_IN_ALL = f"replaced = {NEVER}"


def write_plans(
    work: Workspace,
    staging: Staging,
    report: dict[str, int],
    habits: dict[str, Any],
    is_written: str = "true",
) -> dict[str, Any]:
    """From the table `kept`, write the items and the shards' plans; return the counts.

    The ids in the tables `numbered_users` and `numbered_items`, if there are any, keep their numbers.
    `is_written` is SQL for the users who go into the shards; the others are only counted.
    """
    options = staging.options
    baskets = count_baskets(work)
    shards = _number(work, options, is_written)
    items = work.table("SELECT * EXCLUDE item FROM items ORDER BY item")
    (staging.result / "items.parquet").write_table(items.combine_chunks())
    for number, shard in enumerate(shards):
        sql = "SELECT * EXCLUDE shard FROM sharded WHERE shard = ? ORDER BY origin"
        write_scratch(staging.file("plans", number), work.table(sql, shard))

    def count(table: str, condition: str = "true") -> int:
        return work.value(f"SELECT count(*) FROM {table} WHERE {condition}")

    def scored(split: int) -> int:
        """The items that each user likes in the split. Unless repeats are listed, only the new ones count."""
        if split > TRAIN and lists_repeats(habits):
            liked = f"(FROM sharded WHERE liked AND split = {split}) USING (user, item)"
            return count(f"sharded SEMI JOIN {liked}", f"liked AND split <= {split} AND replaced > {split}")
        earlier = f"(FROM sharded WHERE split < {split} AND replaced = {split}) USING (user, item)"
        return count(f"sharded ANTI JOIN {earlier}", f"liked AND split = {split} AND replaced > {split}")

    users, everyone = count("users", "trains"), count("users")
    report = report | {
        "rows kept": count("sharded"),
        "positives": count("sharded", "liked"),
        **{f"{name} rows": count("sharded", f"split = {code}") for name, code in SPLITS.items()},
        "baskets": baskets.total,
        "sessions": baskets.sessions,
        "repeats among the next positives, in percent": round(100 * habits["repeat_share"]),
        "users": everyone,
        "users without a training row": everyone - users,
        "users who have every item": count("users", f"items = {len(items)}"),
        "items": len(items),
        "items without a training positive": count("items", "train_positives = 0"),
    }
    return {
        "shards": len(shards),
        "sizes": {
            **habits,
            "mean_basket": baskets.mean_rows,
            "users": users,
            "all_users": everyone,
            "items": len(items),
            "rows": count("sharded", IN_TRAINING),
            "disliked": count("sharded", f"NOT liked AND {IN_TRAINING}"),
            "mean_weight": work.value(
                f"SELECT favg(weight)::FLOAT FROM sharded WHERE liked AND {IN_TRAINING}"
            ),
        },
        "user_span": work.value("SELECT max(user) + 1 FROM users WHERE trains"),
        "highest_rating": work.value("SELECT max(rating) FROM sharded"),
        "positives": {name: scored(code) for name, code in SPLITS.items()},
        "report": report,
    }


def _number(work: Workspace, options: DataOptions, is_written: str) -> list[int]:
    """Number the users and items, turn `kept` into `sharded`, and return the shards' numbers.

    New users go in hash order, so any range of them is a random sample. Those with no training row come
    last, where training never reaches them.
    """
    work.run("CREATE TABLE IF NOT EXISTS numbered_users (user_id VARCHAR, number INT)")
    work.run("CREATE TABLE IF NOT EXISTS numbered_items (item_id VARCHAR, number INT)")
    work.run(
        f"""CREATE TABLE items AS
        SELECT item_id, (row_number() OVER (ORDER BY number NULLS LAST, item_id) - 1)::INT AS item,
               {_item_statistics(work)}
        FROM kept FULL JOIN numbered_items USING (item_id) GROUP BY item_id, number"""
    )
    work.run(
        f"""CREATE TABLE users AS
        SELECT user_id, items, trains, (row_number() OVER hashed - 1)::INT AS user,
               CASE WHEN is_written
                    THEN (sum(rows * is_written::INT) OVER hashed - rows) // ? END::INT AS shard
        FROM (SELECT user_id, any_value(user_hash) AS user_hash, count(*) AS rows,
                     {is_written} AS is_written, count(*) FILTER ({_IN_ALL}) AS items,
                     min(split) = {TRAIN} AS trains
              FROM kept GROUP BY user_id)
        LEFT JOIN numbered_users USING (user_id)
        WINDOW hashed AS (ORDER BY number NULLS LAST, NOT trains, user_hash, user_id
                          ROWS UNBOUNDED PRECEDING)""",
        options.shard_rows,
    )
    work.run(
        """CREATE TABLE sharded AS
        SELECT shard, users.user, item,
               kept.* EXCLUDE (item_id, user_hash, draw, verdict, tie, file)
                      REPLACE (CASE WHEN basket_key NOT NULL THEN own_time END AS own_time)
        FROM kept JOIN users USING (user_id) JOIN items USING (item_id) ORDER BY shard"""
    )
    work.run("DROP TABLE kept")
    return work.table("SELECT DISTINCT shard FROM users WHERE shard NOT NULL ORDER BY shard")[
        "shard"
    ].to_pylist()


def _item_statistics(work: Workspace) -> str:
    """SQL for the number and the weight of an item's positives: of all time, and among the newest rows."""
    columns = {}
    for name, rows in ("train", IN_TRAINING), ("all", _IN_ALL):
        positive = f"liked AND {rows}"
        recent = f"{positive} AND {_is_recent(work, name, rows)}"
        weight = _limited_weight(work, positive)
        for count, total, chosen in ("positives", "weight", positive), ("recent", "recent_weight", recent):
            # Threads add in any order. Rounding to single precision hides the difference.
            columns[count, name] = (
                f"count(*) FILTER ({chosen}) AS {name}_{count}, "
                f"coalesce(fsum({weight}) FILTER ({chosen}), 0)::FLOAT AS {name}_{total}"
            )
    return ", ".join(columns[count, name] for count in ("positives", "recent") for name in ("train", "all"))


def _is_recent(work: Workspace, name: str, rows: str) -> str:
    """SQL for the newest of the `rows`, among which no user has more than their `most_recent_rows`."""
    dated = f"kept WHERE {rows} AND time NOT NULL"
    count = work.value(f"SELECT count(*) FROM {dated}")
    if not count:
        return "false"
    most = most_recent_rows(count)
    quantile = 1 - RECENT_SHARE
    work.run(f"CREATE TABLE {name}_surplus (origin BIGINT)")
    since = work.value(f"SELECT quantile_disc(time, {quantile}) FROM {dated}")
    newest = f"SELECT count(*) AS rows FROM {dated} AND time >= ? GROUP BY user_hash"
    if work.value(f"SELECT max(rows) FROM ({newest})", since) > most:
        surplus = work.value(
            f"""INSERT INTO {name}_surplus SELECT origin FROM {dated}
            AND user_hash IN (SELECT user_hash FROM {dated} GROUP BY user_hash HAVING count(*) > {most})
            QUALIFY row_number() OVER (PARTITION BY user_hash ORDER BY time DESC, draw) > {most}"""
        )
        quantile = max(0.0, 1 - RECENT_SHARE * count / (count - surplus))
        left = f"{dated} AND origin NOT IN (FROM {name}_surplus)"
        since = work.value(f"SELECT quantile_disc(time, {quantile}) FROM {left}")
    return f"time >= '{since!r}'::DOUBLE AND origin NOT IN (FROM {name}_surplus)"


def _limited_weight(work: Workspace, rows: str) -> str:
    """SQL for a row's weight, up to what the `USUAL_USERS` reach with their heaviest of the `rows`."""
    if not work.value("SELECT min(weight) < max(weight) FROM kept"):
        return "weight"
    heaviest = f"SELECT max(weight) AS weight FROM kept WHERE {rows} GROUP BY user_hash"
    limit = work.value(f"SELECT coalesce(quantile_disc(weight, {USUAL_USERS}), 0) FROM ({heaviest})")
    return f"least(weight, '{limit!r}'::FLOAT)"
