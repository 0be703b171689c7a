"""Score a saved model on held-out rows, with 95% intervals.

usage: dist-rec evaluate run=RUN [split=test] [key=value ...]

  dist-rec evaluate run=runs/tafa
  dist-rec evaluate run=runs/tafa split=valid hide=train_positives out=valid.json
  dist-rec evaluate run=runs/polar scope=corpus judgments=all_citations.csv
"""

from dist_rec.cli.command import Command, metrics_table
from dist_rec.config import EvaluateConfig


def _run(words: list[str]) -> None:
    from dist_rec.composition import compose_config

    config = compose_config(EvaluateConfig, words)
    from dist_rec.workflows.evaluating import evaluate

    print(metrics_table({config.scored: evaluate(config)}))


COMMAND = Command(__doc__, EvaluateConfig, _run)
