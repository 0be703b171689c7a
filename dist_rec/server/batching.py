"""Requests that arrive while the model is busy are answered together in its next turn."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, NamedTuple

_MOST_IN_A_BATCH = 64
_LONGEST_WAIT = 2.0  # seconds, after which a caller has most likely given up


class Overloaded(Exception):
    """The request has waited too long for its turn."""


class _Waiting(NamedTuple):
    request: Any
    since: float
    answer: asyncio.Future[Any]


class Batcher:
    """No request waits for others to come. The model runs on one thread, so the event loop stays free."""

    def __init__(self, answer_all: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        """`answer_all` gives each request its answer, or an exception to raise for it."""
        self._answer_all = answer_all
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None

    async def answer(self, request: Any) -> Any:
        entry = _Waiting(request, monotonic(), asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await entry.answer

    async def _work(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:_MOST_IN_A_BATCH], self._waiting[_MOST_IN_A_BATCH:]
            for entry in batch:
                if monotonic() - entry.since > _LONGEST_WAIT:
                    _settle(entry.answer, Overloaded())
            batch = [entry for entry in batch if not entry.answer.done()]
            requests = [entry.request for entry in batch]
            try:
                answers = await asyncio.get_running_loop().run_in_executor(
                    self._thread, self._answer_all, requests
                )
            except Exception as error:
                answers = [error] * len(batch)
            for entry, answer in zip(batch, answers, strict=True):
                _settle(entry.answer, answer)

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def _settle(future: asyncio.Future[Any], answer: Any) -> None:
    if future.done():  # its caller has gone
        return
    if isinstance(answer, Exception):
        future.set_exception(answer)
    else:
        future.set_result(answer)
