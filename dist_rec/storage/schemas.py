"""What each manifest holds once it is opened. docs/formats.md describes the folders."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

ShardFiles = dict[str, Sequence[Sequence[Any]]]  # for each sharded table, its files' names and rows


class EventType(TypedDict):
    name: str
    weight: float


class Segment(TypedDict):
    """Some files of `users/` that were written together."""

    files: int
    rows: int  # of the log, when it was written
    all_train: bool  # whether an update has since made training rows of all its rows


class DataSummary(TypedDict):
    """What prepared data says of itself, and a saved model repeats."""

    kind: str  # `reviews` or `articles`
    source: str
    fingerprint: str
    options: dict[str, Any]  # the fields of `DataOptions`
    headers: dict[str, list[str]]  # what each column was read from; empty if that is not recorded
    misfits: list[str]  # the columns of ids that proved to be something else, and so are never read
    report: dict[str, int]  # what was kept and dropped; empty if that is not recorded
    positives: dict[str, int]  # in each split
    events: list[EventType]
    highest_rating: float | None
    test_rows_are_later: bool  # whether no user's test row is older than one of their other rows
    user_span: int  # the first users, as far as the last who has a training row
    supported: list[str]  # the splits whose lists of articles have their users' feedback
    catalogue: NotRequired[dict[str, str]]  # each column's kind
    profiles: NotRequired[dict[str, str]]  # likewise; a column of `text` is not stored


class PreparedManifest(DataSummary):
    key: str  # changes with the raw files and the options
    recipe: int  # changes when the same files and options prepare to other data
    sizes: dict[str, Any]  # the fields of `Sizes`
    shards: ShardFiles
    files: dict[str, int]  # their sizes
    notes: list[str]
    split_dates: dict[str, list[str]]
    received: list[str]  # digests of the files and untimed rows that updates have brought
    placeholders: NotRequired[dict[str, list[str]]]  # the ids of each column that count as blank
    unread: NotRequired[list[str]]  # the headers of the first files that served as nothing
    catalogue_sentences: NotRequired[Any]
    segments: NotRequired[list[Segment]]  # oldest first, if files of earlier data were taken over
    common_words: NotRequired[list[str]]  # that too many users write for the vocabulary to take them
    tally: NotRequired[dict[str, Any]]  # the counts that an update adds to, and their limits
    user_index: NotRequired[dict[str, int]]  # its `files`, and how many of the first `users` are in it
    erasures_met: NotRequired[dict[str, str]]  # a digest of the erased `users` and `items` that it lacks
    keeps_splits: NotRequired[bool]  # False if its held-out rows are an update's, and not a training's


class Lineage(TypedDict, total=False):
    """What a version says of its past. One that a first training saved has only `training`."""

    training: dict[str, Any]  # the settings that its updates train by
    removed_items: list[str]
    erasures: int  # how many of the model's erasures it meets
    erasures_at_training: int
    waiting: list[str]  # the data folders whose rows a rollback has left behind
    rows_since_count: int  # added since all rows were counted; absent if an update cannot add to its counts
    sharded_over: int  # the workers that held its item tables in training


class VersionManifest(Lineage):
    """One version of a saved model."""

    model_version: str
    name: str
    config: dict[str, Any]  # the fields of the model's `Config`
    sizes: dict[str, Any]  # the fields of `Sizes`
    arrays: dict[str, str]  # the checksum of each folder of stored arrays
    shards: ShardFiles
    prepared: str  # where its data was
    data: DataSummary
    refitted: bool
    query_rows: dict[str, str]  # the fields of `QueryRows`
    popular_by: dict[str, list[str]]  # the item columns that order `served` and `scored` popular lists
    metrics: dict[str, Any]
    targets: dict[str, Any]  # as `Targets.record` gives them
    weights: NotRequired[str]  # only storage/migrate reads it
    baskets: NotRequired[str]  # what is bought together is counted by `basket`, `session` or `user`
    scored_against: NotRequired[str]
    scoring: NotRequired[dict[str, dict[str, Any]]]  # the splits' samples and approximate searches
    scope: NotRequired[str]  # of a model of articles
    older_by: NotRequired[str | None]
    update: NotRequired[dict[str, Any]]
    added_articles: NotRequired[str]  # the data folder of the articles that updates gave


class VersionIndex(TypedDict, total=False):
    """The manifest of a model folder, which names its versions. It is empty before the first."""

    format: str
    version: int
    current: str
    versions: list[str]  # those that are kept, oldest first
    last: int  # the number of the last one published
    waiting: list[str]
    erasures: int
    erased_before: int  # the number of the version that the last erasure published


class RunManifest(TypedDict):
    identity: dict[str, Any]  # the flat settings and the `data` that a resumed command must match
    changed_defaults: dict[str, Any]  # the keys whose default has changed since it began, with that of then
    trains_on: NotRequired[str]  # after an erasure, the data folder that its checkpoints learned from


class ComparisonManifest(TypedDict):
    identity: dict[str, Any]
