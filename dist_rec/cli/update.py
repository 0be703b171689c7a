"""Add articles to a saved model, and publish it as a new version.

usage: dist-rec update run=RUN items=FILE [key=value ...]

  dist-rec update run=runs/articles items=this_week.csv
"""

from dist_rec.cli.command import Command
from dist_rec.config import UpdateConfig


def _run(words: list[str]) -> None:
    from dist_rec.composition import compose_config

    config = compose_config(UpdateConfig, words)
    from dist_rec.workflows.updating.run import update

    print(f"serving version {update(config).version.name}")


COMMAND = Command(__doc__, UpdateConfig, _run)
