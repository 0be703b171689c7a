"""Preparing raw input as it was prepared for format 1, so that a run that began on it can go on.

Such a run knows its data by a digest of the files' bytes. They come out the same only with that format's
columns and its way of reading, so each place that does otherwise for format 2 asks `options.as_format_1`.
"""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from dist_rec.config import FIVE_STAR_THRESHOLD, DataOptions

OPTIONS = (
    *("columns", "encoding", "quotes", "date_format", "positive_above", "year", "k_core", "split_by"),
    *("split_seed", "article_text", "vectors", "vector_dim", "encoder", "max_vocabulary", "shard_rows"),
)
ITEM_COLUMNS = ["item_id", "train_positives", "all_positives", "train_recent", "all_recent"]
RECIPE = 6  # in the keys of its cache entries


@dataclass
class Format1Options(DataOptions):
    as_format_1: ClassVar[bool] = True

    @classmethod
    def of(cls, options: DataOptions) -> "Format1Options | None":
        """None if the options ask for something that format 1 did not have."""
        values, defaults = asdict(options), asdict(DataOptions())
        if any(value != defaults[key] for key, value in values.items() if key not in OPTIONS):
            return None
        if options.columns.keys() & {"event", "weight"} or None in options.columns.values():
            return None
        if options.positive_above is None:
            values["positive_above"] = FIVE_STAR_THRESHOLD
        return cls(**values)


def stored_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in OPTIONS}


def is_format_1(fingerprint: str) -> bool:
    """Later fingerprints begin with their format, as in `2-`."""
    return "-" not in fingerprint
