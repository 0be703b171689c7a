"""An ASGI app on Ray Serve."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client

from dist_rec.config import ServeConfig
from dist_rec.core.errors import DistRecError, first_line

NAME = "dist_rec"
PROXY_CALLBACK_VARIABLE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
_HUNG_SECONDS = 300  # on one request, after which a replica is replaced
_BUSY = 8  # a replica that has more on average calls for another


def application(new_app: Callable[[str], Any], config: ServeConfig) -> Any:
    """Each replica calls `new_app` with its name. The config's `gpus_per_worker` is settled."""
    least = config.replicas or 1
    if (most := config.max_replicas or least) < least:
        raise DistRecError(f"max_replicas={most} is less than replicas={least}")

    @serve.ingress()
    class Replica:
        def __serve_build_asgi_app__(self) -> Any:
            self.served = new_app(serve.get_replica_context().replica_id.unique_id)
            return self.served

        async def check_health(self) -> None:
            if (seconds := self.served.state.scheduler.stalled_seconds) > _HUNG_SECONDS:
                raise RuntimeError(f"the model has been on one request for {seconds:.0f} seconds")

    scaling: dict[str, Any] = {"num_replicas": least}
    if most > least:
        limits = {"min_replicas": least, "max_replicas": most, "target_ongoing_requests": _BUSY}
        scaling = {"autoscaling_config": limits}
    deployment = serve.deployment(
        Replica,
        name="model",
        ray_actor_options={"num_cpus": config.cpus_per_worker or 1, "num_gpus": config.gpus_per_worker or 0},
        # With fewer, slow requests could take every place before the app's own lanes see them.
        max_ongoing_requests=config.max_waiting,
        max_queued_requests=config.max_waiting,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
        **scaling,
    )
    return deployment.bind()


@contextmanager
def run_application(bound: Any, config: ServeConfig, proxy_callback: str) -> Iterator[Callable[[], object]]:
    """Yield, once it serves, a function that waits for SIGTERM. The application ends with the block.

    Each of Ray's proxies calls the function that `proxy_callback` names before it listens.
    """
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    quiet = {"enable_access_log": False, "log_level": "WARNING"}
    http = {"host": config.host, "port": config.port, "keep_alive_timeout_s": config.keep_alive_seconds}
    inherited = {"runtime_env": {"env_vars": {PROXY_CALLBACK_VARIABLE: proxy_callback}}}
    running = _get_global_client(raise_if_no_controller_running=False)
    if running:
        _require_options(running.http_config, config)
    try:
        serve.start(http_options=http, logging_config=quiet, controller_options=inherited)
        serve.run(bound, name=NAME)
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        said = [line for line in str(error).splitlines() if "Error: " in line]
        raise DistRecError(f"Ray Serve could not start: {said[-1] if said else first_line(error)}") from error
    try:
        yield stopped.wait
    finally:
        serve.delete(NAME)
        if not running and not serve.status().applications:
            serve.shutdown()  # or its proxies would keep this address, whatever the next command asks for


def _require_options(running: Any, config: ServeConfig) -> None:
    """Ray ignores the options of a second start, so a server meant for loopback could be open to all."""
    is_same_address = (running.host, running.port) == (config.host, config.port)
    if not is_same_address or running.keep_alive_timeout_s < config.keep_alive_seconds:
        raise DistRecError(
            f"Ray Serve already runs on this cluster, with host={running.host} port={running.port} "
            f"keep_alive_seconds={running.keep_alive_timeout_s}; give those, or run `serve shutdown` first"
        )
