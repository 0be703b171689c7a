"""`python -m dist_rec.prepare`."""

from dist_rec.cli.prepare import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
