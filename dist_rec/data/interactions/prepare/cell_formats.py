"""How a log's times and numbers are written.

A block of rows is read in the format that is likeliest so far. Once all have been seen, the format is
settled, and those that were read in another are read again.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.data.read.cells import LOG_NUMBERS
from dist_rec.data.read.decimal_marks import marks_in, settled_mark
from dist_rec.data.read.headers import Headers
from dist_rec.data.read.tables import Loaded
from dist_rec.data.read.time_cells import UNIX, parse_times, with_time_of_day
from dist_rec.data.read.time_formats import FORMAT_NAMES, Evidence, TimeFormat

_COUNTER = r"(?i)(?!.*(date|time|day)).*(id|number|num|no|index|position|step|seq(uence)?)\W*"


class Settled(NamedTuple):
    times: TimeFormat
    decimal: str | None  # if the cells call for it
    date_format: str | None  # to record
    notes: list[str]

    def changes(self, blocks: Iterable[dict[str, Any]]) -> bool:
        """Whether these blocks would now be read otherwise."""
        return self.decimal is not None or any(
            Evidence(**block["times"]).depends_on(TimeFormat(*block["format"]), self.times)
            for block in blocks
            if "times" in block
        )


class CellReader:
    """Reads the times of one task's blocks, and keeps in `blocks` what each shows.

    An update is not guessed to have changed to a spreadsheet's days; its checks refuse such small times.
    """

    def __init__(self, options: DataOptions, is_update: bool, settled: Settled | None) -> None:
        self.options = replace(options, decimal=settled.decimal) if settled and settled.decimal else options
        self.is_update = is_update
        self.settled = settled
        self.blocks: list[dict[str, Any]] = []
        self._evidence = Evidence.joined([])

    def seconds(self, block: Loaded, rows: pa.Table, headers: Headers, delimiter: str) -> pa.Array:
        first_row = rows["rowid"][0].as_py() if len(rows) else 0
        shown: dict[str, Any] = {"has_semicolons": delimiter == ";", "marks": []}
        self.blocks.append(shown)
        if not self.options.decimal:
            columns = [column for column in LOG_NUMBERS if column in headers.used]
            shown["marks"] = [marks_in(block, rows[column], column, first_row) for column in columns]
        if "timestamp" not in headers.used:
            return pa.nulls(len(rows), pa.float64())
        cells = rows["timestamp"]
        if "time_of_day" in headers.used:
            cells = with_time_of_day(cells, rows["time_of_day"])
        if rows["item_id"].null_count:  # such as a line of totals
            cells = pc.if_else(rows["item_id"].is_valid(), cells, None)
        times = parse_times(block.work, cells, self.options.date_format)
        if re.fullmatch(_COUNTER, headers.used["timestamp"][0]) and not self.options.date_format:
            shown["counts"] = len(times.numbers.rows) > 0
            times = times.with_numbers_as(UNIX)

        def describe(row: int) -> str:
            place = block.describe("timestamp", first_row + row)[1].partition(": timestamp ")[0]
            return f"{place}: timestamp {cells[row].as_py()[:60]!r}"

        evidence = Evidence.of(times, describe)
        self._evidence = Evidence.joined([self._evidence, evidence])
        likeliest = self._evidence.likely(self.options.date_format, not self.is_update)[0]
        chosen = self.settled.times if self.settled else likeliest
        shown |= {"times": asdict(evidence), "format": list(chosen)}
        seconds = times.under(*chosen)
        return pa.array(seconds, mask=~np.isfinite(seconds))


def settle(blocks: Sequence[dict[str, Any]], options: DataOptions, is_update: bool) -> Settled:
    """Stop if a time cannot be read, or if the times or the numbers can be read in two ways."""
    evidence = Evidence.joined(Evidence(**block["times"]) for block in blocks if "times" in block)
    times = evidence.settled(options.date_format, not is_update)
    marks = [own for block in blocks for own in block["marks"]]
    decimal = settled_mark(marks, any(block["has_semicolons"] for block in blocks))
    found = None if options.date_format else evidence.to_record(times)
    notes = [f"the times are read as {FORMAT_NAMES[found]} (date_format={found})"] if found else []
    if any(block.get("counts") for block in blocks):
        found = found or UNIX
    if decimal:
        notes.append(f"the numbers are read with a decimal {decimal} (decimal={decimal})")
    return Settled(times, decimal, options.date_format or found, notes)
