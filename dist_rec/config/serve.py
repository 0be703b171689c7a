"""The keys of `serve`."""

from dataclasses import dataclass

from dist_rec.config.devices import DeviceOptions
from dist_rec.config.lists import INDEX_HELP, INDEXES, RECALL_HELP
from dist_rec.config.options import option


@dataclass
class ServeConfig(DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or its model/ folder")
    host: str = option("127.0.0.1", "address to listen on; any but loopback needs the token DIST_REC_TOKEN")
    port: int = option(8000, "port to listen on", at_least=1, at_most=65535)
    index: str = option("auto", INDEX_HELP, choices=INDEXES)
    recall: float = option(0.95, RECALL_HELP, above=0, below=1)
    poll_seconds: float = option(2.0, "seconds between checks for a new version", above=0)
    workers: int | None = option(
        None, "processes; null is one a core, up to 16 and as memory allows, or one on a GPU", at_least=1
    )
    max_waiting: int = option(128, "requests that may wait in a worker; further ones get 503", at_least=1)
    max_body_bytes: int = option(2**20, "largest request body; a larger one gets 413", at_least=1)
    max_answer_bytes: int = option(2**24, "largest answer; a request for a larger one gets 400", at_least=1)
    max_seconds: float = option(
        25.0, "longest that the model works on a request, and that a slow one waits", above=0, at_most=120
    )
    keep_alive_seconds: int = option(
        75, "how long an idle connection stays open; keep it above a load balancer's idle timeout", at_least=1
    )
    replicas: int | None = option(None, "serve on Ray Serve, with at least so many replicas", at_least=1)
    max_replicas: int | None = option(
        None, "let Ray Serve add replicas under load, up to so many", at_least=1
    )
