"""The keys of the commands that make lists from a saved model."""

from dataclasses import dataclass, field
from typing import Any

from dist_rec.config.data import ReadOptions
from dist_rec.config.devices import DeviceOptions
from dist_rec.config.options import mapping, option
from dist_rec.config.train import OLDER_BY_HELP

MOST_K = 100_000
MOST_PERSONALISATION = 1000
INDEXES = ("auto", "exact", "faiss", "torch", "ivf", "ivfpq", "hnsw")
SEEN = ("auto", "hide", "keep", "only")
INDEX_HELP = "the search index; auto is approximate where exact is slow, and exact, faiss and torch are exact"
RECALL_HELP = "share of the exact lists that an approximate index must find"


@dataclass
class RunOptions(ReadOptions, DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or its model/ folder")
    index: str = option(
        "auto",
        INDEX_HELP,
        choices=INDEXES,
    )
    recall: float = option(0.95, RECALL_HELP, above=0, below=1)
    feedback: str | None = option(None, "articles: a file of user_id, article_id, label, to personalise with")
    pool: int = option(100, "articles: candidates that a corpus search re-ranks", at_least=1, at_most=MOST_K)
    personalisation: float = option(
        1.0, "articles: how much feedback counts; 0 is not at all", at_least=0, at_most=MOST_PERSONALISATION
    )
    older_by: str | None = option(None, OLDER_BY_HELP)
    popularity: float | None = option(None, "tafa_rank, tafa_next: log popularity's weight; null keeps it")

    @property
    def names_approximate_index(self) -> bool:
        return self.index in ("ivf", "ivfpq", "hnsw")


@dataclass
class ListOptions:
    """The rules of a list, which mean the same to `export` and to the Python API."""

    where: dict[str, Any] = mapping("a filter on the catalogue, as where.brand=[A,B] where.price.max=20")
    max_per: dict[str, Any] = mapping("the most entries that may share a value, as max_per.brand=2")
    show: list[str] = field(default_factory=list, metadata={"help": "catalogue columns to add, as [title]"})
    new_share: float = option(0.0, "share of the places that go to new items", at_least=0, at_most=1)
    seen: str = option(
        "auto",
        "a user's own items: hide, keep, or only those; auto keeps them if users come back",
        choices=SEEN,
    )

    @property
    def given_rules(self) -> list[str]:
        """The keys that differ from their defaults."""
        return [key for key, default in vars(ListOptions()).items() if getattr(self, key) != default]


@dataclass
class ExportConfig(ListOptions, RunOptions):
    out: str | None = option(None, "a .parquet, .csv or .jsonl file, or a folder to hold shards")
    what: str = option(
        "top_k", "what to write", choices=("top_k", "audience", "neighbours", "together", "embeddings")
    )
    of: str | None = option(
        None, "whose neighbours; null: items or articles", choices=("users", "items", "articles")
    )
    format: str | None = option(
        None, "format of a folder's shards; null is parquet", choices=("parquet", "csv", "jsonl")
    )
    spreadsheet: bool = option(True, "in CSV, put ' before text that a spreadsheet would take for a formula")
    k: int = option(50, "entries in a list", at_least=1, at_most=MOST_K)
    users: str | None = option(None, "a file of the user_id to serve; null: all")
    histories: str | None = option(
        None, "a file of rows that were not fitted on; each user_id is served from its rows there alone"
    )
    unknown: str | None = option(
        None,
        "what an unknown user or query gets; null: popular items, else skip. fail stops at any unknown id",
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
