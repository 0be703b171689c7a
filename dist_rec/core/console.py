"""Messages and progress bars. They go to stderr; results go to stdout."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from time import monotonic
from typing import Any

from dist_rec.core.errors import masked

_LOG_EVERY_SECONDS = 30
_CELL_CHARACTERS = 80

Advance = Callable[[str, int, int], None]


def say(message: str) -> None:
    # While a bar is shown, rich stands in for `sys.stderr` and prints above the bar.
    print(masked(message), file=sys.stderr, flush=True)


def progress() -> AbstractContextManager[Advance]:
    """Yield `advance(label, done, total)`: a bar on a terminal, an occasional line in a job's log."""
    return _bar() if sys.stderr.isatty() else _log_lines()


@contextmanager
def _log_lines() -> Iterator[Advance]:
    logged = monotonic()

    def advance(label: str, done: int, total: int) -> None:
        nonlocal logged
        if monotonic() - logged > _LOG_EVERY_SECONDS:
            say(f"{label}: {done:,} of {total:,}")
            logged = monotonic()

    yield advance


@contextmanager
def _bar() -> Iterator[Advance]:
    # Only a terminal needs rich, so jobs and tests run where it is not installed.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    # No markup: ids and paths are users' text.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True) as bar:
        task = bar.add_task("", visible=False)

        def advance(label: str, done: int, total: int) -> None:
            if done < bar.tasks[0].completed or bar.finished:
                bar.reset(task)
            bar.update(task, description=label, completed=done, total=total, visible=True)

        yield advance


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """Rows as left-aligned columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def first_rows(blocks: Iterable[Any], count: int = 10) -> list[list[str]]:
    """Of some Arrow tables, for `aligned`."""
    rows = (row for block in blocks for row in block.slice(0, count).to_pylist())
    return [[_cell(value) for value in row.values()] for row in islice(rows, count)]


def _cell(value: object) -> str:
    """A catalogue's text may be long, and hold line ends or a terminal's control codes."""
    if value is None or isinstance(value, float):
        return "" if value is None else f"{value:.4f}"
    text = "|".join(value) if isinstance(value, list) else str(value)
    shortened = text if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 3]}..."
    return "".join(character if character.isprintable() else " " for character in shortened)
