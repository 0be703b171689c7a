"""When a guessed rating, weight or event may be left unread. Without it every row is a like, dislikes too."""

from collections.abc import Iterable

from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.events import is_stray
from dist_rec.data.read.cells import filled
from dist_rec.data.read.headers import Headers, Misfit
from dist_rec.data.read.tables import Loaded

_VAGUE_HEADERS = "score", "label"  # a record has a label too; any other likely header promises a verdict
_VERDICT_WORDS = r"(dis)?liked?|pos(itive)?|neg(ative)?|good|bad|(thumbs?.?)?(up|down)|\d+ ?(/ ?\d+|stars?)"


def require_numbers(block: Loaded, column: str, unreadable: str) -> None:
    """Stop at a cell that meets the SQL `unreadable`. The error is a `Misfit` if no number was meant."""
    row = block.work.value(f"SELECT min(rowid) FROM {block.name} WHERE {unreadable}")
    if row is None:
        return
    sql = f"""SELECT [count(*) FILTER ({unreadable}), count(*) FILTER ({filled(column)}),
                      count(*) FILTER (regexp_full_match(lower(trim({column})), ?))] FROM {block.name}"""
    bad, cells, verdicts = block.work.value(sql, _VERDICT_WORDS)
    error = block.complaint(column, row, "is not a number")
    if isinstance(error, Misfit) and (is_stray(bad, cells) or 2 * verdicts > cells):
        raise DistRecError(f"{error.args[2]}; to ignore the column, set columns.{column}=null")
    raise error


def require_meanings(misfits: Iterable[Misfit], read: Headers) -> None:
    """Stop if a header that promises events or verdicts was left unread, and no other took its place."""
    for misfit in misfits:
        header, column, reason = misfit.args
        promises = column == "event" or (column == "rating" and header.strip().lower() not in _VAGUE_HEADERS)
        if promises and column not in read.used:
            raise DistRecError(
                f"the header {header!r} cannot be read as the {column}: {reason}. "
                f"To count every row as a like without it, set columns.{column}=null"
            )
