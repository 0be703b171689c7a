"""The one place that decides which header is what, from the names of the headers and a sample of their cells.

The names come first (`known_headers.py`). Then each rule of the table's kind sees a `Choice`, and may take
another header for a column, leave one unread, or stop because two readings remain.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.data.read.columns import BLANKS, Columns, names
from dist_rec.data.read.headers import Misfit
from dist_rec.data.read.known_headers import known_among
from dist_rec.data.read.samples import Sample
from dist_rec.data.read.workspace import Workspace


@dataclass
class Decision:
    """What the cells have added to the names. JSON can hold it."""

    chosen: dict[str, list[str]] = field(default_factory=dict)  # the headers that were taken for each column
    reasons: dict[str, str] = field(default_factory=dict)  # the headers that were left unread, and why

    def columns(self, columns: Columns) -> Columns:
        return replace(columns.rejecting(*self.reasons), chosen=self.chosen)

    def reads_as(self, other: dict[str, Any] | None) -> bool:
        """Whether a decision that was turned into a dictionary reads every file as this one does."""
        if other is None:
            return False
        return other["chosen"] == self.chosen and other["reasons"].keys() == self.reasons.keys()


@dataclass
class Choice:
    """The headers of some files, while it is decided which is what. Their cells are those of all files."""

    work: Workspace
    options: DataOptions
    wanted: Columns
    headers: list[str]
    rows: pa.Table  # see `Sample.rows`
    decision: Decision

    def header(self, column: str) -> str | None:
        """Return the header that stands for a column so far."""
        return self._matched().get(column)

    def is_open(self, column: str) -> bool:
        """Whether cells may decide a column: the `columns` key names none of these headers, nor null."""
        given = self.options.columns
        header = self.header(column)
        return column not in given or not (given[column] is None or (header and names(header, given[column])))

    def guess(self, column: str) -> str | None:
        """Return the header of a column, if it is only a likely name of it."""
        header = self.header(column)
        columns = self.decision.columns(self.wanted)
        return header if header and columns.is_guess(column, header, self.options.columns) else None

    def unread(self, like: str | None = None) -> list[str]:
        """Return the headers that stand for nothing so far; with `like`, the known ones of that column."""
        taken = {*self._matched().values(), *self.decision.reasons, *self.wanted.rejected}
        free = [header for header in self.headers if header not in taken]
        return free if like is None else known_among(free, like)

    def cells(self, header: str, most: float = math.inf) -> Counter[str]:
        """Return how often each filled cell occurs under a header, or nothing if over `most` differ."""
        if header not in self.rows.column_names:
            return Counter()
        values, counts = pc.value_counts(self.rows[header].drop_null()).flatten()
        if len(values) > most:
            return Counter()
        pairs = zip(values.to_pylist(), counts.to_pylist(), strict=True)
        return Counter({value: count for value, count in pairs if value.lower() not in BLANKS})

    def table(self, **headers: str) -> str:
        """Return SQL for the sampled rows, with each of the `headers` under the name that it is given by."""
        known = self.rows.column_names
        blank = pa.nulls(len(self.rows), pa.string())
        cells = {name: self.rows[header] if header in known else blank for name, header in headers.items()}
        self.work.db.register("sampled", pa.table(cells))
        return "sampled"

    def take(self, column: str, header: str) -> None:
        """Read `header` as the column, before any known header of it. It then counts as no guess."""
        if header not in (taken := self.decision.chosen.setdefault(column, [])):
            taken.append(header)

    def leave(self, column: str, reason: str) -> None:
        """Leave the header of a column unread. The next known header, if there is one, takes its place."""
        header = self._matched()[column]
        self.decision.reasons[header] = str(Misfit(header, column, reason))

    def _matched(self) -> dict[str, str]:
        places = self.decision.columns(self.wanted).match(self.headers, self.options.columns)
        return {column: self.headers[place] for column, place in places.items()}


Rule = Callable[[Choice], None]


def decide(
    work: Workspace,
    sample: Sample,
    wanted: Columns,
    options: DataOptions,
    rules: Sequence[Rule],
    unread: Iterable[str] = (),
) -> Decision:
    """Apply the rules, in their order, to each list of headers that the sample has.

    The `unread` headers stay so, and no reason is told for them.
    """
    decision = Decision(reasons=dict.fromkeys(unread, ""))
    for rule in rules:
        for headers in sample.layouts:
            rule(Choice(work, options, wanted, headers, sample.rows, decision))
    return decision
