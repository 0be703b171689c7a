"""`python -m dist_rec.prepare`."""

from dist_rec.commands.prepare import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
