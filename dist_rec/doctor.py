"""`python -m dist_rec.doctor`."""

from dist_rec.cli.doctor import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
