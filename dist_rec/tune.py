"""`python -m dist_rec.tune`."""

from dist_rec.commands.tune import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
