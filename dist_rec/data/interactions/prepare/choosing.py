"""The rules by which the cells of a log decide which header is what."""

import re
from collections import Counter

from dist_rec.data.interactions.events import is_stray
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.choice import Choice, Decision, decide
from dist_rec.data.read.columns import REVIEWS
from dist_rec.data.read.headers import Misfit
from dist_rec.data.read.samples import Sample
from dist_rec.data.read.workspace import Workspace

_VAGUE_HEADERS = "score", "label"  # a record has a label too; any other likely header promises a verdict
_NUMBER = r"[-+]?[\d., ]*\d[\d., ]*(e[-+]?\d+)?|t(rue)?|f(alse)?|y(es)?|no?"
_VERDICT_WORDS = r"(dis)?liked?|pos(itive)?|neg(ative)?|good|bad|(thumbs?.?)?(up|down)|\d+ ?(/ ?\d+|stars?)"
_NESTED = r"""\{.*|\[(["'{\[\d].*)?\]?"""


def choose_columns(work: Workspace, sample: Sample, staging: Staging) -> Decision:
    rules = [_choose_time, _choose_numbers, _choose_text]
    return decide(work, sample, REVIEWS, staging.options, rules)


def _choose_time(choice: Choice) -> None:
    while (header := choice.guess("timestamp")) and (cells := choice.cells(header)):
        if choice.options.date_format or cells != _matching(cells, r"\d{1,8}(\.\d*)?"):
            break
        choice.leave("timestamp", "its numbers are too small for Unix time; columns.timestamp= reads them")


def _choose_numbers(choice: Choice) -> None:
    """A guessed column that mostly holds something else, such as `1.2 kg`, is not what its header suggests.

    A stray word among numbers stops the reading later, which can name its row.
    """
    for column in "rating", "weight", "quantity":
        while (header := choice.guess(column)) and (cells := choice.cells(header)):
            others = cells - _matching(cells, _NUMBER)
            if (
                is_stray(others.total(), cells.total())
                or 2 * _matching(cells, _VERDICT_WORDS).total() > cells.total()
            ):
                break
            reason = f"it holds {min(others)[:60]!r}, which is not a number"
            choice.leave(column, reason)
            if (
                column == "rating"
                and header.strip().lower() not in _VAGUE_HEADERS
                and not choice.header(column)
            ):
                raise Misfit(header, column, reason).as_stop()


def _choose_text(choice: Choice) -> None:
    while (header := choice.guess("text")) and (cells := choice.cells(header)):
        if 2 * _matching(cells, _NESTED).total() >= cells.total():
            choice.leave("text", "it holds lists or records")
        elif not _matching(cells, r".*[^\W\d_].*"):
            choice.leave("text", "it has no words")
        else:
            break


def _matching(cells: Counter[str], pattern: str) -> Counter[str]:
    matches = re.compile(pattern, re.IGNORECASE | re.DOTALL).fullmatch
    return Counter({cell: count for cell, count in cells.items() if matches(cell)})
