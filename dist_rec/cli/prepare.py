"""Turn raw files into sharded Parquet. train and tune do this on demand.

usage: dist-rec prepare data=SOURCE out=DIR [key=value ...]

  dist-rec prepare data=reviews.csv.gz out=prepared
  dist-rec prepare data="dump/*.jsonl" k_core=5 split_by=time vectors=glove.6B.300d.txt out=prepared
  dist-rec prepare data=article_folder encoder=sentence-transformers/all-MiniLM-L6-v2 out=prepared
"""

from dist_rec.cli.command import Command
from dist_rec.config import PrepareConfig


def _run(words: list[str]) -> None:
    from dist_rec.composition import compose_config
    from dist_rec.data.prepare.sources import locate
    from dist_rec.io.storage import resolve_output
    from dist_rec.workflows.preparing import prepare_on

    config = compose_config(PrepareConfig, words)
    data = prepare_on(config, locate(config), resolve_output(config.out) if config.out else None)
    print(f"prepared data: {data.folder}")


COMMAND = Command(__doc__, PrepareConfig, _run)
