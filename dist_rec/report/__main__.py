"""`python -m dist_rec.report.__main__`."""

from dist_rec.commands.report import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
