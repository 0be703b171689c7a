"""Which candidates an article model is scored against, and the words that say so under a table."""

from collections.abc import Sequence
from typing import Any

from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.articles import CORPUS


def drawn_lists(data: dict[str, Any], splits: Sequence[str]) -> int | None:
    """The lists that had only positives, so that `prepare` drew their negatives.

    `data` is what a manifest says of the prepared data. That of a model of format 1 does not tell.
    """
    if "report" not in data:
        return None
    labels = tuple(f"{split} lists given" for split in splits)
    return sum(count for label, count in data["report"].items() if label.startswith(labels))


def judges_by_search(scope: str, is_for_search: bool, data: Prepared) -> bool:
    """`auto` does so for a model that is made for it, if most validation lists have only positives."""
    if scope != "auto":
        return scope == "corpus"
    return is_for_search and 2 * (drawn_lists(data.manifest, ["valid"]) or 0) > data.shards("valid").rows


def whole_corpus(articles: int, older_by: str | None) -> str:
    older = f", kept to those older than the query by {older_by}" if older_by else ""
    return f"a search of all {articles:,} articles{older}"


def own_candidates(drawn: int | None) -> str:
    if drawn == 0:
        return "each list's own judged articles"
    which = "where a list had only positives" if drawn is None else f"for {drawn:,} lists"
    return (
        f"each list's own articles, with negatives drawn at random {which}, which is far easier than a search"
    )


def scored_against(candidates: str, also_searched: str | None = None) -> str:
    if also_searched is None:
        return f"Scored against {candidates}."
    return f"{CORPUS}* is scored against {also_searched}.\nThe rest is scored against {candidates}."


def of_splits(data: Prepared, splits: Sequence[str], searches: bool, older_by: str | None) -> str:
    corpus = whole_corpus(data.sizes.items, older_by) if searches else None
    return scored_against(own_candidates(drawn_lists(data.manifest, splits)), corpus)
