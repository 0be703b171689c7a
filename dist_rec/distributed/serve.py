"""An ASGI app on Ray Serve."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve

from dist_rec.config import ServeConfig
from dist_rec.errors import DistRecError, first_line

NAME = "dist_rec"
_ONGOING = 32  # requests that one replica has at once. With Ray's default of 5 it could hardly batch them
_BUSY = 8  # a replica that has more on average calls for another


def application(new_app: Callable[[], Any], config: ServeConfig) -> Any:
    """Each replica calls `new_app`. The config's `gpus_per_worker` is settled."""
    least = config.replicas or 1
    if (most := config.max_replicas or least) < least:
        raise DistRecError(f"max_replicas={most} is less than replicas={least}")

    def build() -> Any:  # Ray Serve takes only a plain function for one that builds an app
        return new_app()

    scaling: dict[str, Any] = {"num_replicas": least}
    if most > least:
        limits = {"min_replicas": least, "max_replicas": most, "target_ongoing_requests": _BUSY}
        scaling = {"autoscaling_config": limits}
    deployment = serve.deployment(
        serve.ingress(build)(),
        name="model",
        ray_actor_options={"num_cpus": config.cpus_per_worker or 1, "num_gpus": config.gpus_per_worker or 0},
        max_ongoing_requests=min(_ONGOING, config.max_waiting),
        max_queued_requests=config.max_waiting,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
        **scaling,
    )
    return deployment.bind()


@contextmanager
def run_application(bound: Any, config: ServeConfig) -> Iterator[Callable[[], object]]:
    """Yield, once it serves, a function that waits for SIGTERM. The application ends with the block."""
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    quiet = {"enable_access_log": False, "log_level": "WARNING"}
    try:
        serve.start(http_options={"host": config.host, "port": config.port}, logging_config=quiet)
        serve.run(bound, name=NAME)
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        said = [line for line in str(error).splitlines() if "Error: " in line]
        raise DistRecError(f"Ray Serve could not start: {said[-1] if said else first_line(error)}") from error
    try:
        yield stopped.wait
    finally:
        serve.delete(NAME)
