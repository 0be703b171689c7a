"""The files of `benchmarks.logs`: the rows that a model is given, and the answers that it is scored on."""

from pathlib import Path

import duckdb

_VALID_SESSIONS = 0.05  # the newest share


def write_shop(source: Path, split: str, given: Path, answers: Path) -> None:
    """With `split=valid`, the validation rows are the test, and some rows before them validate."""
    sql = duckdb.connect()
    sql.read_parquet(str(source)).create("log")
    if split == "valid":
        sql.execute("DELETE FROM log WHERE split = 'test'")
        sql.execute("UPDATE log SET split = 'test' WHERE split = 'valid'")
        [(trained_to, first, last)] = sql.sql("""
            SELECT max(timestamp) FILTER (split = 'train'),
                min(timestamp) FILTER (split = 'test'), max(timestamp) FILTER (split = 'test')
            FROM log""").fetchall()
        if trained_to < first:
            validates = f"timestamp >= {first - (last - first)}"
        else:  # the split is by user
            validates = f"timestamp = {trained_to} AND md5_number(user_id) % 8 = 0"
        sql.execute(f"UPDATE log SET split = 'valid' WHERE split = 'train' AND {validates}")
        # No user of the real test rows is new either.
        sql.execute("DELETE FROM log WHERE user_id NOT IN (SELECT user_id FROM log WHERE split <> 'test')")
    sql.sql("FROM log WHERE split <> 'test'").write_parquet(str(given))
    sql.sql("FROM log").write_parquet(str(answers))


def write_sessions(source: Path, split: str, most_cases: int | None, given: Path, answers: Path) -> None:
    """With `split=valid`, every prefix of the newest training sessions is a case, as in the real test."""
    sql = duckdb.connect()
    sql.read_parquet(str(source)).create("log")
    if split == "test":
        sql.read_parquet(str(source.with_stem(f"{source.stem}_cases"))).create("cases")
    else:
        sql.execute(f"""
            CREATE TABLE newest AS FROM log WHERE user_id IN (
                SELECT user_id FROM log GROUP BY user_id
                QUALIFY percent_rank() OVER (ORDER BY min(timestamp) DESC) < {_VALID_SESSIONS});
            DELETE FROM log WHERE user_id IN (SELECT user_id FROM newest);
            DELETE FROM newest WHERE item_id NOT IN (SELECT item_id FROM log);
            CREATE TABLE cases AS
            SELECT user_id || '@' || answer.timestamp AS user_id, own.item_id, own.timestamp,
                if(own.timestamp = answer.timestamp, 'test', 'history') AS split
            FROM newest AS answer JOIN newest AS own USING (user_id) WHERE own.timestamp <= answer.timestamp
            QUALIFY count(*) OVER (PARTITION BY user_id, answer.timestamp) > 1""")
    limit = f"LIMIT {most_cases}" if most_cases else ""
    sample = f"SELECT DISTINCT user_id FROM cases ORDER BY md5(user_id) {limit}"
    sql.sql("FROM log").write_parquet(str(given))
    sql.sql(f"FROM cases WHERE user_id IN ({sample}) ORDER BY user_id, timestamp").write_parquet(str(answers))
