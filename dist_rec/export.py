"""`python -m dist_rec.export`."""

from dist_rec.commands.export import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
