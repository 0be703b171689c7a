"""`serve`: the app under uvicorn, in one process or several, or on Ray Serve."""

import os
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from dist_rec.config import ServeConfig
from dist_rec.core.console import say
from dist_rec.core.cores import usable_cores
from dist_rec.core.credentials import require_workers_have_keys
from dist_rec.core.devices import local_device
from dist_rec.core.errors import DistRecError, needs_extra
from dist_rec.core.memory import memory_limit, own_memory
from dist_rec.models.bundle import model_folder
from dist_rec.recommend.opening import find_run
from dist_rec.server.app import new_app, share_cores
from dist_rec.server.connections import LimitedConnection
from dist_rec.server.guard import is_loopback
from dist_rec.server.peers import Peers
from dist_rec.server.workers import supervise

TOKEN = "DIST_REC_TOKEN"  # not a key, since anyone on a machine can read its commands
_SHORTEST_TOKEN = 16
PROXY_CALLBACK = "dist_rec.server.connections.limit_connections"
_MOST_WORKERS = 16  # by default, since a container without limits sees all of a large host
_ROOM_FOR_A_WORKER = 3  # times its memory: it holds two versions while it swaps, and maps their files
_CONNECTION_SECONDS = 60
_OPEN_FILES = 2**16


def serve(config: ServeConfig) -> None:
    """Until the process is told to stop."""
    token = _token(None if is_loopback(config.host) else f"host={config.host} is open to other machines")
    if config.replicas or config.max_replicas:
        _refuse_workers(config)
        _serve_on_ray(replace(config, run=model_folder(find_run(config.run)).uri), token)
        return
    workers = _wanted_workers(config)
    _allow_many_connections()
    with _listener(config, shared=workers > 1) as listener:
        if workers > 1:
            work = partial(_work, replace(config, device="cpu"), token, listener, workers)
            supervise(work, listener.close, partial(_announce, config))
        else:
            app = new_app(config, token)
            _announce(config, 1)
            http_server(app, config).run([listener])


def _wanted_workers(config: ServeConfig) -> int:
    """Only Linux deals a port's connections out among several sockets."""
    if local_device(config.wanted_device()).type == "cuda":
        limit = "a GPU takes one worker; give device=cpu, or replicas= for several GPUs or shares of one"
    elif sys.platform != "linux":
        limit = "several workers need Linux"
    else:
        return config.workers or max(1, min(usable_cores() // (config.cpus_per_worker or 1), _MOST_WORKERS))
    if config.workers not in (None, 1):
        raise DistRecError(f"workers={config.workers}: {limit}")
    return 1


def _allow_many_connections() -> None:
    """Under the usual limit of 1,024 files, an overloaded server could accept no health check."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _listener(config: ServeConfig, shared: bool, joins: bool = False) -> socket.socket:
    """The first socket is opened to others only once it is bound, so that two servers never share a port."""
    listener = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        if joins:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((config.host, config.port))
        if shared:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.listen(2048)
    except OSError as error:
        listener.close()
        raise DistRecError(f"cannot listen on host={config.host} port={config.port}: {error}") from error
    return listener


def _work(
    config: ServeConfig,
    token: str | None,
    listener: socket.socket,
    wanted: int,
    peers: Peers,
    count: int | None,
    report: Callable[[int], None],
) -> None:
    """The first worker has the `listener`. Each other one listens only once it can answer."""
    app = new_app(replace(config, workers=count), token, peers=peers)
    if count is None:
        fitting = memory_limit() // (_ROOM_FOR_A_WORKER * own_memory())
        count = config.workers or max(1, min(wanted, fitting))
        share_cores(config, count)
    else:
        listener = _listener(config, shared=True, joins=True)
    report(count)
    http_server(app, replace(config, workers=count)).run([listener])


def _announce(config: ServeConfig, workers: int) -> None:
    say(f"serving at {_address(config)}" + (f", with {workers} workers" if workers > 1 else ""))


def http_server(app: ASGIApp, config: ServeConfig) -> uvicorn.Server:
    settings = uvicorn.Config(
        app,
        http=LimitedConnection,
        ws="none",
        proxy_headers=False,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=config.keep_alive_seconds,
        timeout_graceful_shutdown=30,
        # A connection stays with its worker, so one that has been replaced would otherwise remain idle.
        limit_connection_max_age=_CONNECTION_SECONDS if (config.workers or 1) > 1 else None,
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
    _refuse_workers(config)
    require_workers_have_keys()
    gpus = (
        float(config.wanted_device() == "cuda") if config.gpus_per_worker is None else config.gpus_per_worker
    )
    placed = replace(config, device="cuda" if gpus else "cpu", gpus_per_worker=gpus)
    return application(partial(_guarded_app, placed), placed)


def _refuse_workers(config: ServeConfig) -> None:
    if config.workers:
        raise DistRecError("workers= is for one machine; on Ray Serve, replicas= counts the processes")


def _guarded_app(config: ServeConfig, replica: str | None = None) -> Any:
    return new_app(config, _token("Ray's own token does not guard the port of Ray Serve"), replica)
