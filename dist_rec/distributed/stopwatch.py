"""The time that a search has spent, without the time that it waited for nodes."""

from time import monotonic


class Stopwatch:
    """It starts stopped, at `seconds`."""

    def __init__(self, seconds: float, limit: float) -> None:
        self.limit = limit
        self._counted = seconds
        self._running_since: float | None = None

    def update(self, running: bool) -> None:
        self._counted = self.seconds
        self._running_since = monotonic() if running else None

    @property
    def seconds(self) -> float:
        return self._counted + (0 if self._running_since is None else monotonic() - self._running_since)

    @property
    def expired(self) -> bool:
        return self.seconds >= self.limit
