"""Why an article suits a query: POLAR's matrices, and which support article moved it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.models.polar.network import MatchingNetwork
from dist_rec.models.polar.weights import Articles
from dist_rec.recommend.articles import ArticleServer, Asking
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


@torch.no_grad()
def word_weights(polar: MatchingNetwork, corpus: Ragged, articles: np.ndarray) -> list[np.ndarray]:
    """For the tokens that are read of some articles: their ids, unit vectors, local and global weights."""
    tokens = Articles(*(part.to(polar.device) for part in Articles.of(corpus, articles, polar.terms)))
    vectors, local, rarity = polar.weighed(tokens)
    return [part.cpu().numpy() for part in (tokens.words, F.normalize(vectors), local, rarity)]


def explain_pair(
    server: ArticleServer, lists: Lists, article: int, searched: bool, asking: Asking | None = None
) -> PairExplanation:
    """`lists` holds one query with its support set."""
    asking = asking or Asking(k=1)
    model, scorer, text = server.model, server.scorer_for(asking, searched), asking.text
    query, supporting = int(lists.queries[0]), lists.support.values
    effects = np.zeros(len(supporting), np.float32)
    weighed, _, terms = support_terms(scorer, lists, Ragged.singles(np.array([article])))
    effects[weighed] = terms
    columns = server.ids.take(supporting).to_pylist(), lists.support_labels.tolist(), effects.tolist()
    support = sorted(map(Support, *columns), key=lambda entry: -entry.effect)
    if text is None:
        query_id, tokens = server.ids[query].as_py(), server.corpus.take(lists.queries)
        parts = model.score_parts(server.corpus, query, article, searched)
    else:
        query_id, tokens, parts = None, text.tokens, text.score_parts(article, searched)
    words: list[list[str]] = [[], []]
    matrices = {}
    if polar := model.matching_network:
        pair = tokens.followed_by(server.corpus.take(np.array([article])))
        ids, vectors, local, rarity = zip(
            *(word_weights(polar, pair, np.array([n])) for n in (0, 1)), strict=True
        )
        words = [[server.bundle.vocabulary.words[number - 1] for number in side] for side in ids]
        matrices = {
            "matching": vectors[0] @ vectors[1].T,
            "local": np.outer(*local),
            "global": np.outer(*rarity),
        }
        matrices["combined"] = matrices["matching"] * matrices["local"] * matrices["global"]
    own, article_id = float(scorer.query(lists.queries, np.array([article]))[0]), server.ids[article].as_py()
    return PairExplanation(
        query_id, article_id, own + float(effects.sum()), own, support, parts, words[0], words[1], matrices
    )
