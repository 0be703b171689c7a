"""Giving the ids of an update's rows, in the table `kept`, the spelling of the known ones."""

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.prepare.earlier_rows import Earlier
from dist_rec.data.interactions.prepare.reading import USER_HASH, draw
from dist_rec.data.known_ids import outline, spelling_keys
from dist_rec.data.read.spellings import match_known, shortest_sql
from dist_rec.data.read.workspace import Workspace


def respell_ids(work: Workspace, earlier: Earlier, options: DataOptions) -> list[str]:
    """Return a note for each column that changed.

    Known ids such as `7` and `007` show that the spelling counts, and then nothing is certain.
    """
    notes = []
    for of in "user", "item":
        column = f"{of}_id"
        if not _may_be_respelled(earlier, of, earlier.strangers(of, f"SELECT {column} FROM kept")):
            continue
        earlier.number_all(of)
        known = f"SELECT {column} FROM numbered_{of}s"
        if not (note := match_known(work, "kept", column, known, respell=False)):
            continue
        if work.value(f"SELECT count(DISTINCT lower({shortest_sql(column)})) < count(*) FROM ({known})"):
            continue
        work.run(f"UPDATE kept SET {column} = twins.id FROM twins WHERE {column} = twins.given")
        _respell_unknown(work, column, known)
        notes.append(f"{note}; they are read as the known ones")
    if notes:
        work.run(f"UPDATE kept SET user_hash = {USER_HASH}, draw = {draw(options.split_seed)}")
    return notes


def _may_be_respelled(earlier: Earlier, of: str, strangers: pa.Array) -> bool:
    """Only then are all the known ids needed. An id such as `1.2E+12` may have lost its digits."""
    if not len(strangers):
        return False
    known = one_chunk(earlier.lookalikes(of, strangers)["id"])
    known = known.filter(pc.is_in(outline(known), outline(strangers)))
    has_twin = pc.is_in(spelling_keys(strangers), spelling_keys(known))
    return pc.or_(has_twin, pc.match_substring(strangers, "e+", ignore_case=True)).true_count > 0


def _respell_unknown(work: Workspace, column: str, known: str) -> None:
    """A new id has lost its zeros too. It gets them back by a rule that fits every known id and twin."""
    width = work.value(f"SELECT min(length({column})) FROM ({known})")

    def padded(name: str) -> str:
        short = shortest_sql(name)
        is_short = f"regexp_full_match({short}, '[0-9]+') AND length({short}) < {width}"
        return f"if({is_short}, lpad({short}, {width}, '0'), {short})"

    for rule in shortest_sql, padded, "lower({})".format, "upper({})".format:
        fits_twins = work.value(f"SELECT bool_and({rule('given')} = id) FROM twins")
        if fits_twins and work.value(f"SELECT bool_and({rule(column)} = {column}) FROM ({known})"):
            work.run(f"UPDATE kept SET {column} = {rule(column)}")
            return
