"""Run a paper's experiments on your data, and draw its tables and figures from the results.

usage: dist-rec reproduce tafa|polar data=SOURCE [out=DIR] [key=value ...]

  dist-rec reproduce tafa data=amazon_digital_music vectors=glove.6B.300d out=runs/tafa
  dist-rec reproduce polar data=article_folder duet.minutes=60 out=runs/polar

It is a comparison under the paper's protocol, with the paper's sweeps, and takes the keys of `compare`.
The page is DIR/paper.html. The same command resumes.
"""

from dist_rec.commands.command import Command
from dist_rec.config import CompareConfig
from dist_rec.core.errors import DistRecError

_MAIN_KEYS = "data out columns positive_above k_core vectors trials minutes seeds device"


def _run(words: list[str]) -> None:
    from dist_rec.commands.reproduce.papers import PAPERS

    if not words or words[0] not in PAPERS:
        raise DistRecError(f"name a paper first, one of: {', '.join(PAPERS)}")
    from dist_rec.commands.reproduce.run import reproduce

    comparison, claims, page = reproduce(PAPERS[words[0]], words[1:])
    print(comparison.table.for_terminal(), claims, sep="\n\n", end="\n\n")
    print(f"results: {comparison.out}\npage: {page}")
    comparison.table.require_no_failure()


COMMAND = Command(__doc__, CompareConfig, _run, _MAIN_KEYS)
