"""Serve a saved model over HTTP, and take each new version as it is published.

usage: dist-rec serve run=RUN [host=127.0.0.1] [port=8000] [key=value ...]

  dist-rec serve run=runs/shop
  curl localhost:8000/v1/recommend -H 'content-type: application/json' -d '{"user_id": "u1", "k": 5}'
  DIST_REC_TOKEN=$(openssl rand -hex 16) dist-rec serve run=s3://bucket/runs/shop host=0.0.0.0
  dist-rec serve run=runs/shop replicas=2 max_replicas=8
"""

from typing import Any

from dist_rec.commands.command import Command
from dist_rec.config import ServeConfig
from dist_rec.core.errors import needs_extra

_MAIN_KEYS = "run host port index device workers replicas max_replicas"


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config

    config = compose_config(ServeConfig, words)
    with needs_extra("serve"):
        from dist_rec.server.running import serve

    serve(config)


def application(args: dict[str, Any]) -> Any:
    """The application of a Ray Serve config, whose `args` are this command's keys."""
    from dist_rec.config.composition import with_values
    from dist_rec.server.running import declared_application

    return declared_application(with_values(ServeConfig(), args))


COMMAND = Command(__doc__, ServeConfig, _run, _MAIN_KEYS)
