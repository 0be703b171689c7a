"""`python -m dist_rec.train`."""

from dist_rec.commands.train import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
