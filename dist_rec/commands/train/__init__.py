"""Train a model. The same command with the same out= resumes.

usage: dist-rec train MODEL [data=SOURCE] [out=RUN] [preset=NAME] [key=value ...]

  dist-rec train tafa_rank
  dist-rec train tafa_next data=log.csv items=catalogue.csv out=runs/shop
  dist-rec train polar_hybrid data=article_folder out=runs/articles
  dist-rec train tafa data=reviews.csv.gz workers=2 out=runs/tafa
  dist-rec train tafa data=reviews.csv.gz preset=tafa_paper model.fusion_dim=128
  dist-rec train polar data=article_folder out=runs/polar

`dist-rec train MODEL --help-all` shows that model's own keys and defaults.
"""

from dist_rec.commands.command import Command, model_command_config, run_table
from dist_rec.config import TrainConfig

_MAIN_KEYS = "data items out columns events positive_above test_from epochs workers device replace mlflow"


def _run(words: list[str]) -> None:
    from dist_rec.commands.train.run import train
    from dist_rec.config.composition import given_keys

    run, results = train(model_command_config(TrainConfig, words), given_keys(words))
    print(run_table(results))
    print(f"results: {run}")


COMMAND = Command(__doc__, TrainConfig, _run, _MAIN_KEYS)
