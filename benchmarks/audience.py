"""Audiences on a log's later orders, against those who bought the item before.

python -m benchmarks.audience LOG [MODEL] [key=value ...] [--run RUN] [--items 1000]

LOG is Parquet with user_id, item_id, timestamp and split. The model trains on a copy without the test rows.
An item is scored if it was sold before and an earlier customer buys it in the test rows. Those buyers are its
hits. Where LOG has an `event` column, only a `purchase` counts.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from time import process_time

import duckdb
import numpy as np

import dist_rec
from benchmarks.timing import quietly

K = 100
_ACTIVE = f"(FROM activity ORDER BY faded DESC, user_id LIMIT {K})"
_THEN_ACTIVE = f"""SELECT item_id, user_id, max(score) AS score FROM (
    SELECT item_id, user_id, 1 + {{}} AS score FROM bought
    UNION ALL SELECT item_id, user_id, faded / (1 + faded) FROM items, {_ACTIVE}) GROUP BY ALL"""
# Each gives item_id, user_id and score. The last two fill a short list with the most active customers.
BASELINES = {
    "the most active": f"SELECT item_id, user_id, faded AS score FROM items, {_ACTIVE}",
    "earlier buyers, by recency": "SELECT item_id, user_id, last AS score FROM bought",
    "earlier buyers, by count": "SELECT item_id, user_id, orders + last / 1e10 AS score FROM bought",
    "by count, then the most active": _THEN_ACTIVE.format("orders + last / 1e10"),
    "by faded count, then the most active": _THEN_ACTIVE.format("faded"),
}


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("training", nargs="*", default=["tafa_next"], metavar="MODEL or key=value")
    parser.add_argument("--run", help="score this RUN, which held the test rows out or never had them")
    parser.add_argument("--items", type=int, default=10**9, help="score only a sample of this many")
    return parser.parse_intermixed_args(words)


def read_log(log: Path, most_items: int) -> duckdb.DuckDBPyConnection:
    sql = duckdb.connect()
    sql.read_parquet(str(log)).create("log")
    is_purchase = "event = 'purchase'" if "event" in sql.table("log").columns else "true"
    sql.execute(f"""
        CREATE TABLE earlier AS
        SELECT *, pow(0.25, 1 - cume_dist() OVER (ORDER BY timestamp)) AS weight
        FROM log WHERE split <> 'test';
        CREATE TABLE activity AS SELECT user_id, sum(weight) AS faded FROM earlier GROUP BY ALL;
        CREATE TABLE bought AS
        SELECT item_id, user_id, count(DISTINCT timestamp) AS orders, max(timestamp) AS last,
            sum(weight) AS faded
        FROM earlier WHERE {is_purchase} GROUP BY ALL;
        CREATE TABLE hits AS SELECT DISTINCT item_id, user_id FROM log
        SEMI JOIN activity USING (user_id) SEMI JOIN bought USING (item_id)
        WHERE split = 'test' AND {is_purchase};
        CREATE TABLE items AS SELECT item_id, count(*) AS buyers FROM hits
        GROUP BY item_id ORDER BY md5(item_id) LIMIT {most_items}""")
    return sql


def figures(sql: duckdb.DuckDBPyConnection, lists: str) -> np.ndarray:
    """Return [items, figures]: NDCG@100, precision@20 and recall@100."""
    rows = sql.sql(f"""
        WITH ranked AS (
            SELECT item_id, user_id,
                row_number() OVER (PARTITION BY item_id ORDER BY score DESC, user_id) AS rank
            FROM ({lists}) QUALIFY rank <= {K})
        SELECT buyers, coalesce(sum(1 / log2(rank + 1)), 0), count(rank) FILTER (rank <= 20), count(rank)
        FROM items LEFT JOIN (FROM ranked SEMI JOIN hits USING (item_id, user_id)) USING (item_id)
        GROUP BY item_id, buyers ORDER BY item_id""").fetchall()
    buyers, gain, first_hits, hits = np.array(rows).T
    ideal = np.cumsum(1 / np.log2(np.arange(K) + 2))[np.minimum(buyers, K).astype(int) - 1]
    return np.stack([gain / ideal, first_hits / 20, hits / buyers], axis=1)


def main(words: list[str]) -> None:
    options = parse(words)
    sql = read_log(options.log, options.items)
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or f"{scratch}/run"
        if not options.run:
            sql.sql("FROM log WHERE split <> 'test'").write_parquet(f"{scratch}/earlier.parquet")
            quietly("train", *options.training, f"data={scratch}/earlier.parquet", f"out={run}")
        model = dist_rec.load(run, device="cpu")
        sql.sql("SELECT item_id FROM items").write_parquet(f"{scratch}/items.parquet")
        keys = [f"allow={scratch}/items.parquet", f"k={K}", *["split=test"] * bool(model.metrics["test"])]
        start = process_time()
        quietly("export", f"run={run}", "what=audience", *keys, f"out={scratch}/audience.parquet")
        seconds = process_time() - start
        sql.read_parquet(f"{scratch}/audience.parquet").create("exported")
    found = {name: figures(sql, lists) for name, lists in BASELINES.items()}
    own = found[f"audience of {model.name}"] = figures(
        sql, "SELECT item_id, user_id, -rank AS score FROM exported"
    )
    print(f"{len(own):,} items; the export took {seconds:.1f} CPU seconds\n")
    print("| | NDCG@100 | precision@20 | recall@100 | the model's lead in NDCG, with its 95% interval |")
    print("|---|---|---|---|---|")
    for name, values in found.items():
        leads = own[:, 0] - values[:, 0]
        lead = f"{leads.mean():+.3f} ± {1.96 * leads.std() / len(leads) ** 0.5:.3f}" * (values is not own)
        print(f"| {name} | {' | '.join(f'{mean:.3f}' for mean in values.mean(0))} | {lead} |")


if __name__ == "__main__":
    main(sys.argv[1:])
