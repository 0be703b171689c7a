"""Keeping loaded models usable in a forked process, as under gunicorn or `multiprocessing`.

A child inherits its parent's locks and thread pools, but none of its other threads. So a fork waits until no
call is under way, which leaves no lock held, and the child then stays clear of the OpenMP pools.
"""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


class _Calls:
    """Any number of calls may be under way at once, or else one fork."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.depths: Counter[int] = Counter()  # of each thread that is inside a call
        self.waiting_forks = 0
        self.any_made = False

    def enter(self) -> None:
        thread = threading.get_ident()
        with self.changed:
            self.changed.wait_for(lambda: not self.waiting_forks or thread in self.depths)
            self.depths[thread] += 1
            self.any_made = True

    def leave(self) -> None:
        thread = threading.get_ident()
        with self.changed:
            self.depths[thread] -= 1
            if not self.depths[thread]:
                del self.depths[thread]
                self.changed.notify_all()

    def before_fork(self) -> None:
        with self.changed:
            self.waiting_forks += 1
            # A library may fork inside a call, and two such threads must not wait for each other.
            if threading.get_ident() not in self.depths:
                self.changed.wait_for(lambda: not self.depths)

    def after_fork_in_parent(self) -> None:
        with self.changed:
            self.waiting_forks -= 1
            self.changed.notify_all()

    def after_fork_in_child(self) -> None:
        thread = threading.get_ident()
        self.changed = threading.Condition()
        self.depths = Counter({thread: self.depths[thread]} if thread in self.depths else {})
        self.waiting_forks = 0
        if self.any_made:
            _use_one_thread()


def _use_one_thread() -> None:
    """GNU OpenMP would wait for ever for the threads of the parent's pool."""
    torch.set_num_threads(1)
    if faiss := sys.modules.get("faiss"):  # its wheel has an OpenMP of its own
        faiss.omp_set_num_threads(1)


_CALLS = _Calls()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_CALLS.before_fork,
        after_in_parent=_CALLS.after_fork_in_parent,
        after_in_child=_CALLS.after_fork_in_child,
    )


def fork_safe(call: Callable[P, T]) -> Callable[P, T]:
    """For each public method that loads or computes."""

    @wraps(call)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        _CALLS.enter()
        try:
            return call(*args, **kwargs)
        finally:
            _CALLS.leave()

    return guarded
