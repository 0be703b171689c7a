"""`python -m dist_rec.evaluate`."""

from dist_rec.commands.evaluate import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
