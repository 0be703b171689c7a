"""`python -m dist_rec.doctor`."""

from dist_rec.commands.doctor import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
