"""Search a model's grid on Ray Tune, and keep the best model.

usage: dist-rec tune MODEL [data=SOURCE] [out=RUN] [trials=N] [minutes=N] [key=value ...]

  dist-rec tune tafa data=reviews.csv.gz trials=40 minutes=60 out=runs/tuned
  dist-rec tune tafa "search.model.fusion_dim=[64,256]" model.lstm_dim=64 trials=null scheduler=none
  ray job submit -- python -m dist_rec.tune tafa

A key that you set is not searched. `dist-rec tune MODEL --help-all` shows that model's keys and grid.
"""

from dist_rec.commands.command import Command, model_command_config, run_table
from dist_rec.config import TuneConfig

_MAIN_KEYS = "data items out columns events positive_above test_from trials minutes search workers device"


def _run(words: list[str]) -> None:
    config = model_command_config(TuneConfig, words)
    from dist_rec.commands.tune.run import tune
    from dist_rec.config.composition import given_keys
    from dist_rec.core.console import aligned

    run, results, leaderboard = tune(config, given_keys(words))
    print(aligned(leaderboard[:11]), end="\n\n")
    print(run_table(results))
    print(f"results: {run}")


COMMAND = Command(__doc__, TuneConfig, _run, _MAIN_KEYS)
