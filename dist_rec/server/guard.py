"""What a request must pass before its body is parsed: the token, and the limits on size and on load."""

import asyncio
import ipaddress
import json
from collections.abc import Collection
from hmac import compare_digest
from time import perf_counter
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dist_rec.config import ServeConfig
from dist_rec.server.metrics import Metrics

_OPEN_PATHS = ("/", "/health")  # the page is the same for every model, and asks for the token itself
_BODY_SECONDS = 10
# Parsed, a body takes up to twenty times its size. So few large ones are held, while small ones always pass.
_LARGEST_BODIES_HELD = 16
_SMALL_BODY_BYTES = 2**16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Dates are written as ISO text. A lone surrogate that is quoted from a request keeps its JSON escape."""
    text = json.dumps(
        content,
        ensure_ascii=False,
        separators=(",", ":"),
        allow_nan=False,
        default=lambda date: date.isoformat(),
    )
    body = text.encode(errors="backslashreplace")
    return Response(
        body, status, {"x-content-type-options": "nosniff", **(headers or {})}, "application/json"
    )


def problem(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return json_response({"detail": detail}, status, headers)


def overloaded() -> Response:
    return problem(503, "too many requests are waiting; try again", {"retry-after": "1"})


class Guard:
    def __init__(
        self, app: ASGIApp, config: ServeConfig, token: str | None, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self.app = app
        self.config = config
        self.token = token
        self.metrics = metrics
        self.routes = routes
        self.waiting = 0
        self.held_bytes = 0  # of the bodies that are arriving, waiting or being answered
        metrics.waiting.set_function(lambda: self.waiting)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        route, status, start = path if path in self.routes else "other", 500, perf_counter()

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if refusal := self._refusal(path, Headers(scope=scope)) or await self._serve(
                scope, receive, noting
            ):
                await refusal(scope, receive, noting)
        finally:
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(perf_counter() - start)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if self.token is None:
            # A page on the web could otherwise point its own name at this machine, and read the answers.
            host = headers.get("host", "localhost").lower()
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if not is_loopback(name):
                return problem(403, "without a token, the server answers only to a loopback address")
        elif path not in _OPEN_PATHS:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(given.encode("latin-1"), self.token.encode()):
                return problem(
                    401, "give the header Authorization: Bearer TOKEN", {"www-authenticate": "Bearer"}
                )
        length = headers.get("content-length", "")
        return self._too_large() if length.isdecimal() and int(length) > self.config.max_body_bytes else None

    def _too_large(self) -> Response:
        return problem(413, f"the body is over {self.config.max_body_bytes:,} bytes", {"connection": "close"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> Response | None:
        """Pass the request on, or return why not. One whose body is still arriving holds no place."""
        if scope["method"] != "POST":
            await self.app(scope, receive, send)
            return None
        body = bytearray()
        try:
            return await self._read(receive, body) or await self._pass_on(scope, bytes(body), receive, send)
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
                        return overloaded()
        except TimeoutError:
            return problem(
                408, f"the body did not arrive within {_BODY_SECONDS} seconds", {"connection": "close"}
            )
        return None

    async def _pass_on(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> Response | None:
        if self.waiting >= self.config.max_waiting:
            return overloaded()
        unread = [{"type": "http.request", "body": body}]

        async def replayed() -> Message:
            return unread.pop() if unread else await receive()

        self.waiting += 1
        try:
            await self.app(scope, replayed, send)
        finally:
            self.waiting -= 1
        return None
