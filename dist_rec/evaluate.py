"""`python -m dist_rec.evaluate`."""

from dist_rec.cli.evaluate import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
