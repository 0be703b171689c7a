"""`python -m dist_rec.demo`."""

from dist_rec.commands.demo import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
