"""The rules by which the cells of a log decide which header is what."""

import re
from collections import Counter
from functools import partial

from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.events import is_stray
from dist_rec.data.interactions.prepare.event_columns import (
    choose_event,
    choose_quantity,
    refuse_late_events,
    refuse_unread_flags,
)
from dist_rec.data.interactions.prepare.time_columns import choose_time, choose_time_of_day
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.read.choice import Choice, Decision, Rule, decide
from dist_rec.data.read.columns import REVIEWS, names
from dist_rec.data.read.headers import Misfit, naming
from dist_rec.data.read.known_headers import is_order_counter
from dist_rec.data.read.samples import Sample
from dist_rec.data.read.workspace import Workspace

_VAGUE_HEADERS = "score", "label"  # a record has a label too; any other likely header promises a verdict
_NUMBER = r"[-+]?[\d.,'\s]*\d[\d.,'\s]*(e[-+]?\d+)?|t(rue)?|f(alse)?|y(es)?|no?"
_VERDICT_WORDS = r"(dis)?liked?|pos(itive)?|neg(ative)?|good|bad|(thumbs?.?)?(up|down)|\d+ ?(/ ?\d+|stars?)"
_MOST_USERS_OF_A_DEVICE = 3  # on average
_NESTED = r"""\{.*|\[(["'{\[\d].*)?\]?"""


def choose_columns(work: Workspace, sample: Sample, staging: Staging) -> Decision:
    """An update has too few rows to overrule the training, so what that left unread stays so."""
    rules: list[Rule] = [
        partial(choose_time, is_update=staging.earlier is not None),
        choose_time_of_day,
        _choose_order_number,
        _choose_numbers,
        _choose_text,
        _check_anonymous_id,
        choose_event,
        refuse_late_events,
        refuse_unread_flags,
        choose_quantity,
    ]
    given = staging.options.columns.values()
    earlier = staging.earlier.manifest.get("unread", []) if staging.earlier else []
    unread = [header for header in earlier if not any(names(header, entry) for entry in given)]
    return decide(work, sample, REVIEWS, staging.options, rules, unread)


def _choose_order_number(choice: Choice) -> None:
    """Without times, the numbers of a user's orders say which came first."""
    if choice.header("timestamp") or not choice.is_open("timestamp"):
        return
    for header in filter(None, [*choice.unread(), choice.header("basket_id")]):
        cells = choice.cells(header)
        if is_order_counter(header) and len(cells) > 1 and cells == _matching(cells, r"\d{1,8}(\.0)?"):
            choice.take("timestamp", header)
            return


def _check_anonymous_id(choice: Choice) -> None:
    """A till's `device_id` names no visitor, and the visitor 17 need not be the user 17."""
    user = choice.header("user_id")
    if not (user and (header := choice.guess("anonymous_id"))):
        return
    rows = choice.table(known=user, anonymous=header)
    pairs, visitors, clashes, same = choice.work.value(
        f"""SELECT [count(DISTINCT (known, anonymous)) FILTER (known NOT NULL),
                    count(DISTINCT anonymous) FILTER (known NOT NULL),
                    count(*) FILTER (known IS NULL AND anonymous IN (SELECT known FROM {rows})),
                    count(*) FILTER (known = anonymous)]
        FROM {rows} WHERE anonymous NOT NULL"""
    )
    if pairs > _MOST_USERS_OF_A_DEVICE * visitors:
        choice.leave("anonymous_id", "many users share each value")
    elif clashes and 2 * same < pairs:
        raise DistRecError(
            f"where {user!r} is blank, {header!r} would serve, but some of its ids are also other users'. "
            f"Set {naming('user_id', header)} columns.anonymous_id=null to know everybody by it, "
            "or columns.anonymous_id=null to drop those rows"
        )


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
            reason = "most of its cells are not numbers"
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
    if header and not choice.cells(header):
        choice.take("text", header)  # so that a column of empty strings is not doubted later


def _matching(cells: Counter[str], pattern: str) -> Counter[str]:
    matches = re.compile(pattern, re.IGNORECASE | re.DOTALL).fullmatch
    return Counter({cell: count for cell, count in cells.items() if matches(cell)})
