"""`python -m dist_rec.report`."""

from dist_rec.cli.report import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
