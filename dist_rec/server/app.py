"""The routes. docs/server.md describes them."""

import re
import sys
from base64 import b64encode
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from hashlib import sha256
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import torch
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from dist_rec.config import ServeConfig
from dist_rec.core.cores import fit_thread_pools, usable_cores
from dist_rec.core.errors import DistRecError
from dist_rec.server import schemas
from dist_rec.server.answering import answer_batch
from dist_rec.server.describing import description
from dist_rec.server.guard import Guard, json_response, overloaded, problem
from dist_rec.server.lanes import Overloaded
from dist_rec.server.live import LiveModel, Withdrawn
from dist_rec.server.metrics import Metrics
from dist_rec.server.scheduling import Scheduler
from dist_rec.server.warned import route_warnings

_SWITCH_SECONDS = 1e-4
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


def new_app(config: ServeConfig, token: str | None, replica: str | None = None) -> FastAPI:
    """It loads the model, and raises if it cannot. `app.state.scheduler` tells whether it has stalled."""
    fit_thread_pools()
    # Half of the cores are left to the event loop, and to loading the next version.
    torch.set_num_threads(config.cpus_per_worker or max(1, usable_cores() // 2))
    # The model's thread gives up the GIL at every array call, and by default waits 5 ms to get it back.
    sys.setswitchinterval(_SWITCH_SECONDS)
    route_warnings()
    metrics = Metrics(replica)
    live = LiveModel(config, lambda taken: metrics.versions.labels("taken" if taken else "refused").inc())

    def take_turn(requests: Sequence[schemas.Body]) -> Sequence[Any]:
        metrics.batches.observe(len(requests))
        return answer_batch(live.served(), requests, config)

    scheduler = Scheduler(take_turn, config)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        live.start()
        yield
        live.stop()
        scheduler.close()

    # FastAPI's own pages of documentation would load their scripts from another host.
    app = FastAPI(
        title="dist_rec", version=version("dist_rec"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.scheduler = scheduler
    _add_lists(app, live, scheduler)
    _add_status(app, live, scheduler, metrics)
    _add_page(app)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(Withdrawn, _withdrawn)
    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(Guard, config=config, token=token, metrics=metrics, routes=routes)
    return app


def _add_lists(app: FastAPI, live: LiveModel, scheduler: Scheduler) -> None:
    async def answer(request: schemas.Body) -> Response:
        try:
            return json_response(await scheduler.answer(live.served(), request))
        except Overloaded:
            return overloaded()
        except DistRecError as error:
            return problem(400, str(error)[:1000])

    @app.post("/v1/recommend", response_model=schemas.Lists, responses=_PROBLEMS)
    async def recommend(request: schemas.Recommend) -> Response:
        return await answer(request)

    @app.post("/v1/rank", response_model=schemas.Lists, responses=_PROBLEMS)
    async def rank(request: schemas.Rank) -> Response:
        return await answer(request)

    @app.post("/v1/complete", response_model=schemas.Lists, responses=_PROBLEMS)
    async def complete(request: schemas.Complete) -> Response:
        return await answer(request)

    @app.post("/v1/similar", response_model=schemas.Lists, responses=_PROBLEMS)
    async def similar(request: schemas.Similar) -> Response:
        return await answer(request)

    @app.post("/v1/related", response_model=schemas.Lists, responses=_PROBLEMS)
    async def related(request: schemas.Related) -> Response:
        return await answer(request)

    @app.post("/v1/explain", response_model=schemas.Explanation, responses=_PROBLEMS)
    async def explain(request: schemas.Explain) -> Response:
        return await answer(request)


def _add_status(app: FastAPI, live: LiveModel, scheduler: Scheduler, metrics: Metrics) -> None:
    @app.get("/health", response_model=schemas.Health, responses={503: _UNHEALTHY})
    async def health() -> Response:
        if seconds := scheduler.stalled_seconds:
            return problem(503, f"the model has been on one request for {seconds:.0f} seconds")
        return json_response({"version": live.served().version, "refused": live.refused})

    @app.get(
        "/v1/model", response_model=schemas.Description, responses={401: _PROBLEMS[401], 503: _UNHEALTHY}
    )
    def model() -> Response:
        served = live.served()
        return json_response({"version": served.version, **description(served)})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        served = live.model
        return Response(metrics.text(served.name, served.version), media_type=CONTENT_TYPE_LATEST)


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
