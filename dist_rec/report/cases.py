"""The papers' case studies, on a few users or articles of a run."""

from typing import cast

import numpy as np
import pyarrow as pa

from dist_rec.data.articles.lists import Lists
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.prepared import Prepared
from dist_rec.models.item_scoring import ItemModel
from dist_rec.recommend.articles import SavedArticleEngine, queries_of
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.query import Query
from dist_rec.report.figures import PAPERS, Examples, Figure, Table
from dist_rec.report.item_explanations import explain_item
from dist_rec.report.pair_explanations import explain_pair

_CANDIDATES = 12
_LONG_REVIEWS = 3
_ARTICLES = 2000
_ATTENTION = "Attention shows what the encoder weighed in summing up the user, not why this item won."


def item_cases(items: SavedItems, data: Prepared | None) -> list[Figure]:
    """Of the first few users: the one whose reviews are shortest, and the others' longest reviews."""
    model = cast(ItemModel, items.bundle.model())
    rows = np.arange(min(_CANDIDATES, items.users.rows))
    stored = items.users.take(rows)
    users = data.shards("users").take(rows) if data else stored
    best = Engine.of(items, stored).rank([Query(row, k=1) for row in range(len(stored))]).items
    cases = [explain_item(items, model, users.slice(row, 1), best[row][0]) for row in best.owners]
    if not cases:
        return []
    cases.sort(
        key=lambda case: (-min(3, len(case.reviews)), sum(len(review.text) for review in case.reviews))
    )
    note = "An effect is how far the score falls without that item and its review."
    if cases[0].reviews:
        note += f" TAFA's figure 6. {_ATTENTION}"
    titles = _titles(items.catalogue, [cases[0].item_id, *(driver.item_id for driver in cases[0].drivers)])
    figures: list[Figure] = [
        Examples(
            "explanation", "One recommendation explained", note, [cases[0]], titles=titles, section=PAPERS
        )
    ]
    longest = [max(case.reviews, key=lambda review: len(review.words)) for case in cases[1:] if case.reviews]
    if longest := sorted(longest, key=lambda review: -len(review.words))[:_LONG_REVIEWS]:
        note = "TAFA's figure 7: word attention in three users' reviews."
        titles = _titles(items.catalogue, [review.item_id for review in longest])
        figures.append(
            Examples("long_reviews", "Attention in long reviews", note, [], longest, titles, section=PAPERS)
        )
    return figures


def _titles(catalogue: Catalogue, ids: list[str]) -> dict[str, str]:
    return dict(zip(ids, catalogue.of_items(pa.array(ids)).titles(np.arange(len(ids))), strict=True))


def article_cases(engine: SavedArticleEngine, sample: int) -> list[Figure]:
    """The first held-out list's best article, and the word weights of a sample of the catalogue."""
    figures: list[Figure] = []
    if held_out := next((s for s in map(engine.bundle.shards, ("test", "valid")) if s.rows), None):
        lists = Lists.from_table(held_out.take(np.arange(1))).without_answers()
        [query] = queries_of(lists, k=1, listed=True)
        best = engine.rank([query]).items.values[0]
        note = "POLAR's case study. The combined matrix is what its CNN reads."
        pair = explain_pair(engine, query, best, "listed")
        ids = [str(pair.query_id), pair.article_id, *(entry.article_id for entry in pair.support)]
        titles = _titles(engine.bundle.catalogue, ids)
        note = note if pair.matrices else ""
        figures.append(
            Examples("explanation", "One pair explained", note, [pair], titles=titles, section=PAPERS)
        )
    if polar := engine.model.matching_network:
        count = min(sample, _ARTICLES, len(engine.corpus))
        weights = zip(
            ("local", "global"), polar.word_weights(engine.corpus, np.arange(count))[2:], strict=True
        )
        rows = [
            [name, *(float(f(values)) for f in (np.max, np.min, np.mean, np.std))] for name, values in weights
        ]
        header = ["weight", "max", "min", "mean", "standard deviation"]
        figures.append(
            Table(
                "weights",
                "Local and global weights",
                f"Over the words of {count:,} articles.",
                header,
                rows,
                section=PAPERS,
            )
        )
    return figures
