"""A time limit for a block of one thread. Python cannot interrupt a thread, so long loops check it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from time import monotonic

from dist_rec.core.errors import DistRecError

_deadline = ContextVar("deadline", default=inf)


class OutOfTime(DistRecError):
    """The block's time limit has passed."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    token = _deadline.set(monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time_limit() -> None:
    """Call this in each step of a loop whose length a request decides."""
    if monotonic() > _deadline.get():
        raise OutOfTime("the time limit has passed")
