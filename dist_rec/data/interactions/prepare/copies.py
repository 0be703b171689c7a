"""Which of an update's rows are copies of stored ones, which are edits, and which are real repeats.

The new rows are in the table `kept`, and their users' stored ones in `old`. Their texts are known by a hash,
which is `kept.tie` and `old.text_hash`.
"""

from collections.abc import Callable, Sequence

from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.read.workspace import Workspace

COPIES = "dropped: in the data already"  # in the report
_CELLS = "user_id", "item_id", "time", "rating", "own_weight", "liked", "event"
_SAME = ", ".join(_CELLS)
_IS_EQUAL = " AND ".join(f"kept.{name} IS NOT DISTINCT FROM old.{name}" for name in _CELLS)
_DETAILS = "basket_key", "session_key", "quantity"  # an export may have gained or lost these columns
_MAY_REPEAT = "time IS NULL AND basket_key IS NULL AND NOT verdict"
_NO_TEXT = "(hash(NULL::VARCHAR), hash(''))"
_NEARLY_ALL = 0.9


def untimed_digest(work: Workspace) -> list[str]:
    """Name the new rows that have no time, whatever their order and file format, if there are any."""
    row = f"md5_number_lower(concat_ws(chr(31), {_SAME}))"
    name = work.value(f"SELECT left(md5(sum({row})::VARCHAR), 16) FROM kept WHERE {_MAY_REPEAT}")
    return [name] if name else []


def drop_copies(
    work: Workspace, is_resent: bool, counts_repeats: bool, load_sample: Callable[[], float]
) -> int:
    """Delete the copies from `kept` and the rows that were edited from `old`; return how many copies.

    `is_resent` says that the same files were added before, so that they edit nothing. With `counts_repeats`,
    an event without a time is new even if the data has its equal.
    """
    outdated = _drop_outdated_verdicts(work, is_resent)
    comparable = "true"
    if counts_repeats and not is_resent and not _is_whole_log(work, load_sample):
        comparable = f"NOT ({_MAY_REPEAT})"
    work.run(f"CREATE TABLE given AS FROM kept WHERE {comparable}")
    work.run(
        "CREATE TABLE stored AS SELECT * REPLACE (text_hash AS tie) FROM old SEMI JOIN given USING (draw)"
    )
    comparisons = _comparisons(work)
    copies = 0
    for cells, given, stored in comparisons:
        copies += _pair_off(work, [*cells, "tie"], given, stored)
        copies += _pair_off(work, cells, given if is_resent else f"{given} AND tie IN {_NO_TEXT}", stored)
    work.run("DELETE FROM kept WHERE origin IN (SELECT given FROM paired)")
    work.run("DROP TABLE paired")
    for comparison in comparisons:  # what is left to pair differs in its text
        _pair_off(work, *comparison)
    work.run("UPDATE kept SET split = greatest(split, stored_split) FROM paired WHERE origin = given")
    work.run("DELETE FROM old WHERE origin IN (SELECT stored FROM paired)")
    work.run("DROP TABLE paired; DROP TABLE given; DROP TABLE stored")
    return copies + outdated


def _comparisons(work: Workspace) -> list[tuple[list[str], str, str]]:
    """Return sets of columns in which a copy agrees, with SQL for the given and stored rows of each."""
    counts = f"SELECT [{', '.join(f'count({name})' for name in _DETAILS)}] FROM "
    filled = zip(_DETAILS, work.value(counts + "given"), work.value(counts + "stored"), strict=True)
    details = [name for name, given, stored in filled if given and stored]
    comparisons = [([*_CELLS, *details], "true", "true")]
    if details:
        is_bare = " AND ".join(f"{name} IS NULL" for name in details)
        comparisons += [([*_CELLS], "true", is_bare), ([*_CELLS], is_bare, "true")]
    return comparisons


def _drop_outdated_verdicts(work: Workspace, is_resent: bool) -> int:
    """Without times, the verdict that was given later stands. Return how many of the new rows go."""
    earlier, later = ("kept", "old") if is_resent else ("old", "kept")
    is_outdated = f"""verdict AND time IS NULL
        AND (user_id, item_id) IN (SELECT (user_id, item_id) FROM {later} WHERE verdict AND time IS NULL)
        AND NOT EXISTS (FROM {later} WHERE {_IS_EQUAL})"""
    if not is_resent:
        # A stored verdict that had lost goes too, or the new one that now stands would pass for its copy.
        work.run(
            f"""DELETE FROM old WHERE verdict AND time IS NULL AND replaced < {NEVER}
            AND (user_id, item_id) IN (SELECT (user_id, item_id) FROM old WHERE {is_outdated})"""
        )
    count = work.value(f"DELETE FROM {earlier} WHERE {is_outdated}")
    return count if is_resent else 0


def _pair_off(work: Workspace, columns: Sequence[str], given: str, stored: str) -> int:
    """Move pairs of a `given` and a `stored` row that agree in `columns` to the table `paired`.

    Equal rows may be real repeats, so a row's third copy is left over unless the data has three.
    """
    same = ", ".join(columns)
    numbered = f"""SELECT origin, split, ({same}) AS row,
        row_number() OVER (PARTITION BY {same} ORDER BY tie) AS copy"""
    work.run("CREATE TABLE IF NOT EXISTS paired (given BIGINT, stored BIGINT, stored_split TINYINT)")
    count = work.value(
        f"""INSERT INTO paired SELECT ours.origin, theirs.origin, theirs.split
        FROM ({numbered} FROM given WHERE {given}) AS ours
        JOIN ({numbered} FROM stored WHERE {stored}) AS theirs USING (row, copy)"""
    )
    for table in "given", "stored":
        work.run(f"DELETE FROM {table} WHERE origin IN (SELECT paired.{table} FROM paired)")
    return count


def _is_whole_log(work: Workspace, load_sample: Callable[[], float]) -> bool:
    """Tell whether the new rows hold nearly all the stored untimed ones, as a full export does."""
    stored = work.value(f"SELECT count(*) FROM old WHERE {_MAY_REPEAT}")
    if not stored or work.value(f"SELECT count(*) FROM kept WHERE {_MAY_REPEAT}") < _NEARLY_ALL * stored:
        return False
    scale = load_sample()
    stored += scale * work.value(
        f"SELECT count(*) FROM sample ANTI JOIN old USING (user_hash) WHERE {_MAY_REPEAT}"
    )
    untimed = f"SELECT {_SAME} FROM {{}} WHERE {_MAY_REPEAT}"
    common = f"{untimed.format('old')} INTERSECT ALL {untimed.format('kept')}"
    return work.value(f"SELECT count(*) FROM ({common})") >= _NEARLY_ALL * stored
