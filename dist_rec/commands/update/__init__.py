"""Add rows, items or articles to a saved model, and publish it as a new version.

usage: dist-rec update run=RUN [data=NEW_ROWS] [items=FILE] [epochs=N] [key=value ...]

  dist-rec update run=runs/shop data=yesterday.csv items=catalogue.csv
  dist-rec update run=runs/shop remove_users=erasure_requests.csv keep=1
  dist-rec update run=runs/shop version=previous
  dist-rec update run=runs/articles items=this_week.csv
  ray job submit -- python -m dist_rec.update run=s3://bucket/runs/shop data=s3://bucket/events/2025-03-01
"""

from dist_rec.commands.command import Command
from dist_rec.config import UpdateConfig

_MAIN_KEYS = "run data items remove_users remove_items version discard_rows force keep"


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config

    config = compose_config(UpdateConfig, words)
    from dist_rec.commands.update.run import update

    bundle = update(config)
    print(f"version {bundle.version.name}: {bundle.folder}")


COMMAND = Command(__doc__, UpdateConfig, _run, _MAIN_KEYS)
