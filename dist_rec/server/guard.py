"""What a request must pass before its body is parsed: the token, and the limits on size and on load."""

import asyncio
import ipaddress
import json
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from hmac import compare_digest
from math import inf
from time import perf_counter
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dist_rec.config import ServeConfig
from dist_rec.server.lanes import Overloaded
from dist_rec.server.metrics import Metrics

_OPEN_PATHS = ("/", "/health")  # the page is the same for every model, and asks for the token itself
_BODY_SECONDS = 10
# Parsed, a body takes up to twenty times its size. So few large ones are held, while small ones always pass.
_LARGEST_BODIES_HELD = 16
_SMALL_BODY_BYTES = 2**16
_REFUSALS_A_SECOND = 250
_LONGEST_HOLD = 1.0  # seconds from a request's arrival
_MOST_HELD_REFUSALS = 4096
_NO_SNIFFING = {"x-content-type-options": "nosniff"}

# Given a path and a JSON body, it answers, or returns None to leave the request to the app.
Shortcut = Callable[[str, bytes], Awaitable[Response | None]]


@lru_cache(16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def json_response(content: Any) -> Response:
    """Dates are written as ISO text."""
    return Response(to_json(content, inf_nan_mode="null"), 200, _NO_SNIFFING, "application/json")


def problem(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    """The detail may quote a lone surrogate from the request, which only an escape can write."""
    body = json.dumps({"detail": detail}, ensure_ascii=False, separators=(",", ":"))
    headers = _NO_SNIFFING | (headers or {})
    return Response(body.encode(errors="backslashreplace"), status, headers, "application/json")


_OVERLOADED = problem(503, "too many requests are waiting; try again", {"retry-after": "1"})


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        shortcut: Shortcut,
        config: ServeConfig,
        token: str | None,
        metrics: Metrics,
        routes: Collection[str],
    ) -> None:
        self.app = app
        self.shortcut = shortcut
        self.config = config
        self.token = token
        self.metrics = metrics
        self.routes = routes
        self.waiting = 0
        self.held_bytes = 0  # of the bodies that are arriving, waiting or being answered
        self.held_refusals = 0
        self.last_refusal = -inf  # when the latest one is due

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        headers = dict(reversed(scope["headers"]))  # of a repeated one, the first counts
        status = 500
        start = perf_counter()

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            response = self._refusal(path, headers) or await self._serve(
                path, headers, scope, receive, noting
            )
            if response is _OVERLOADED:
                await self._hold_refusal(start)
            if response:
                await response(scope, receive, noting)
        finally:
            self.metrics.count_request(
                path if path in self.routes else "other", status, perf_counter() - start
            )

    def _refusal(self, path: str, headers: dict[bytes, bytes]) -> Response | None:
        if self.token is None:
            # A page on the web could otherwise point its own name at this machine, and read the answers.
            host = headers.get(b"host", b"localhost").decode("latin-1").lower()
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if not is_loopback(name):
                return problem(403, "without a token, the server answers only to a loopback address")
        elif path not in _OPEN_PATHS:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not compare_digest(given, self.token.encode()):
                return problem(
                    401, "give the header Authorization: Bearer TOKEN", {"www-authenticate": "Bearer"}
                )
        length = headers.get(b"content-length", b"")
        return self._too_large() if length.isdigit() and int(length) > self.config.max_body_bytes else None

    def _too_large(self) -> Response:
        return problem(413, f"the body is over {self.config.max_body_bytes:,} bytes", {"connection": "close"})

    async def _serve(
        self, path: str, headers: dict[bytes, bytes], scope: Scope, receive: Receive, send: Send
    ) -> Response | None:
        """Return the response, unless the app has sent it. A body that is still arriving holds no place."""
        if scope["method"] != "POST":
            await self.app(scope, receive, send)
            return None
        body = bytearray()
        try:
            if refusal := await self._read(receive, body):
                return refusal
            if self.waiting >= self.config.max_waiting:
                return _OVERLOADED
            with self._taking_a_place():
                is_json = headers.get(b"content-type", b"").partition(b";")[0] == b"application/json"
                if is_json and (response := await self.shortcut(path, bytes(body))):
                    return response
                await self.app(scope, _replaying(bytes(body), receive), send)
                return None
        except Overloaded:
            return _OVERLOADED
        finally:
            self.held_bytes -= len(body)

    async def _read(self, receive: Receive, body: bytearray) -> Response | None:
        """Fill `body`, or return why not."""
        most_held = _LARGEST_BODIES_HELD * self.config.max_body_bytes
        more = True
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while more:
                    message = await receive()
                    piece = message.get("body", b"")
                    body += piece
                    self.held_bytes += len(piece)
                    more = message.get("more_body", False)
                    if len(body) > self.config.max_body_bytes:
                        return self._too_large()
                    if len(body) > _SMALL_BODY_BYTES and self.held_bytes > most_held:
                        return _OVERLOADED
        except TimeoutError:
            return problem(
                408, f"the body did not arrive within {_BODY_SECONDS} seconds", {"connection": "close"}
            )
        return None

    @contextmanager
    def _taking_a_place(self) -> Iterator[None]:
        self.waiting += 1
        self.metrics.waiting.set(self.waiting)
        try:
            yield
        finally:
            self.waiting -= 1
            self.metrics.waiting.set(self.waiting)

    async def _hold_refusal(self, arrival: float) -> None:
        """Space the refusals out, or callers who retry at once would take all of the model's CPU.

        The request's body is gone by now, so it holds only its connection.
        """
        now = perf_counter()
        due = min(max(now, self.last_refusal + 1 / _REFUSALS_A_SECOND), arrival + _LONGEST_HOLD)
        self.last_refusal = max(self.last_refusal, due)
        if due <= now or self.held_refusals >= _MOST_HELD_REFUSALS:
            return
        self.held_refusals += 1
        try:
            await asyncio.sleep(due - now)
        finally:
            self.held_refusals -= 1


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return unread.pop() if unread else await receive()

    return replayed
