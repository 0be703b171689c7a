"""Why an article suits a query: POLAR's matrices, and which support article moved it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.models.article_scoring import TextQuery
from dist_rec.models.pair_scorer import Mode
from dist_rec.recommend.articles import SavedArticleEngine, lists_of
from dist_rec.recommend.query import Query
from dist_rec.recommend.related import support_terms
from dist_rec.report.pages import render


class Support(NamedTuple):
    article_id: str
    label: float
    effect: float  # its term of the score


@dataclass(frozen=True)
class PairExplanation:
    query_id: str | None  # None for a text
    article_id: str
    score: float  # the sum of `query_score` and the support's effects
    query_score: float
    support: list[Support]  # the strongest first
    parts: dict[str, float]  # `polar_hybrid`: the terms of `query_score`
    query_words: list[str]
    article_words: list[str]
    matrices: dict[str, np.ndarray]  # matching, local, global and combined; empty without POLAR's CNN

    def to_html(self) -> str:
        return render("pair_explanation", explanation=self, titles={})

    def _repr_html_(self) -> str:
        return self.to_html()


def explain_pair(engine: SavedArticleEngine, query: Query, article: int, mode: Mode) -> PairExplanation:
    model = engine.model
    lists = lists_of([query])
    candidate = np.array([article])
    scorer = engine.scorer_for(query, mode)
    effects = np.zeros(len(lists.support_labels), np.float32)
    weighed, _, terms = support_terms(scorer, lists, Ragged.singles(candidate))
    effects[weighed] = terms
    columns = (
        engine.ids.take(lists.support.values).to_pylist(),
        lists.support_labels.tolist(),
        effects.tolist(),
    )
    support = sorted(map(Support, *columns), key=lambda entry: -entry.effect)
    if isinstance(query.item, TextQuery):
        query_id = None
        tokens = query.item.tokens
        parts = query.item.score_parts(article, mode)
    else:
        query_id = engine.ids[query.item].as_py()
        tokens = engine.corpus.take(lists.queries)
        parts = model.score_parts(engine.corpus, query.item, article, mode)
    words: list[list[str]] = [[], []]
    matrices = {}
    if polar := model.matching_network:
        pair = tokens.followed_by(engine.corpus.take(candidate))
        sides = [polar.word_weights(pair, np.array([side])) for side in (0, 1)]
        ids, vectors, local, rarity = zip(*sides, strict=True)
        words = [[engine.bundle.vocabulary.words[number - 1] for number in side] for side in ids]
        matrices = {
            "matching": vectors[0] @ vectors[1].T,
            "local": np.outer(*local),
            "global": np.outer(*rarity),
        }
        matrices["combined"] = matrices["matching"] * matrices["local"] * matrices["global"]
    own = float(scorer.query(lists.queries, candidate)[0])
    article_id = engine.ids[article].as_py()
    return PairExplanation(
        query_id, article_id, own + float(effects.sum()), own, support, parts, words[0], words[1], matrices
    )
