"""`python -m dist_rec.reproduce`."""

from dist_rec.commands.reproduce import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
