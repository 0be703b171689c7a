"""The warnings of the Python API go to the caller whose request raised them, and not to the log."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

_MOST_WARNINGS = 20
_MOST_CHARACTERS = 1000
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def route_warnings() -> None:
    """Call this once. `warnings.catch_warnings` would mix up the warnings of different threads."""
    # By default Python shows a text only once, and remembers each one for good.
    warnings.filterwarnings("always", category=UserWarning, module=r"dist_rec\.")
    warnings.showwarning = partial(_collect_or_show, warnings.showwarning)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the warnings of this thread."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def _collect_or_show(show: Any, message: Warning | str, category: type[Warning], *place: Any) -> None:
    messages = _collected.get()
    if messages is None or not issubclass(category, UserWarning):
        show(message, category, *place)
    elif (text := str(message)[:_MOST_CHARACTERS]) not in messages and len(messages) < _MOST_WARNINGS:
        messages.append(text)
