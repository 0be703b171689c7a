"""`python -m dist_rec.compare`."""

from dist_rec.commands.compare import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
