"""A saved article model, in Python."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from dist_rec.api.base import Recommender
from dist_rec.api.forking import fork_safe
from dist_rec.api.values import Id, Ids, Results, Show, Where, as_ids, as_mapping, checked_k
from dist_rec.config import MOST_PERSONALISATION
from dist_rec.core.errors import DistRecError
from dist_rec.data.articles.dates import dates_by
from dist_rec.models.article_scoring import TextQuery
from dist_rec.recommend.articles import Feedback, SavedArticleEngine
from dist_rec.recommend.query import Query
from dist_rec.recommend.rules import NO_RULES, ListRules
from dist_rec.report.pair_explanations import PairExplanation, explain_pair
from dist_rec.search.ranking import Ranking

SupportSet = Mapping[Id, float] | Ids  # articles with their labels, or just the liked ones
_BLOCK_QUERIES = 256
_NO_QUERY = "related() got no article, so its result is empty; feed() ranks by a user's clicks alone"


class ArticleRecommender(Recommender):
    """Ranks related articles. `load` and `fit` return one for a model of articles."""

    _kind = "articles"
    _noun = "article"

    @fork_safe
    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        device: str = "auto",
        index: str = "auto",
        recall: float = 0.95,
        pool: int = 100,
        numeric_ids: bool = False,
        personalisation: float = 1.0,
    ) -> None:
        settings = {"pool": pool, "numeric_ids": numeric_ids, "personalisation": personalisation}
        super().__init__(run, device=device, index=index, recall=recall, **settings)
        self._searching.k = pool
        self._engine = SavedArticleEngine(self._bundle, self._searching, pool)

    @fork_safe
    def related(
        self,
        articles: Ids,
        k: int = 10,
        *,
        support: SupportSet | None = None,
        candidates: Ids | None = None,
        allow: Ids | None = None,
        deny: Ids | None = None,
        unknown: Literal["skip", "fail"] = "skip",
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
        older_by: str | None = None,
        personalisation: float | None = None,
    ) -> Results:
        """The `k` best articles for one article or several, from the corpus or from `candidates`.

        `support` is one user's feedback, and personalises every list. A label of 0 is a dislike. `where`,
        `max_per`, `show` and `older_by` name the other columns of the articles' file, as docs/catalogue.md
        describes.
        """
        ids = list(dict.fromkeys(as_ids(articles)))
        if not ids and not isinstance(articles, Iterable):
            warnings.warn(_NO_QUERY, stacklevel=3)
        query, strangers = self._query(ids, k, support, candidates, unknown)
        rules, denied, unmatched = self._list_rules(
            unknown, allow=allow, deny=deny, where=where, max_per=max_per, show=show
        )
        rules = self._article_rules(rules, personalisation, older_by)
        numbers = self._items.distinct(ids).tolist()
        queries = [query._replace(item=number, rules=rules, excluded=denied) for number in numbers]
        names = [self._items.names[number] for number in numbers]
        return self._results(queries, names, rules, strangers, unmatched)

    @fork_safe
    def related_to_text(
        self,
        text: str,
        k: int = 10,
        *,
        support: SupportSet | None = None,
        candidates: Ids | None = None,
        allow: Ids | None = None,
        deny: Ids | None = None,
        unknown: Literal["skip", "fail"] = "skip",
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
        personalisation: float | None = None,
    ) -> Results:
        """`related`, for a title and abstract that are not in the catalogue."""
        item = self._text_query(text)
        query, strangers = self._query([], k, support, candidates, unknown)
        rules, denied, unmatched = self._list_rules(
            unknown, allow=allow, deny=deny, where=where, max_per=max_per, show=show
        )
        rules = self._article_rules(rules, personalisation)
        query = query._replace(item=item, rules=rules, excluded=denied)
        return self._results([query], [None], rules, strangers, unmatched)

    @fork_safe
    def feed(
        self,
        support: SupportSet,
        k: int = 10,
        *,
        allow: Ids | None = None,
        deny: Ids | None = None,
        unknown: Literal["skip", "fail"] = "skip",
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
    ) -> Results:
        """The `k` best articles for one user's feedback, without a query."""
        query, strangers = self._query([], k, support, None, unknown)
        rules, denied, unmatched = self._list_rules(
            unknown, allow=allow, deny=deny, where=where, max_per=max_per, show=show
        )
        query = query._replace(rules=rules, excluded=denied)
        return self._results([query], [None], rules, strangers, unmatched)

    @fork_safe
    def similar_articles(
        self,
        articles: Ids,
        k: int = 10,
        *,
        unknown: Literal["skip", "fail"] = "skip",
        allow: Ids | None = None,
        deny: Ids | None = None,
        where: Where | None = None,
        max_per: Mapping[str, int] | None = None,
        show: Show | None = None,
    ) -> Results:
        """Each article's `k` nearest by the cosine of their vectors alone, with no re-ranking."""
        eligible = self._list_rules(unknown, allow=allow, deny=deny, where=where, max_per=max_per, show=show)
        return self._neighbours("articles", self._items, articles, k, unknown, eligible)

    @fork_safe
    def explain(
        self,
        query: Id,
        article: Id,
        *,
        support: SupportSet | None = None,
        searched: bool = True,
        personalisation: float | None = None,
    ) -> PairExplanation:
        """The terms of a pair's score, and POLAR's matrices.

        `searched=False` explains the score among given `candidates`, which `polar_hybrid` weighs otherwise.
        """
        return self._explained(self._items.one(query), article, support, searched, personalisation)

    @fork_safe
    def explain_text(
        self,
        text: str,
        article: Id,
        *,
        support: SupportSet | None = None,
        searched: bool = True,
        personalisation: float | None = None,
    ) -> PairExplanation:
        """`explain`, for a result of `related_to_text`."""
        return self._explained(self._text_query(text), article, support, searched, personalisation)

    def _explained(
        self,
        item: int | TextQuery,
        article: Id,
        support: SupportSet | None,
        searched: bool,
        personalisation: float | None,
    ) -> PairExplanation:
        feedback = self._feedback(self._labels(support))
        query = Query(history=feedback, item=item, rules=self._article_rules(NO_RULES, personalisation))
        return explain_pair(
            self._engine, query, self._items.one(article), "searched" if searched else "listed"
        )

    def _text_query(self, text: str) -> TextQuery:
        if not isinstance(text, str):
            raise DistRecError(f"give one text, not a {type(text).__name__}")
        return self._engine.text_query(text)

    def _query(
        self, ids: list[str], k: int, support: SupportSet | None, candidates: Ids | None, unknown: str
    ) -> tuple[Query, list[str]]:
        """Return what the queries of a call share, and which of `ids` and of its other ids are unknown."""
        labels = self._labels(support)
        given = None if candidates is None else as_ids(candidates)
        strangers = self._items.unknown(dict.fromkeys([*ids, *labels, *(given or ())]), unknown)
        numbers = None if given is None else np.unique(self._items.known(given))
        return Query(history=self._feedback(labels), k=checked_k(k), candidates=numbers), strangers

    def _article_rules(
        self, rules: ListRules, personalisation: float | None, older_by: str | None = None
    ) -> ListRules:
        strength = self._options.personalisation if personalisation is None else personalisation
        if not (isinstance(strength, int | float | np.number) and 0 <= strength <= MOST_PERSONALISATION):
            raise DistRecError(
                f"personalisation={strength}: must be a number from 0 to {MOST_PERSONALISATION}"
            )
        return replace(
            rules, personalisation=float(strength), dates=dates_by(self._bundle.catalogue, older_by)
        )

    @staticmethod
    def _labels(support: SupportSet | None) -> dict[str, float]:
        # A Series of text holds ids, and one of numbers that has ids as its index holds labels.
        indexed = any(isinstance(key, str) for key in getattr(support, "keys", tuple)())
        if hasattr(support, "columns") or not (indexed or isinstance(support, Mapping)):
            return dict.fromkeys(as_ids(() if support is None else support), 1.0)
        labels = as_mapping(support, "support must be ids, or map ids to labels")
        if not all(
            isinstance(label, int | float | np.number) and np.isfinite(label) for label in labels.values()
        ):
            raise DistRecError("a support set's labels must be numbers")
        return labels

    def _feedback(self, labels: dict[str, float]) -> Feedback:
        known = {self._items.find(name): label for name, label in labels.items()}
        known.pop(None, None)
        return Feedback(np.array(list(known), np.int64), np.array(list(known.values()), np.float32))

    def _results(
        self, queries: list[Query], names: list[Any], rules: ListRules, *unknown: list[str]
    ) -> Results:
        """`names` has the `query_id` of each query."""
        starts = range(0, max(1, len(queries)), _BLOCK_QUERIES)
        found = Ranking.joined(
            [self._engine.rank(queries[start : start + _BLOCK_QUERIES]) for start in starts]
        )
        owners = {"query_id": names, "user_id": [None] * len(names)}
        return Results.ranked(owners, "article_id", self._items.names, found, rules, *unknown)
