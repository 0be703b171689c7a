"""Carrying a worker's progress to the process that shows it."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

if TYPE_CHECKING:  # or the mailbox's process would spend seconds importing torch
    from dist_rec.core.observer import Observer


class _Mailbox:
    def __init__(self) -> None:
        self.calls: asyncio.Queue[tuple[Any, ...] | None] = asyncio.Queue()
        self.replies: asyncio.Queue[bool] = asyncio.Queue()

    async def tell(self, call: tuple[Any, ...] | None) -> None:
        self.calls.put_nowait(call)

    async def ask(self, call: tuple[Any, ...]) -> bool:
        self.calls.put_nowait(call)
        return await self.replies.get()

    async def next_call(self) -> tuple[Any, ...] | None:
        return await self.calls.get()

    async def reply(self, answer: bool) -> None:
        self.replies.put_nowait(answer)


class _Relay:
    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def on_message(self, message: str) -> None:
        ray.get(self.mailbox.tell.remote(("on_message", message)))

    def on_progress(self, label: str, done: int, total: int) -> None:
        self.mailbox.tell.remote(("on_progress", label, done, total))

    def on_epoch(self, record: dict[str, Any]) -> bool:
        return ray.get(self.mailbox.ask.remote(("on_epoch", record)))


@contextmanager
def relayed(observer: "Observer") -> Iterator["Observer"]:
    """Yield an observer for workers to take along, whose calls arrive at `observer`."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()

    def deliver() -> None:
        try:
            while call := ray.get(mailbox.next_call.remote()):
                answer = getattr(observer, call[0])(*call[1:])
                if call[0] == "on_epoch":
                    mailbox.reply.remote(answer)
        finally:
            ray.kill(mailbox)  # also after a failure here, so that no worker waits for a reply

    with ThreadPoolExecutor(1) as thread:
        delivery = thread.submit(deliver)
        try:
            yield _Relay(mailbox)
        finally:
            mailbox.tell.remote(None)
            delivery.result()
