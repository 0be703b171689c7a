"""Every command's keys: type, default, allowed values and help, each written once."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar

from dist_rec.errors import DistRecError

MOST_K = 100_000
MOST_PERSONALISATION = 1000
FIVE_STAR_THRESHOLD = 3.0
_INDEXES = ("auto", "faiss", "torch", "ivf", "ivfpq", "hnsw")
_INDEX = "the search index; auto, faiss and torch are exact, and auto is FAISS on GPUs, else torch"
_RECALL = "share of the exact lists that an approximate index must find"
_OLDER_BY = "articles: a column of dates or years; a search lists only those older than the query"


def option(
    default: Any,
    help: str,
    *,
    choices: tuple[Any, ...] = (),
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    limits = {"choices": choices, "at_least": at_least, "above": above, "at_most": at_most, "below": below}
    return field(default=default, metadata={"help": help, **limits})


def mapping(help: str) -> Any:
    """A key whose entries are set as `key.name=value`."""
    return field(default_factory=dict, metadata={"help": help})


def check(config: Any, prefix: str = "") -> None:
    """Refuse a value outside what its `option` allows."""
    for entry in fields(config):
        value = getattr(config, entry.name)
        if is_dataclass(value):
            check(value, f"{prefix}{entry.name}.")
        elif value is not None and (rule := _broken_rule(value, entry.metadata)):
            raise DistRecError(f"{prefix}{entry.name}={value}: must be {rule}")


def _broken_rule(value: Any, limits: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if value == "":
        return "given a value"
    if limits.get("choices") and value not in limits["choices"]:
        return "one of " + ", ".join(map(str, limits["choices"]))
    if limits.get("at_least") is not None and value < limits["at_least"]:
        return f"at least {limits['at_least']}"
    if limits.get("above") is not None and value <= limits["above"]:
        return f"above {limits['above']}"
    if limits.get("at_most") is not None and value > limits["at_most"]:
        return f"at most {limits['at_most']:,}"
    if limits.get("below") is not None and value >= limits["below"]:
        return f"below {limits['below']}"
    return None


def shown(value: Any) -> str:
    """A value as it is typed on the command line."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def subset(config: Any, part: type) -> dict[str, Any]:
    """The values of the keys that `config` inherits from `part`."""
    return {entry.name: getattr(config, entry.name) for entry in fields(part)}


@dataclass
class ReadOptions:
    """What a file cannot say of itself."""

    as_format_1: ClassVar[bool] = False  # see data/prepare/format_1.py

    columns: dict[str, Any] = mapping(
        "your headers, as columns.user_id=customer; without any, positions from 0"
    )
    encoding: str | None = option(None, "encoding of text files that are not UTF-8, such as cp1252 or utf-16")
    quotes: bool | None = option(None, "false: quotation marks in a delimited file are part of the text")
    decimal: str | None = option(
        None, "the decimal mark, where numbers also have separators of thousands", choices=("point", "comma")
    )
    numeric_ids: bool = option(False, "ids that are the same number, such as 7, 007 and 7.0, are the same id")


@dataclass
class DataOptions(ReadOptions):
    """The settings that decide what prepared data holds."""

    items: str | None = option(None, "the catalogue: a file of item_id and any other columns")
    date_format: str | None = option(
        None, "format of times that are neither Unix nor ISO, such as %d/%m/%Y, or spreadsheet"
    )
    positive_above: float | None = option(None, "a rating above this is a positive; null is 3, or 0 for 0/1")
    unrated: float | None = option(None, "a rating that means not rated, such as 0 or -1")
    events: dict[Any, Any] = mapping("each event's weight, as {view:1,purchase:5,dislike:-1}; 0 drops it")
    repeats: str = option(
        "strongest",
        "how a user's repeated rows of one item are weighted; all but strongest also store each row",
        choices=("strongest", "sum", "log", "keep"),
    )
    year: int | None = option(None, "keep only the rows of this year", at_least=1)
    k_core: int = option(0, "keep only users and items with at least this many rows", at_least=0)
    split_by: str = option(
        "auto",
        "how rows are held out; without a split column, auto is random, or time for next-item models",
        choices=("auto", "latest", "random", "time", "leave_last_out", "column"),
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


@dataclass
class DeviceOptions:
    device: str = option("auto", "auto takes GPUs where there are any", choices=("auto", "cpu", "cuda"))
    gpus_per_worker: float | None = option(
        None, "GPUs that a worker reserves; null is 1 on cuda, or a share for small trials", at_least=0
    )
    cpus_per_worker: int | None = option(None, "threads of a worker; null shares the cores out", at_least=1)
    wait_minutes: float | None = option(None, "longest wait for a cluster's workers; null: no limit", above=0)

    def wanted_device(self) -> str:
        """`device`, with `auto` settled by `gpus_per_worker` if that is given."""
        if self.gpus_per_worker is None:
            return self.device
        implied = "cuda" if self.gpus_per_worker else "cpu"
        if self.device not in ("auto", implied):
            raise DistRecError(f"device={self.device} contradicts gpus_per_worker={self.gpus_per_worker:g}")
        return implied


@dataclass
class PrepareConfig(DeviceOptions, DataOptions):
    data: str = option("demo", "a file, folder, glob, URL or prepared folder, or a data set's name")
    path: str | None = option(None, "Yelp's review.json, for data=yelp_2013 or yelp_2014")
    out: str | None = option(None, "folder to write; null picks one under DIST_REC_STORAGE")


@dataclass
class ProtocolOptions:
    hide: str = option(
        "seen",
        "items left out of an evaluated ranking; train_positives is the TAFA paper's protocol",
        choices=("seen", "train_positives"),
    )


@dataclass
class ScopeOptions:
    scope: str = option(
        "auto",
        "articles: judge by the lists' own candidates, or by a search; auto searches for lists of positives",
        choices=("auto", "candidates", "corpus"),
    )
    older_by: str | None = option(None, _OLDER_BY)


@dataclass
class TrackingOptions:
    mlflow: str | None = option(None, "an MLflow experiment to record in, at MLFLOW_TRACKING_URI")


@dataclass
class ModelConfig:
    """Base of the hyperparameter classes that sit beside each model."""


@dataclass
class TrainConfig(TrackingOptions, ScopeOptions, ProtocolOptions, PrepareConfig):
    name: str = ""  # MODEL
    model: ModelConfig = field(default_factory=ModelConfig)
    workers: int = option(1, "training processes; more than one runs DDP on Ray Train", at_least=1)
    epochs: int = option(100, "most passes over the training data", at_least=1)
    patience: int | None = option(10, "epochs without a better validation score; null: no limit", at_least=1)
    valid_sample: int | None = option(
        None, "users or queries that each epoch is validated on; null: all", at_least=1
    )
    validate_every: int | None = option(
        None,
        "epochs between validations; null spaces them out if they would take most of the time",
        at_least=1,
    )
    batch_size: int = option(100, "users or queries in a step, over all workers", at_least=1)
    lr: float = option(1e-3, "Adam's learning rate", above=0)
    scale_batch: bool = option(
        False, "grow batch_size and lr with the data and the workers; giving either of them turns it off"
    )
    lr_schedule: str = option(
        "constant", "how the learning rate decays over `epochs`", choices=("constant", "linear", "cosine")
    )
    warmup_steps: int = option(0, "steps over which the learning rate rises from 0", at_least=0)
    clip_norm: float | None = option(None, "clip the gradients to this total norm; null: no limit", above=0)
    averaging: float = option(0.0, "decay of a moving average of the weights; 0: none", at_least=0, below=1)
    seed: int = option(0, "seed of the initial weights, the order and dropout", at_least=0, below=2**32)
    refit: bool = option(False, "end by training on all rows; the metrics stay those from before")
    precision: str = option("auto", "auto is bf16 on GPUs that have it", choices=("auto", "fp32", "bf16"))
    checkpoint_minutes: float = option(10.0, "also checkpoint this often inside an epoch", at_least=0)
    restarts: int = option(3, "times in an hour that lost workers are started again", at_least=0)


@dataclass
class TuneConfig(TrainConfig):
    trials: int | None = option(12, "grid points to try, the defaults first; null: all of them", at_least=1)
    minutes: float | None = option(None, "time budget of the search", above=0)
    sampler: str = option(
        "climb", "climb tries the best trial's neighbours on the grid", choices=("climb", "random")
    )
    scheduler: str = option("asha", "asha stops weak trials early", choices=("asha", "none"))
    grace_epochs: int = option(10, "epochs that a trial gets before asha may stop it", at_least=1)
    search: dict[str, Any] = mapping("the grid, such as search.lr=[0.001,0.003]")


@dataclass
class CompareConfig(TrackingOptions, ScopeOptions, ProtocolOptions, PrepareConfig):
    models: list[str] = field(default_factory=list, metadata={"help": "the models, such as [wrmf,tafa]"})
    trials: int | None = option(20, "grid points that each model may try; null: all of them", at_least=1)
    minutes: float | None = option(None, "time that each model may search for", above=0)
    epochs: int | None = option(None, "a cap on every model's epochs", at_least=1)
    seeds: int = option(3, "seeds that each model's best settings are trained with", at_least=1)
    slow_minutes: float | None = option(None, "a model that trains for longer gets one seed", at_least=0)
    workers: int = option(1, "training processes of each trial", at_least=1)


@dataclass
class RunOptions(ReadOptions, DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or its model/ folder")
    index: str = option(
        "auto",
        _INDEX,
        choices=_INDEXES,
    )
    recall: float = option(0.95, _RECALL, above=0, below=1)
    feedback: str | None = option(None, "articles: a file of user_id, article_id, label, to personalise with")
    pool: int = option(100, "articles: candidates that a corpus search re-ranks", at_least=1, at_most=MOST_K)
    personalisation: float = option(
        1.0, "articles: how much feedback counts; 0 is not at all", at_least=0, at_most=MOST_PERSONALISATION
    )
    older_by: str | None = option(None, _OLDER_BY)
    popularity: float | None = option(None, "tafa_rank, tafa_next: log popularity's weight; null keeps it")

    @property
    def is_exact(self) -> bool:
        return self.index in ("auto", "faiss", "torch")


@dataclass
class EvaluateConfig(ProtocolOptions, RunOptions):
    split: str = option("test", "the held-out rows to score", choices=("valid", "test"))
    out: str | None = option(None, "also write the metrics to this JSON file")
    judgments: str | None = option(
        None, "articles: score this file of query_id, article_id, label, not a split"
    )
    scope: str = option(
        "candidates", "articles: rank the judged ones, or search for them", choices=("candidates", "corpus")
    )
    lists: str | None = option(
        None, "another system's lists, to score beside the run's: user_id, item_id, and rank or score"
    )

    @property
    def scored(self) -> str:
        return "judgments" if self.judgments else self.split


@dataclass
class ListOptions:
    """The rules of a list, which mean the same to `export` and to the Python API."""

    where: dict[str, Any] = mapping("a filter on the catalogue, as where.brand=[A,B] where.price.max=20")
    max_per: dict[str, Any] = mapping("the most entries that may share a value, as max_per.brand=2")
    show: list[str] = field(default_factory=list, metadata={"help": "catalogue columns to add, as [title]"})
    new_share: float = option(0.0, "share of the places that go to new items", at_least=0, at_most=1)
    seen: str = option("hide", "keep: the items that a user has stay eligible", choices=("hide", "keep"))

    @property
    def given_rules(self) -> list[str]:
        """The keys that differ from their defaults."""
        return [key for key, default in vars(ListOptions()).items() if getattr(self, key) != default]


@dataclass
class ExportConfig(ListOptions, RunOptions):
    out: str | None = option(None, "a .parquet, .csv or .jsonl file, or a folder to hold shards")
    what: str = option("top_k", "what to write", choices=("top_k", "neighbours", "embeddings"))
    of: str | None = option(
        None, "whose neighbours; null: items or articles", choices=("users", "items", "articles")
    )
    format: str | None = option(
        None, "format of a folder's shards; null is parquet", choices=("parquet", "csv", "jsonl")
    )
    spreadsheet: bool = option(True, "in CSV, put ' before text that a spreadsheet would take for a formula")
    k: int = option(50, "entries in a list", at_least=1, at_most=MOST_K)
    users: str | None = option(None, "a file of the user_id to serve; null: all")
    unknown: str | None = option(
        None,
        "what an unknown user or query gets; null: popular items, else skip",
        choices=("popular", "skip", "fail"),
    )
    allow: str | None = option(None, "a file of the only item_id or article_id that may be listed")
    deny: str | None = option(None, "a file of the item_id or article_id that may not be listed")
    exclude: str | None = option(None, "a file of user_id and item_id or article_id: what each must not get")
    split: str | None = option(
        None, "keep this split's items eligible, so that the export can be scored", choices=("valid", "test")
    )
    candidates: str | None = option(None, "articles: rank the pairs in this file of query_id, article_id")
    queries: str | None = option(None, "articles: search the corpus for this file's query_id; null: for all")
    new_items: str | None = option(None, "tafa_rank: a file of item_id, text, to recommend beside the known")


@dataclass
class UpdateConfig(ReadOptions, DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or its model/ folder")
    data: str | None = option(None, "the new rows: a file, folder or glob like those that it was trained on")
    items: str | None = option(
        None, "new or changed entries of the catalogue; for articles, the new articles"
    )
    remove_users: str | None = option(None, "a file of user_id, whose rows are removed")
    remove_items: str | None = option(None, "a file of item_id, whose rows are removed")
    date_format: str | None = option(None, "format of the new rows' times, if it has changed")
    events: dict[Any, Any] = mapping("the weights of event types that are new, as {refund:-1}")
    positive_above: float | None = option(
        None, "threshold of the ratings, if the earlier rows had no ratings"
    )
    epochs: int | None = option(
        None, "passes over the users with new rows; null is 2, 0 trains nothing", at_least=0
    )
    lr: float | None = option(None, "Adam's learning rate; null is a fifth of the run's", above=0)
    force: bool = option(False, "publish the new version even if it validates clearly worse")
    keep: int | None = option(None, "versions to keep, the current one included; null is 3", at_least=1)
    version: str | None = option(
        None, "go back to this kept version, or to previous, and change nothing else"
    )
    prepared: str | None = option(None, "the model's prepared data, if it has moved since training")


@dataclass
class ServeConfig(DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or its model/ folder")
    host: str = option("127.0.0.1", "address to listen on; any but loopback needs the token DIST_REC_TOKEN")
    port: int = option(8000, "port to listen on", at_least=1, at_most=65535)
    index: str = option("auto", _INDEX, choices=_INDEXES)
    recall: float = option(0.95, _RECALL, above=0, below=1)
    poll_seconds: float = option(2.0, "seconds between checks for a new version", above=0)
    max_waiting: int = option(128, "requests that may wait for the model; further ones get 503", at_least=1)
    max_body_bytes: int = option(2**20, "largest request body; a larger one gets 413", at_least=1)
    replicas: int | None = option(None, "serve on Ray Serve, with at least so many replicas", at_least=1)
    max_replicas: int | None = option(
        None, "let Ray Serve add replicas under load, up to so many", at_least=1
    )


@dataclass
class ReportConfig(DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or the folder of compare")
    out: str = option("report.html", "the page; its numbers go to a .json file beside it")
    data: str | None = option(None, "the prepared data, for the texts, if it has moved since training")
    sample: int = option(20_000, "most users or queries that are analysed", at_least=10)


@dataclass
class DoctorConfig:
    out: str | None = option(None, "the storage root to try; null is DIST_REC_STORAGE")
    device: str = option("auto", "cuda requires a GPU; cpu leaves GPUs out", choices=("auto", "cpu", "cuda"))
    wait_minutes: float | None = option(20.0, "longest wait for a cluster's nodes; null: no limit", above=0)


@dataclass
class DemoConfig:
    out: str = option("demo_data", "the folder to write")
