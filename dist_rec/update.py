"""`python -m dist_rec.update`."""

from dist_rec.commands.update import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
