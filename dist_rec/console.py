"""Messages and progress bars. They go to stderr; results go to stdout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any

from dist_rec.errors import masked

if TYPE_CHECKING:
    from rich.console import Console

_LOG_EVERY_SECONDS = 30
_CELL_CHARACTERS = 80

Advance = Callable[[str, int, int], None]


@cache
def _console() -> "Console":
    """Made at the first message, so that the models and the loop can be imported without rich."""
    from rich.console import Console

    # No markup: ids and paths are users' text.
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    _console().print(masked(message))


@contextmanager
def progress() -> Iterator[Advance]:
    """Yield `advance(label, done, total)`: a bar on a terminal, an occasional line in a job's log."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = _console()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    live = console.is_terminal
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, disable=not live) as bar:
        task = bar.add_task("", visible=False)
        logged = monotonic()

        def advance(label: str, done: int, total: int) -> None:
            nonlocal logged
            if done < bar.tasks[0].completed or bar.finished:
                bar.reset(task)
            bar.update(task, description=label, completed=done, total=total, visible=True)
            if not live and monotonic() - logged > _LOG_EVERY_SECONDS:
                say(f"{label}: {done:,} of {total:,}")
                logged = monotonic()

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
