"""The keys of `evaluate` and `report`."""

from dataclasses import dataclass

from dist_rec.config.devices import DeviceOptions
from dist_rec.config.lists import RunOptions
from dist_rec.config.options import option
from dist_rec.config.train import ProtocolOptions


@dataclass
class EvaluateConfig(ProtocolOptions, RunOptions):
    target: str | None = option(
        None, "the events that are hits, as purchase, [cart,purchase] or all; null: those of the training"
    )
    seen: str = option(
        "auto",
        "whether a user's own items are listed and are hits; auto is as the model serves them",
        choices=("auto", "hide", "keep", "only"),
    )
    split: str = option("test", "the held-out rows to score", choices=("valid", "test"))
    out: str | None = option(None, "also write the metrics to this JSON file")
    judgments: str | None = option(
        None, "articles: score this file of query_id, article_id, label, not a split"
    )
    scope: str = option(
        "auto",
        "articles: rank the judged ones, or search for them; auto searches for lists of positives",
        choices=("auto", "candidates", "corpus"),
    )
    lists: str | None = option(
        None, "another system's lists, to score beside the run's: user_id, item_id, and rank or score"
    )

    @property
    def scored(self) -> str:
        return "judgments" if self.judgments else self.split


@dataclass
class ReportConfig(DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or the folder of compare")
    out: str = option("report.html", "the page; its numbers go to a .json file beside it")
    data: str | None = option(None, "the prepared data, for the texts, if it has moved since training")
    sample: int = option(20_000, "most users or queries that are analysed", at_least=10)
