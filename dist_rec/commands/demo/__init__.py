"""Write generated files to try the other commands on.

usage: dist-rec demo [out=demo_data]

  dist-rec demo
  dist-rec train tafa_next data=demo_data/events.csv items=demo_data/catalogue.csv out=runs/shop
"""

from dist_rec.commands.command import Command
from dist_rec.config import DemoConfig


def _run(words: list[str]) -> None:
    from dist_rec.config.composition import compose_config
    from dist_rec.core.console import aligned

    config = compose_config(DemoConfig, words)
    from dist_rec.commands.demo.run import write_demo_files

    written = write_demo_files(config)
    print(
        aligned([(f"{config.out.rstrip('/')}/{name}", f"{rows:>6,} rows") for name, rows in written.items()])
    )


COMMAND = Command(__doc__, DemoConfig, _run)
