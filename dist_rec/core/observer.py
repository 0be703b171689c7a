"""What long work tells whoever started it."""

from typing import Any, Protocol


class Observer(Protocol):
    """Told of progress, on the first rank only."""

    def on_message(self, message: str) -> None: ...

    def on_progress(self, label: str, done: int, total: int) -> None: ...

    def on_epoch(self, record: dict[str, Any]) -> bool:
        """Return False to stop training."""
