"""`serve`: the app under uvicorn, or on Ray Serve."""

import os
import socket
from dataclasses import replace
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from dist_rec.config import ServeConfig
from dist_rec.core.console import say
from dist_rec.core.credentials import require_workers_have_keys
from dist_rec.core.errors import DistRecError, needs_extra
from dist_rec.models.bundle import model_folder
from dist_rec.recommend.opening import find_run
from dist_rec.server.app import new_app
from dist_rec.server.connections import LimitedConnection
from dist_rec.server.guard import is_loopback

TOKEN = "DIST_REC_TOKEN"  # not a key, since anyone on a machine can read its commands
_SHORTEST_TOKEN = 16
PROXY_CALLBACK = "dist_rec.server.connections.limit_connections"


def serve(config: ServeConfig) -> None:
    """Until the process is told to stop."""
    token = _token(None if is_loopback(config.host) else f"host={config.host} is open to other machines")
    config = replace(config, run=model_folder(find_run(config.run)).uri)
    if config.replicas or config.max_replicas:
        _serve_on_ray(config, token)
        return
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise DistRecError(f"cannot listen on host={config.host} port={config.port}: {error}") from error
    with listener:
        app = new_app(config, token)
        say(f"serving at {_address(config)}")
        http_server(app, config).run([listener])


def http_server(app: ASGIApp, config: ServeConfig) -> uvicorn.Server:
    settings = uvicorn.Config(
        app,
        http=LimitedConnection,
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=config.keep_alive_seconds,
        timeout_graceful_shutdown=30,
    )
    return uvicorn.Server(settings)


def _token(why_needed: str | None) -> str | None:
    token = os.environ.get(TOKEN, "").strip() or None
    if why_needed and len(token or "") < _SHORTEST_TOKEN:
        raise DistRecError(
            f"{why_needed}, so set {TOKEN} to a secret of at least {_SHORTEST_TOKEN} characters"
        )
    return token


def _address(config: ServeConfig) -> str:
    return (
        f"http://[{config.host}]:{config.port}"
        if ":" in config.host
        else f"http://{config.host}:{config.port}"
    )


def _serve_on_ray(config: ServeConfig, token: str | None) -> None:
    from dist_rec.commands.hardware import require_shared
    from dist_rec.distributed.cluster import cluster_nodes, connected, place

    with needs_extra("ray-serve"):
        from dist_rec.distributed.serve import application, run_application

    with connected():
        require_shared([find_run(config.run)], [])
        wanted = replace(config, cpus_per_worker=config.cpus_per_worker or 1)
        # Replicas share no collective, so any number of them may take shares of one GPU.
        placement = place(wanted, 1, cluster_nodes())
        if placement.slots < (config.replicas or 1):
            raise DistRecError(f"replicas={config.replicas}: the cluster holds at most {placement.slots}")
        placed = replace(wanted, device=placement.device, gpus_per_worker=placement.gpus)
        with run_application(
            application(partial(new_app, placed, token), placed), config, PROXY_CALLBACK
        ) as wait:
            say(f"serving at {_address(config)}, on Ray Serve")
            wait()


def declared_application(config: ServeConfig) -> Any:
    """For a Ray Serve config, which says itself where to listen. Each replica reads the token for itself."""
    from dist_rec.distributed.serve import application

    if config.keep_alive_seconds != ServeConfig.keep_alive_seconds:
        raise DistRecError("in a Ray Serve config, keep_alive_seconds is http_options.keep_alive_timeout_s")
    require_workers_have_keys()
    gpus = (
        float(config.wanted_device() == "cuda") if config.gpus_per_worker is None else config.gpus_per_worker
    )
    placed = replace(config, device="cuda" if gpus else "cpu", gpus_per_worker=gpus)
    return application(partial(_guarded_app, placed), placed)


def _guarded_app(config: ServeConfig, replica: str | None = None) -> Any:
    return new_app(config, _token("Ray's own token does not guard the port of Ray Serve"), replica)
