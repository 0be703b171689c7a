"""Starting a server's workers, replacing those that die, and ending them all.

uvicorn's own supervisor gives its workers one socket, so one may take every connection. It also imports torch
for each, ends the server if a replacement fails to start, and leaves them running if it is killed itself.
"""

import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from prometheus_client.multiprocess import mark_process_dead

from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, actionable
from dist_rec.server.peers import Peers
from dist_rec.storage.host_files import release_copies

_RETRY_SECONDS = 30
_ENDING_SECONDS = 40  # longer than a worker waits for its last answers
_IN_MEMORY = "/dev/shm"
# It is given the number of workers, unless it is the first, which decides that. It loads the model, calls its
# last argument with that number, and then serves until SIGTERM.
Work = Callable[[Peers, int | None, Callable[[int], None]], None]


class _Worker:
    """It is forked, so it shares the supervisor's imports. No model, store or GPU may be open by then."""

    def __init__(self, work: Work, peers: Peers, count: int | None, delay: float = 0) -> None:
        self.peers = peers
        self._outcome: int | str | None = None
        self.reports, report = multiprocessing.Pipe(duplex=False)
        arguments = work, peers, count, delay, report, os.getpid()
        self.process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
        signal.pthread_sigmask(signal.SIG_BLOCK, _ending_signals())  # until it has handlers of its own
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _ending_signals())
        report.close()

    def outcome(self) -> int | str:
        """Wait until it has loaded the model. Return the number of workers, or why it has failed."""
        if self._outcome is None:
            try:
                self._outcome = self.reports.recv()
            except EOFError:
                self.process.join()
                self._outcome = f"a worker ended with status {self.process.exitcode} while loading the model"
        return self._outcome


def supervise(work: Work, on_forked: Callable[[], None], on_serving: Callable[[int], None]) -> None:
    """Until a signal. The first worker loads alone, so a fault is told and a kernel is compiled only once."""
    in_memory = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
    folder = Path(tempfile.mkdtemp(prefix="dist_rec-", dir=in_memory))
    workers: list[_Worker] = []
    with _noting_signals() as signalled:
        try:
            workers.append(_Worker(work, Peers(folder, 0), None))
            on_forked()
            for worker in workers:  # which grow once the first has loaded
                if signalled in wait([signalled, worker.reports]):
                    return
                if isinstance(count := worker.outcome(), str):
                    raise DistRecError(count)
                workers.extend(_Worker(work, Peers(folder, n), count) for n in range(len(workers), count))
            on_serving(len(workers))
            while signalled not in (ended := wait([signalled, *(one.process.sentinel for one in workers)])):
                for number, worker in enumerate(workers):
                    if worker.process.sentinel in ended:
                        workers[number] = _replacement(worker, work, len(workers))
        finally:
            _end(workers)
            shutil.rmtree(folder, ignore_errors=True)


def _ending_signals() -> list[signal.Signals]:
    """One that is ignored, as under nohup, stays so."""
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    return [number for number in signals if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def _noting_signals() -> Iterator[Connection]:
    """Yield what becomes readable at a signal. A handler's exception would be lost during a fork."""
    signalled, note = multiprocessing.Pipe(duplex=False)
    handlers = {number: signal.signal(number, lambda *_: note.send(None)) for number in _ending_signals()}
    try:
        yield signalled
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _replacement(dead: _Worker, work: Work, count: int) -> _Worker:
    """One that cannot load the model is tried again, as long as another worker serves."""
    peers = dead.peers
    dead.process.join()
    peers.withdraw()
    mark_process_dead(peers.number, str(peers.folder))
    if isinstance(problem := dead.outcome(), int):
        say(f"warning: a worker ended with status {dead.process.exitcode}, and is replaced")
        return _Worker(work, peers, count)
    if not peers.others():
        raise DistRecError(problem)
    say(f"warning: a worker could not start, and is tried again in {_RETRY_SECONDS} seconds: {problem}")
    return _Worker(work, peers, count, _RETRY_SECONDS)


def _end(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + _ENDING_SECONDS
    for worker in workers:
        worker.process.terminate()
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()


def _run(work: Work, peers: Peers, count: int | None, delay: float, report: Connection, parent: int) -> None:
    for number in _ending_signals():
        signal.signal(number, _leave)  # uvicorn passes a signal on once it has sent its last answers
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ending_signals())
    threading.Thread(target=_end_without, args=[parent, peers.folder], daemon=True).start()
    time.sleep(delay)
    try:
        work(peers, count, report.send)
    except Exception as error:
        if os.environ.get("DIST_REC_TRACEBACK") or not (problem := actionable(error)):
            raise
        report.send(str(problem))
    _leave()


def _leave(*_: Any) -> NoReturn:
    """Python's own exit would wait for the thread of a model that has stalled."""
    try:
        release_copies()
    finally:
        os._exit(0)


def _end_without(parent: int, folder: Path) -> None:
    """A supervisor that is killed cannot end its workers, or clean up."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
