"""A saved article model, in Python."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pyarrow as pa

from dist_rec.api.base import Filter, Recommender
from dist_rec.api.forking import fork_safe
from dist_rec.api.values import Id, Ids, Results, Show, Where, as_ids, as_mapping, checked_k
from dist_rec.config import MOST_PERSONALISATION
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.dates import dates_by
from dist_rec.data.articles.lists import Lists
from dist_rec.models.article_scoring import Question
from dist_rec.recommend.articles import ARTICLE_LISTS, ArticleServer, Asking
from dist_rec.recommend.related import CorpusSearch
from dist_rec.recommend.rules import ListRules
from dist_rec.report.pair_explanations import PairExplanation, explain_pair
from dist_rec.search.filters import Allowed

SupportSet = Mapping[Id, float] | Ids  # articles with their labels, or just the liked ones
_BLOCK_QUERIES = 256
_NO_QUERY = "related() got no article, so its result is empty; feed() ranks by a user's clicks alone"


class ArticleRecommender(Recommender):
    """Ranks related articles. `load` and `fit` return one for a model of articles."""

    _kind, _noun = "articles", "article"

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
        self._server = ArticleServer(self._bundle, self._searching, pool)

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
        ids, labels = list(dict.fromkeys(as_ids(articles))), self._labels(support)
        if not ids and not isinstance(articles, Iterable):
            warnings.warn(_NO_QUERY, stacklevel=3)
        given = None if candidates is None else as_ids(candidates)
        strangers = self._items.unknown(dict.fromkeys([*ids, *labels, *(given or ())]), unknown)
        rules = self._rules(unknown, where=where, max_per=max_per, show=show)
        asking = self._asking(k, rules, personalisation)._replace(
            dates=dates_by(self._bundle.catalogue, older_by)
        )
        eligible = self._filter(rules, allow, deny, unknown)
        table = self._ranked(self._items.distinct(ids), asking, labels, given, rules, eligible)
        return Results.of(table, strangers, eligible.unknown)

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
        question, labels = self._question(text), self._labels(support)
        given = None if candidates is None else as_ids(candidates)
        strangers = self._items.unknown(dict.fromkeys([*labels, *(given or ())]), unknown)
        rules = self._rules(unknown, where=where, max_per=max_per, show=show)
        asking = self._asking(k, rules, personalisation)._replace(text=question)
        eligible = self._filter(rules, allow, deny, unknown)
        table = self._ranked(np.zeros(1, int), asking, labels, given, rules, eligible)
        return Results.of(table, strangers, eligible.unknown)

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
        labels, rules = self._labels(support), self._rules(unknown, where=where, max_per=max_per, show=show)
        strangers = self._items.unknown(labels, unknown)
        allowed, denied, unmatched = self._filter(rules, allow, deny, unknown)
        lists, nobody = self._lists(np.zeros(1, int), labels, np.zeros(0, int)), pa.nulls(1, pa.string())
        found = self._server.feed(
            lists, self._search(allowed), Ragged.repeated(denied, 1), self._asking(k, rules)
        )
        return Results.of(self._server.listed(nobody, nobody, found, rules), strangers, unmatched)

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
        rules = self._rules(unknown, where=where, max_per=max_per, show=show)
        return self._similar("articles", self._items, articles, k, unknown, rules, allow, deny)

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
        lists = self._lists(np.array([self._items.one(query)]), self._labels(support), np.zeros(0, int))
        asking = self._asking(1, None, personalisation)
        return explain_pair(self._server, lists, self._items.one(article), searched, asking)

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
        lists = self._lists(np.zeros(1, int), self._labels(support), np.zeros(0, int))
        asking = self._asking(1, None, personalisation)._replace(text=self._question(text))
        return explain_pair(self._server, lists, self._items.one(article), searched, asking)

    def _question(self, text: str) -> Question:
        if not isinstance(text, str):
            raise DistRecError(f"give one text, not a {type(text).__name__}")
        return self._server.question(text)

    def _asking(self, k: int, rules: ListRules | None, personalisation: float | None = None) -> Asking:
        strength = self._options.personalisation if personalisation is None else personalisation
        if not (isinstance(strength, int | float | np.number) and 0 <= strength <= MOST_PERSONALISATION):
            raise DistRecError(
                f"personalisation={strength}: must be a number from 0 to {MOST_PERSONALISATION}"
            )
        return Asking(checked_k(k), rules.quotas if rules else None, float(strength))

    def _search(self, allowed: Allowed) -> CorpusSearch:
        return self._kept("search", lambda: self._server.corpus_search(allowed), allowed)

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

    def _lists(self, queries: np.ndarray, labels: dict[str, float], candidates: np.ndarray) -> Lists:
        known = {self._items.find(name): label for name, label in labels.items()}
        known.pop(None, None)
        weights = np.array(list(known.values()), np.float32)
        listed = Ragged.repeated(candidates, len(queries))
        support = Ragged.repeated(np.array(list(known), np.int64), len(queries))
        return Lists(queries, listed, np.ones(len(listed.values)), support, np.tile(weights, len(queries)))

    def _ranked(
        self,
        queries: np.ndarray,
        asking: Asking,
        labels: dict[str, float],
        candidates: list[str] | None,
        rules: ListRules,
        eligible: Filter,
    ) -> pa.Table:
        server, tables = self._server, [rules.schema(ARTICLE_LISTS).empty_table()]
        allowed, denied, _ = eligible
        given = np.unique(self._items.known(candidates or ()))
        for start in range(0, len(queries), _BLOCK_QUERIES):
            block = queries[start : start + _BLOCK_QUERIES]
            lists, excluded = self._lists(block, labels, given), Ragged.repeated(denied, len(block))
            if candidates is None:
                found = server.search(lists, self._search(allowed), excluded, asking)
            else:
                found = server.rank(lists, allowed, excluded, asking)
            nobody = pa.nulls(len(block), pa.string())
            tables.append(
                server.listed(nobody if asking.text else server.ids.take(block), nobody, found, rules)
            )
        return pa.concat_tables(tables)
