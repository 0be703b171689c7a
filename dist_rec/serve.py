"""`python -m dist_rec.serve`. A Ray Serve config names `dist_rec.serve:application` as its `import_path`."""

from dist_rec.commands.serve import COMMAND, application

__all__ = ["application"]

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
