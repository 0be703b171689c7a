"""Tune several models under one budget, and table their test scores.

usage: dist-rec compare data=SOURCE ["models=[a,b]"] [out=DIR] [key=value ...]

  dist-rec compare data=orders.csv
  dist-rec compare data=reviews.csv.gz "models=[popular,wrmf,ease,tafa]" out=runs/comparison
  dist-rec compare data=article_folder "models=[bm25,polar]" minutes=30 seeds=1
  dist-rec compare data=reviews.csv.gz "models=[tafa,tafa_paper,wrmf]" tafa.lr=0.003 wrmf.trials=60

A preset may stand for a model, and NAME.key=value gives one of them a key of `tune`.
The same command resumes, and more models or trials may be added to it.
"""

from dist_rec.commands.command import Command
from dist_rec.config import CompareConfig

_MAIN_KEYS = "models data items out columns events positive_above test_from trials minutes seeds device"


def _run(words: list[str]) -> None:
    from dist_rec.commands.compare.entries import split_words
    from dist_rec.commands.compare.run import compare
    from dist_rec.config.composition import compose_config, given_keys

    words, own_words = split_words(words)
    comparison = compare(compose_config(CompareConfig, words), given_keys(words), own_words)
    print(comparison.table.for_terminal(), end="\n\n")
    print(f"results: {comparison.out}")
    comparison.table.require_no_failure()


COMMAND = Command(__doc__, CompareConfig, _run, _MAIN_KEYS)
