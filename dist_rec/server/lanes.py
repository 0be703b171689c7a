"""A queue of requests with a thread of its own, so that slow requests never stand before quick ones."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any

_MOST_IN_A_BATCH = 64
# It gives each request its answer, or the exception that stands for it.
AnswerBatch = Callable[[Sequence[Any]], Sequence[Any]]


class Overloaded(Exception):
    """The lane is full, or the request has waited too long for its turn."""


@dataclass(eq=False)
class _Waiting:
    request: Any
    is_batchable: bool
    answer: asyncio.Future[Any]


class Lane:
    """Each turn takes the oldest request, and those that can share its work. None waits for more to come."""

    def __init__(
        self, answer_batch: AnswerBatch, places: int, longest_wait: float, longest_turn: float
    ) -> None:
        """`places` requests may wait, each for `longest_wait` seconds."""
        self.places = places
        self.longest_wait = longest_wait
        self.longest_turn = longest_turn
        self._answer_batch = answer_batch
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None
        self._turn_began: float | None = None

    @property
    def stalled_seconds(self) -> float:
        """The current turn's length if that is over `longest_turn`, and else 0. A queue is no stall."""
        began = self._turn_began
        seconds = 0.0 if began is None else monotonic() - began
        return seconds if seconds > self.longest_turn else 0.0

    async def answer(self, request: Any, is_batchable: bool) -> Any:
        """All the waiting requests that are batchable may be answered in one turn."""
        if len(self._waiting) >= self.places:
            raise Overloaded
        loop = asyncio.get_running_loop()
        entry = _Waiting(request, is_batchable, loop.create_future())
        self._waiting.append(entry)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        expiry = loop.call_later(self.longest_wait, self._shed, entry)
        try:
            return await entry.answer
        except asyncio.CancelledError:
            self._shed(entry)
            raise
        finally:
            expiry.cancel()

    def _shed(self, entry: _Waiting) -> None:
        if entry in self._waiting:
            self._waiting.remove(entry)
            _settle(entry.answer, Overloaded())

    async def _work(self) -> None:
        while self._waiting:
            batch = self._next_batch()
            unanswered = []
            for entry, answer in zip(batch, await self._turn(batch), strict=True):
                if answer is None:
                    entry.is_batchable = False
                    unanswered.append(entry)
                else:
                    _settle(entry.answer, answer)
            self._waiting[:0] = unanswered

    def _next_batch(self) -> list[_Waiting]:
        if not self._waiting[0].is_batchable:
            return [self._waiting.pop(0)]
        batch = [entry for entry in self._waiting if entry.is_batchable][:_MOST_IN_A_BATCH]
        taken = set(batch)
        self._waiting = [entry for entry in self._waiting if entry not in taken]
        return batch

    async def _turn(self, batch: list[_Waiting]) -> Sequence[Any]:
        """The requests of a batch that fails are asked again alone, so that a fault stays with its own."""
        requests = [entry.request for entry in batch]
        self._turn_began = monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, self._answer_batch, requests
            )
        except Exception as error:
            return [error] if len(batch) == 1 else [None] * len(batch)
        finally:
            self._turn_began = None

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def _settle(future: asyncio.Future[Any], answer: Any) -> None:
    if future.done():  # its caller has gone
        return
    if isinstance(answer, Exception):
        future.set_exception(answer)
    else:
        future.set_result(answer)
