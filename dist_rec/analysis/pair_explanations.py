"""Why an article suits a query: POLAR's matrices, and which support article moved it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dist_rec.analysis.pages import render
from dist_rec.data.lists import Lists
from dist_rec.data.ragged import Ragged
from dist_rec.models.layers.matching.network import MatchingNetwork
from dist_rec.models.layers.matching.weights import Articles
from dist_rec.serving.articles import ArticleServer


class Support(NamedTuple):
    article_id: str
    label: float
    effect: float  # its term of the score


@dataclass(frozen=True)
class PairExplanation:
    query_id: str
    article_id: str
    score: float  # the sum of `query_score` and the support's effects
    query_score: float
    support: list[Support]  # the strongest first
    parts: dict[str, float]  # `polar_hybrid`: the terms of `query_score`
    query_words: list[str]
    article_words: list[str]
    matrices: dict[str, np.ndarray]  # matching, local, global and combined; empty without POLAR's CNN

    def to_html(self) -> str:
        return render("pair_explanation", explanation=self)

    def _repr_html_(self) -> str:
        return self.to_html()


@torch.no_grad()
def word_weights(polar: MatchingNetwork, corpus: Ragged, articles: np.ndarray) -> list[np.ndarray]:
    """For the tokens that are read of some articles: their ids, unit vectors, local and global weights."""
    tokens = Articles(*(part.to(polar.device) for part in Articles.of(corpus, articles, polar.terms)))
    vectors, local, rarity = polar.weighed(tokens)
    return [part.cpu().numpy() for part in (tokens.words, F.normalize(vectors), local, rarity)]


def explain_pair(server: ArticleServer, lists: Lists, article: int, searched: bool) -> PairExplanation:
    """`lists` holds one query with its support set."""
    model, scorer, pair = server.model, server.scorer(searched), (lists.queries, np.array([article]))
    supporting = lists.support.values
    effects = scorer.support(supporting, np.full(len(supporting), article)) * lists.support_weights(
        scorer.dislike
    )
    columns = server.ids.take(supporting).to_pylist(), lists.support_labels.tolist(), effects.tolist()
    support = sorted(map(Support, *columns), key=lambda entry: -entry.effect)
    parts = model.score_parts(server.corpus, int(lists.queries[0]), article, searched)
    words: list[list[str]] = [[], []]
    matrices = {}
    if polar := model.matching_network:
        ids, vectors, local, rarity = zip(
            *(word_weights(polar, server.corpus, side) for side in pair), strict=True
        )
        words = [[server.bundle.vocabulary.words[number - 1] for number in side] for side in ids]
        matrices = {
            "matching": vectors[0] @ vectors[1].T,
            "local": np.outer(*local),
            "global": np.outer(*rarity),
        }
        matrices["combined"] = matrices["matching"] * matrices["local"] * matrices["global"]
    query_id, article_id = server.ids.take(np.concatenate(pair)).to_pylist()
    own = float(scorer.query(*pair)[0])
    return PairExplanation(
        query_id, article_id, own + float(effects.sum()), own, support, parts, words[0], words[1], matrices
    )
