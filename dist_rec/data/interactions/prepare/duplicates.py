"""Which equal rows of the table `kept` were exported twice, and which are real lines of one order.

Real twins lie in one file, among rows that have none. A copy lies in another file, or in a stretch of time in
which every row has one. Equal rows with neither a time nor a basket cannot be told from repeats, and stay.
"""

from dist_rec.data.read.workspace import Workspace

DUPLICATES = "dropped: exported twice"  # in the report
_SHORTEST_STRETCH = 30  # different rows
_SHORTEST_LOG = 5  # in which all of them are the stretch
_IS_DATED = "(time NOT NULL OR basket_key NOT NULL)"
_ROW = "hash(draw, time, rating, event, liked, own_weight, quantity, basket_key, session_key, split, tie)"


def drop_duplicates(work: Workspace, rule: str) -> int:
    """Delete the copies, and return their count. `rule` is `repeats=`."""
    if not work.value(f"SELECT count(*) - count(DISTINCT {_ROW}) FROM kept WHERE {_IS_DATED}"):
        return 0
    work.run(
        f"""CREATE TABLE lines AS
        SELECT origin, file, time, user_hash, {_ROW} AS row FROM kept WHERE {_IS_DATED}"""
    )
    # A partitioned export scatters a day's equal rows over its files, and these rules were asked to add them.
    dropped = 0 if rule in ("sum", "log") else _drop_from_other_files(work)
    for copies in 2, 3:
        while count := _drop_from_stretches(work, copies):
            dropped += count
    if dropped:
        work.run(f"DELETE FROM kept WHERE {_IS_DATED} AND origin NOT IN (SELECT origin FROM lines)")
    work.run("DROP TABLE lines")
    return dropped


def _drop_from_other_files(work: Workspace) -> int:
    """Each row is taken from the one file that has it most often, as an update would."""
    if not work.value("SELECT min(file) < max(file) FROM lines"):
        return 0
    return work.value(
        """DELETE FROM lines
        USING (SELECT row, arg_max(file, count) AS fullest
               FROM (SELECT row, file, count(*) AS count FROM lines GROUP BY ALL)
               GROUP BY row HAVING count(*) > 1) AS shared
        WHERE lines.row = shared.row AND file <> fullest"""
    )


def _drop_from_stretches(work: Workspace, copies: int) -> int:
    """Thin out the stretches in which the count of every row is a multiple of `copies`."""
    work.run(
        """CREATE OR REPLACE TABLE counted AS
        SELECT row, any_value(time) AS time, any_value(user_hash) AS user_hash, count(*) AS count
        FROM lines GROUP BY row"""
    )
    rows, multiples = work.value(f"SELECT [count(*), count(*) FILTER (count % {copies} = 0)] FROM counted")
    shortest = min(_SHORTEST_STRETCH, max(rows, _SHORTEST_LOG))
    if multiples < shortest:
        return 0
    return work.value(
        f"""WITH placed AS (
            SELECT row, count, sum((count % {copies} > 0)::INT)
                OVER (ORDER BY time, user_hash, row ROWS UNBOUNDED PRECEDING) AS stretch
            FROM counted),
        copied AS (
            SELECT row, count FROM placed WHERE count % {copies} = 0
            QUALIFY count(*) OVER (PARTITION BY stretch) >= {shortest})
        DELETE FROM lines WHERE origin IN (
            SELECT origin FROM lines JOIN copied USING (row)
            QUALIFY row_number() OVER (PARTITION BY row) > count // {copies})"""
    )
