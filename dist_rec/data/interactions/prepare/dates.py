"""The keys `valid_from` and `test_from`."""

from datetime import UTC, datetime

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError


def split_moments(options: DataOptions) -> dict[str, float]:
    """Those of the two keys that are set, in that order, as seconds. A date without a zone is in UTC."""
    moments = {}
    for key in "valid_from", "test_from":
        if (text := getattr(options, key)) is None:
            continue
        try:
            moment = datetime.fromisoformat(text)
        except ValueError as error:
            raise DistRecError(
                f"{key}={text}: must be a date such as 2024-11-01 or 2024-11-01T12:00"
            ) from error
        if options.split_by not in ("auto", "paper", "time"):
            raise DistRecError(f"{key}= splits by date, which contradicts split_by={options.split_by}")
        moments[key] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if len(moments) == 2 and moments["valid_from"] >= moments["test_from"]:
        raise DistRecError(f"valid_from={options.valid_from} must be before test_from={options.test_from}")
    return moments
