"""Drawing a stream's items while the last ones are still in use."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def ahead(
    items: Iterator[T], depth: int, start: Callable[[], None] | None = None
) -> Generator[T, None, None]:
    """`items`, drawn `depth` steps early on a thread that first calls `start`. Closing it ends the thread."""
    end: Any = object()
    with ThreadPoolExecutor(1, initializer=start) as thread:
        pending = deque(thread.submit(next, items, end) for _ in range(depth))
        while (item := pending.popleft().result()) is not end:
            pending.append(thread.submit(next, items, end))
            yield item
