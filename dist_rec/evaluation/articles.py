"""NDCG of ranked articles, with and without support sets. A label is its article's gain."""

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import best_listed
from dist_rec.storage.schemas import DataSummary

CUTOFFS = (1, 3, 5, 10)
_NDCGS = [f"ndcg@{k}" for k in CUTOFFS]
_CORPUS = ["ndcg@10", "recall@10", "recall@50", "candidate_recall"]
ARTICLE_METRICS = [prefix + name for prefix in ("", "no_support_", "one_shot_") for name in _NDCGS]
CORPUS_METRICS = [*_CORPUS, "embedding_ndcg@10", *(f"one_shot_{name}" for name in _CORPUS)]
CORPUS = "corpus_"  # begins the names of a search's metrics where they stand beside those of the lists
BOTH_METRICS = [*(CORPUS + name for name in CORPUS_METRICS), *ARTICLE_METRICS]


def _gains(ranking: Ranking, lists: Lists, depth: int) -> np.ndarray:
    """[lists, depth]: the label at each rank; 0 for an unjudged article."""
    owners, ranks = ranking.items.owners, ranking.ranks
    places = lists.articles.find(owners, ranking.items.values)
    judged = (places >= 0) & (ranks <= depth)
    gains = np.zeros((len(lists), depth))
    gains[owners[judged], ranks[judged] - 1] = lists.labels[places[judged]].clip(min=0)
    return gains


def ndcgs(ranking: Ranking, lists: Lists) -> np.ndarray:
    """A column for each cutoff, and a row for each list that has a positive."""
    depth = max(CUTOFFS)
    discounts, columns = 1 / np.log2(np.arange(depth) + 2), np.array(CUTOFFS) - 1
    ideal = best_listed(lists.articles, lists.labels, depth)
    found, best = ((_gains(r, lists, depth) * discounts).cumsum(1)[:, columns] for r in (ranking, ideal))
    return found[best[:, 0] > 0] / best[best[:, 0] > 0]


def recalls(found: Ragged, lists: Lists) -> np.ndarray:
    """The share of its positives that were found, for each list that has one."""
    positives = lists.articles.where(lists.labels > 0)
    scored = positives.lengths > 0
    hits = found.where(positives.contains(found.owners, found.values))
    return hits.lengths[scored] / positives.lengths[scored]


def ranking_values(ranking: Ranking, lists: Lists, searched: bool) -> dict[str, np.ndarray]:
    """The metrics that need only the ranking: of a corpus search, or else of the lists' own articles."""
    values = dict(zip(_NDCGS, ndcgs(ranking, lists).T, strict=True))
    if not searched:
        return values
    found = {f"recall@{k}": recalls(ranking.items.first(k), lists) for k in (10, 50)}
    return {"ndcg@10": values["ndcg@10"], **found}


def support_source(data: DataSummary, split: str) -> str:
    """Where a split's support sets come from, given the prepared data's manifest."""
    return "feedback" if split in data["supported"] else "divided"
