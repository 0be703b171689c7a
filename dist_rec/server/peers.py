"""What the workers of one server know of each other, so that any of them can answer for all."""

import json
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple

_SILENT_SECONDS = 10


class Status(NamedTuple):
    pid: int
    time: float  # by the monotonic clock, which a host's processes share
    version: str
    taken_at: float
    refused: str | None
    fault: str | None  # why the worker is not healthy


class Peers(NamedTuple):
    """Each worker keeps its status and its metrics in the `folder`, under its `number`."""

    folder: Path
    number: int

    def publish(self, status: Status) -> None:
        draft = self.folder / f"{self.number}.draft"
        draft.write_text(json.dumps(status))
        draft.replace(self._file)

    def withdraw(self) -> None:
        self._file.unlink(missing_ok=True)

    def others(self) -> dict[int, Status]:
        """Return the status of each other worker that serves, by its number."""
        found = {}
        for file in set(self.folder.glob("*.status")) - {self._file}:
            with suppress(FileNotFoundError):  # it has just died
                status = Status(*json.loads(file.read_text()))
                if (seconds := monotonic() - status.time) > _SILENT_SECONDS:
                    status = status._replace(fault=f"a worker has not responded for {seconds:.0f} seconds")
                found[int(file.stem)] = status
        return found

    def is_first(self) -> bool:
        """The first worker counts what happens to all of them alike."""
        return all(self.number < number for number in self.others())

    @property
    def _file(self) -> Path:
        return self.folder / f"{self.number}.status"


def combined(statuses: list[Status]) -> Status:
    """The server has a version once every worker has taken it, and has any worker's fault."""
    last_to_swap = min(statuses, key=lambda status: status.taken_at)
    faults = (status.fault for status in statuses if status.fault)
    return last_to_swap._replace(fault=next(faults, None))
