"""Write top-K recommendations, nearest neighbours or embeddings.

usage: dist-rec export run=RUN out=PATH [k=50] [key=value ...]

  dist-rec export run=runs/tafa out=top.parquet k=100
  dist-rec export run=runs/tafa out=top.csv users=active.csv deny=sold_out.csv unknown=skip
  dist-rec export run=runs/tafa out=top.csv where.price.max=20 max_per.brand=2 show=[title] new_share=0.1
  dist-rec export run=runs/tafa out=top.csv histories=sessions.csv
  dist-rec export run=runs/tafa out=top_shards index=ivf recall=0.98
  dist-rec export run=runs/tafa out=buyers.csv what=audience allow=promoted.csv k=100
  dist-rec export run=runs/tafa out=alike.jsonl what=neighbours of=items k=10
  dist-rec export run=runs/shop out=together.csv what=together k=5 show=[title]
  dist-rec export run=runs/tafa_rank out=fresh.parquet popularity=0.2
  dist-rec export run=runs/polar out=related.parquet queries=queries.csv feedback=clicks.csv k=10
  dist-rec export run=runs/polar out=ranked.parquet candidates=pairs.csv
"""

from dist_rec.commands.command import Command
from dist_rec.config import ExportConfig

_MAIN_KEYS = "run out what k users where max_per show deny exclude split index"


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config, given_keys

    config = compose_config(ExportConfig, words)
    from dist_rec.commands.export.run import export
    from dist_rec.core.console import aligned

    out, rows, first = export(config, given_keys(words))
    if first:
        print(aligned(first), end="\n\n")
    print(f"wrote {rows:,} rows: {out}")


COMMAND = Command(__doc__, ExportConfig, _run, _MAIN_KEYS)
