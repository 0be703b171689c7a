"""Turn raw files into sharded Parquet. train and tune do this on demand.

usage: dist-rec prepare data=SOURCE out=DIR [key=value ...]

  dist-rec prepare data=reviews.csv.gz out=prepared
  dist-rec prepare data="dump/*.jsonl" k_core=5 split_by=time vectors=glove.6B.300d.txt out=prepared
  dist-rec prepare data=article_folder encoder=sentence-transformers/all-MiniLM-L6-v2 out=prepared
"""

from dist_rec.commands.command import Command
from dist_rec.config import PrepareConfig

_MAIN_KEYS = "data items out columns events positive_above date_format split_by test_from vectors encoder"


def _run(words: list[str]) -> None:
    from dist_rec.commands.idle_keys import idle_in_data, warn_of_idle_keys
    from dist_rec.commands.prepare.run import prepare_on
    from dist_rec.config.composition import compose_config, given_keys
    from dist_rec.data.prepare.sources import locate
    from dist_rec.storage.storage import resolve_output

    config = compose_config(PrepareConfig, words)
    source = locate(config)
    data = prepare_on(config, source, resolve_output(config.out) if config.out else None)
    warn_of_idle_keys(given_keys(words), idle_in_data(config, source, data))
    print(f"prepared data: {data.folder}")


COMMAND = Command(__doc__, PrepareConfig, _run, _MAIN_KEYS)
