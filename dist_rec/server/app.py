"""The routes. docs/server.md describes them."""

import asyncio
import json
import os
import re
import sys
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from importlib.resources import files
from time import monotonic
from typing import Any

import torch
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from threadpoolctl import threadpool_limits

from dist_rec.config import ServeConfig
from dist_rec.core.console import say
from dist_rec.core.cores import fit_thread_pools, usable_cores
from dist_rec.core.errors import DistRecError
from dist_rec.server import schemas
from dist_rec.server.answering import answer_batch
from dist_rec.server.describing import description
from dist_rec.server.guard import Guard, Shortcut, json_response, problem
from dist_rec.server.live import LiveModel, Withdrawn
from dist_rec.server.metrics import Metrics
from dist_rec.server.peers import Peers, Status, combined
from dist_rec.server.scheduling import Scheduler
from dist_rec.server.warned import route_warnings

_SWITCH_SECONDS = 1e-4
_PUBLISH_SECONDS = 0.2
_BODIES: dict[str, type[schemas.Body]] = {
    "/v1/recommend": schemas.Recommend,
    "/v1/rank": schemas.Rank,
    "/v1/complete": schemas.Complete,
    "/v1/similar": schemas.Similar,
    "/v1/related": schemas.Related,
    "/v1/explain": schemas.Explain,
}
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": schemas.Problem, "description": meaning}
    for status, meaning in {
        400: "The model cannot answer this, as for an unknown column, or within its time and size limits",
        401: "The token is missing or wrong",
        413: "The body is too large",
        422: "The body does not fit the schema",
        503: "Too many requests are waiting, or there is no model that may be served",
    }.items()
}
_UNHEALTHY = {"model": schemas.Problem, "description": "The model has stalled, or may not be served"}


def share_cores(config: ServeConfig, workers: int) -> None:
    """A lone worker leaves half of the cores to its event loop, and to loading the next version."""
    fit_thread_pools()
    threads = config.cpus_per_worker or max(1, usable_cores() // max(2, workers))
    torch.set_num_threads(threads)
    threadpool_limits(threads, user_api="blas")


def new_app(
    config: ServeConfig, token: str | None, replica: str | None = None, peers: Peers | None = None
) -> FastAPI:
    """It loads the model, and raises if it cannot. `app.state.scheduler` tells whether it has stalled."""
    share_cores(config, config.workers or 1)
    # The model's thread gives up the GIL at every array call, and by default waits 5 ms to get it back.
    sys.setswitchinterval(_SWITCH_SECONDS)
    route_warnings()
    metrics = Metrics(replica, peers)

    def note_version(is_taken: bool) -> None:
        if peers is None or peers.is_first():
            metrics.versions.labels("taken" if is_taken else "refused").inc()
            if is_taken:
                say(f"serving version {live.model.version}")

    live = LiveModel(config, note_version)

    def take_turn(requests: Sequence[schemas.Body]) -> Sequence[Any]:
        metrics.batches.observe(len(requests))
        return answer_batch(live.served(), requests, config)

    scheduler = Scheduler(take_turn, config)
    own_status = partial(_status, live, scheduler)

    def status() -> Status:
        return combined([own_status(), *(peers.others().values() if peers else ())])

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        live.start()
        publishing = asyncio.create_task(_keep_publishing(peers, own_status))
        yield
        publishing.cancel()
        live.stop()
        scheduler.close()

    # FastAPI's own pages of documentation would load their scripts from another host.
    app = FastAPI(
        title="dist_rec", version=version("dist_rec"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.scheduler = scheduler
    shortcut = _add_lists(app, live, scheduler)
    _add_status(app, live, status, metrics)
    _add_page(app)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(Withdrawn, _withdrawn)
    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(Guard, shortcut=shortcut, config=config, token=token, metrics=metrics, routes=routes)
    return app


def _status(live: LiveModel, scheduler: Scheduler) -> Status:
    fault = live.withdrawal
    if seconds := scheduler.stalled_seconds:
        fault = f"the model has been on one request for {seconds:.0f} seconds"
    taken_at = live.taken_at  # first, since a swap sets it last
    return Status(os.getpid(), monotonic(), live.model.version, taken_at, live.refused, fault)


async def _keep_publishing(peers: Peers | None, status: Callable[[], Status]) -> None:
    """It runs on the event loop, so the others also notice if that hangs."""
    while peers:
        with suppress(OSError):  # the folder is gone when the server is ending
            peers.publish(status())
        await asyncio.sleep(_PUBLISH_SECONDS)


def _add_lists(app: FastAPI, live: LiveModel, scheduler: Scheduler) -> Shortcut:
    """Return a shortcut for sound requests, as FastAPI's handling costs more than a small model's list."""

    async def answer(request: schemas.Body) -> Response:
        try:
            return json_response(await scheduler.answer(live.served(), request))
        except DistRecError as error:
            return problem(400, str(error)[:1000])
        except Withdrawn as error:
            return problem(503, str(error))

    async def shortcut(path: str, body: bytes) -> Response | None:
        try:
            request = _BODIES[path].model_validate(json.loads(body))
        except (KeyError, ValueError, RecursionError):  # FastAPI finds the fault again, and names it
            return None
        return await answer(request)

    for path, schema in _BODIES.items():

        async def route(request: schema) -> Response:  # type: ignore[valid-type]
            return await answer(request)

        model = schemas.Explanation if schema is schemas.Explain else schemas.Lists
        app.post(path, name=path.removeprefix("/v1/"), response_model=model, responses=_PROBLEMS)(route)
    return shortcut


def _add_status(app: FastAPI, live: LiveModel, status: Callable[[], Status], metrics: Metrics) -> None:
    @app.get("/health", response_model=schemas.Health, responses={503: _UNHEALTHY})
    async def health() -> Response:
        now = status()
        return (
            problem(503, now.fault)
            if now.fault
            else json_response({"version": now.version, "refused": now.refused})
        )

    @app.get(
        "/v1/model", response_model=schemas.Description, responses={401: _PROBLEMS[401], 503: _UNHEALTHY}
    )
    def model() -> Response:
        served = live.served()
        return json_response({"version": served.version, **description(served)})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return Response(metrics.text(live.model.name, status().version), media_type=CONTENT_TYPE_LATEST)


def _add_page(app: FastAPI) -> None:
    """Its policy lets no script run but its own, whatever an id or a title holds."""
    html = (files("dist_rec.server") / "page.html").read_text(encoding="utf-8")
    inline = dict(re.findall(r"(?s)<(script|style)>(.*?)</\1>", html))
    sources = [
        f"{tag}-src 'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
        for tag, text in inline.items()
    ]
    policy = "; ".join(["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'", *sources])

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy})


async def _withdrawn(request: Request, error: Exception) -> Response:
    return problem(503, str(error))


async def _invalid(request: Request, error: Any) -> Response:
    """The deepest fault, since a field that may be of several types fails as each of them."""
    fault = max(error.errors(), key=lambda fault: (fault["type"].startswith("too_"), len(_place(fault))))
    place, message = ".".join(_place(fault))[:200], fault["msg"].removeprefix("Value error, ")
    if fault["loc"] == ("body",) and isinstance(fault.get("input"), bytes):
        message = "send the body as JSON, with the header content-type: application/json"
    return problem(422, f"{place}: {message}" if place else message)


def _place(fault: dict[str, Any]) -> list[str]:
    """The fields that lead to it, without the names that pydantic gives to the types of a union."""
    parts = map(str, fault["loc"][1:])
    return [part for part in parts if not re.search(r"[\[-]|^(str|int|float|bool)$", part)]
