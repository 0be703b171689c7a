"""Tune several models under one budget, and table their test scores.

usage: dist-rec compare data=SOURCE ["models=[a,b]"] [out=DIR] [key=value ...]

  dist-rec compare data=orders.csv
  dist-rec compare data=reviews.csv.gz "models=[popular,wrmf,ease,tafa]" out=runs/comparison
  dist-rec compare data=article_folder "models=[bm25,polar]" minutes=30 seeds=1

The same command resumes, and more models or trials may be added to it.
"""

from dist_rec.commands.command import Command
from dist_rec.config import CompareConfig
from dist_rec.core.errors import DistRecError

_MAIN_KEYS = "models data items out columns events positive_above test_from trials minutes seeds device"


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config, given_keys

    config = compose_config(CompareConfig, words)
    from dist_rec.commands.compare.run import compare

    out, table = compare(config, given_keys(words))
    print(table.for_terminal(), end="\n\n")
    print(f"results: {out}")
    if table.failures:
        raise DistRecError(f"{', '.join(table.failures)} failed; the table has the other models")


COMMAND = Command(__doc__, CompareConfig, _run, _MAIN_KEYS)
