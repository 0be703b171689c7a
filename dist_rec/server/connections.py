"""uvicorn's connections, with limits. By itself it waits for ever for headers, of any size."""

import asyncio

from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEADER_SECONDS = 10
_ANSWER_SECONDS = 300  # longer than any request may wait and be worked on
_MOST_HEADER_BYTES = 2**16
_MOST_PIPELINED = 64


class LimitedConnection(HttpToolsProtocol):
    """It always has one deadline: for a request's headers, for its answer, or for the next request.

    No byte that arrives puts the deadline off, so a client cannot hold the connection by trickling.
    """

    _cutoff: asyncio.TimerHandle | None = None
    _header_bytes = 0  # since the parser last finished headers, or handed on a piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._cut_off_in(_HEADER_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._cutoff:
            self._cutoff.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES or len(self.pipeline) > _MOST_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self.cycle is not None and self.cycle.response_complete:
            self._cut_off_in(_HEADER_SECONDS)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._cut_off_in(_ANSWER_SECONDS)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._cut_off_in(_ANSWER_SECONDS if self.pipeline else self.timeout_keep_alive + _HEADER_SECONDS)
        super().on_response_complete()

    def _cut_off_in(self, seconds: float) -> None:
        """It aborts, since closing would wait for a client that does not read its answer."""
        if self._cutoff:
            self._cutoff.cancel()
        self._cutoff = self.loop.call_later(seconds, self.transport.abort)


def limit_connections() -> None:
    """Make them this process's default. Ray's proxy calls this, as it has no setting for its uvicorn."""
    HTTP_PROTOCOLS["auto"] = f"{__name__}:{LimitedConnection.__name__}"
