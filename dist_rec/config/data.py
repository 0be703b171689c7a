"""The keys that say how files are read and prepared."""

from dataclasses import dataclass
from typing import Any

from dist_rec.config.devices import DeviceOptions
from dist_rec.config.options import mapping, option

FIVE_STAR_THRESHOLD = 3.0


@dataclass
class ReadOptions:
    """What a file cannot say of itself."""

    columns: dict[str, Any] = mapping(
        "your headers, as columns.user_id=customer; without any, positions from 0"
    )
    encoding: str | None = option(None, "encoding of text files that are not UTF-8, such as cp1252 or utf-16")
    quotes: bool | None = option(None, "false: quotation marks in a delimited file are part of the text")
    decimal: str | None = option(
        None, "the decimal mark, where numbers also have separators of thousands", choices=("point", "comma")
    )
    item_separator: str | None = option(
        None,
        "what separates several items in one cell; none says that a cell is one id",
        choices=("space", "comma", "semicolon", "bar", "none"),
    )
    numeric_ids: bool = option(False, "ids that are the same number, such as 7, 007 and 7.0, are the same id")


@dataclass
class DataOptions(ReadOptions):
    """The settings that decide what prepared data holds."""

    items: str | None = option(None, "the catalogue: a file of item_id and any other columns")
    profiles: str | None = option(None, "what is known of the users: a file of user_id and any other columns")
    item_columns: dict[str, Any] = mapping(
        "the catalogue's headers, as item_columns.item_id=SKU; without any, positions from 0"
    )
    profile_columns: dict[str, Any] = mapping("the same for the profiles, as profile_columns.user_id=Email")
    date_format: str | None = option(
        None, "format of times that do not show it themselves, such as %d/%m/%Y, spreadsheet or unix"
    )
    positive_above: float | None = option(
        None, "a rating above this is a positive; null is 3, 6 out of ten, or 0 for 0/1"
    )
    unrated: float | None = option(None, "a rating that means not rated, such as 0 or -1")
    events: dict[Any, Any] = mapping("each event's weight, as {view:1,purchase:5,dislike:-1}; 0 drops it")
    repeats: str = option(
        "strongest",
        "how a user's repeated rows of one item are weighted, for models that read each item once",
        choices=("strongest", "sum", "log", "keep"),
    )
    year: int | None = option(None, "keep only the rows of this year", at_least=1)
    k_core: int = option(0, "keep only users and items with at least this many rows", at_least=0)
    split_by: str = option(
        "auto",
        "how rows are held out; without a split column, auto is by time if there is one, and paper is random",
        choices=("auto", "paper", "random", "time", "leave_last_out", "column"),
    )
    valid_from: str | None = option(None, "the first date of the validation rows, such as 2024-11-01")
    test_from: str | None = option(None, "the first date of the test rows")
    split_seed: int = option(0, "seed of the split; `seed` never changes the split", at_least=0)
    article_text: str = option("both", "what is read of an article", choices=("both", "title", "abstract"))
    vectors: str = option(
        "corpus", "word vectors: a file, a name such as glove.6B.300d, corpus to fit them, or none"
    )
    vector_dim: int | None = option(
        None, "width of corpus vectors; null is 64 for reviews, 128 for articles", at_least=1
    )
    encoder: str | None = option(None, "a sentence-transformers name or folder, to encode every text with")
    max_vocabulary: int = option(40_000, "most words kept", at_least=1)
    shard_rows: int = option(100_000, "approximate number of rows in a Parquet shard", at_least=1)

    @property
    def reads_split_column(self) -> bool:
        return self.split_by in ("auto", "paper", "column")


@dataclass
class PrepareConfig(DeviceOptions, DataOptions):
    data: str | None = option(None, "a file, folder, glob, URL or prepared folder, or a data set's name")
    out: str | None = option(None, "folder to write; null picks one under DIST_REC_STORAGE")
