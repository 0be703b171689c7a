"""Write one HTML page that says how good a run's model is, or the best of a comparison.

usage: dist-rec report run=RUN [out=report.html] [key=value ...]

  dist-rec report run=runs/tafa out=tafa.html
  dist-rec report run=runs/comparison out=comparison.html sample=5000

The page needs no other file. It quotes a few users and reviews. Its numbers go to a .json file beside it.
"""

from dist_rec.commands.command import Command
from dist_rec.config import ReportConfig


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config

    config = compose_config(ReportConfig, words)
    from dist_rec.commands.report.run import report

    print(f"report: {report(config)}")


COMMAND = Command(__doc__, ReportConfig, _run)
