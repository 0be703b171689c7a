"""The Python API, which `dist_rec` exports."""

from dist_rec.api.articles import ArticleRecommender
from dist_rec.api.entry import fit, load
from dist_rec.api.items import ItemRecommender
from dist_rec.api.values import Results
from dist_rec.report.item_explanations import ItemExplanation
from dist_rec.report.pair_explanations import PairExplanation

__all__ = [
    "ArticleRecommender",
    "ItemExplanation",
    "ItemRecommender",
    "PairExplanation",
    "Results",
    "fit",
    "load",
]
