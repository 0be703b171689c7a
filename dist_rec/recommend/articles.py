"""The one way from queries to lists of articles. The API, the server, export and evaluation all call it."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import torch

from dist_rec.config import RunOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.models.article_scoring import ArticleModel, TextQuery
from dist_rec.models.bundle import Bundle
from dist_rec.models.first_stage import FirstStage
from dist_rec.models.pair_scorer import Mode, Scorer
from dist_rec.recommend.filling import fill_lists
from dist_rec.recommend.newcomers import sentences_for
from dist_rec.recommend.older import Older
from dist_rec.recommend.query import NO_ITEMS, Query
from dist_rec.recommend.related import (
    CandidateSource,
    Eligible,
    candidate_scores,
    candidate_sources,
    feed_candidates,
    search_candidates,
)
from dist_rec.recommend.rules import NO_RULES, ListRules, listable_items
from dist_rec.recommend.searching import Searching, own_rows
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import best_listed
from dist_rec.search.shortlist_index import INDEX_FOLDER


class Feedback(NamedTuple):
    """One user's support set, as the `history` of a query. A label of 0 is a dislike."""

    articles: np.ndarray = NO_ITEMS
    labels: np.ndarray = np.zeros(0, np.float32)


def queries_of(
    lists: Lists, k: int, rules: ListRules = NO_RULES, listed: bool = False, excluded: Ragged | None = None
) -> list[Query]:
    """Return a query for each list. A `listed` one ranks the list's own articles, and searches for none."""
    labels = lists.support.with_values(lists.support_labels)
    return [
        Query(
            history=Feedback(lists.support[row], labels[row]),
            item=article,
            k=k,
            rules=rules,
            excluded=NO_ITEMS if excluded is None else excluded[row],
            candidates=lists.articles[row] if listed else None,
        )
        for row, article in enumerate(lists.queries.tolist())
    ]


def lists_of(queries: Sequence[Query]) -> Lists:
    """Return the queries as arrays. A text is query number 0 of its own scorer, and a feed's is not read."""
    supports = [query.history or Feedback() for query in queries]
    articles = _joined([NO_ITEMS if query.candidates is None else query.candidates for query in queries])
    return Lists(
        np.array([0 if isinstance(query.item, TextQuery | None) else query.item for query in queries]),
        articles,
        np.ones(len(articles.values), np.float32),
        _joined([support.articles for support in supports]),
        np.concatenate([support.labels for support in supports], dtype=np.float32),
    )


def _joined(arrays: list[np.ndarray]) -> Ragged:
    return Ragged(np.concatenate(arrays, dtype=np.int64), np.cumsum([0, *map(len, arrays)]))


def _mode(query: Query) -> Mode:
    if query.item is None:
        return "feed"
    return "searched" if query.candidates is None else "listed"


class ArticleEngine:
    """A query's `item` is an article's number, a `TextQuery`, or None for a feed."""

    listable: Mask = None  # the articles that have not been removed

    def __init__(
        self,
        scorer: Callable[[Mode], Scorer],
        sources: Sequence[CandidateSource] | Callable[[], Sequence[CandidateSource]],
        pool: int,
    ) -> None:
        """`sources` may be a function that opens them, since given candidates need no index."""
        self.scorer = cache(scorer)
        self.pool = pool
        self._sources = sources
        self._opening = threading.Lock()

    @staticmethod
    def of_model(
        model: ArticleModel,
        corpus: Ragged,
        device: torch.device,
        pool: int = RunOptions.pool,
        stage: FirstStage | None = None,
    ) -> "ArticleEngine":
        """Make the engine of a model that is not saved yet. The caller may have its first `stage`."""

        def sources() -> list[CandidateSource]:
            return candidate_sources(stage or model.first_stage(corpus), device)

        return ArticleEngine(partial(model.scorer, corpus), sources, pool)

    def sources(self) -> Sequence[CandidateSource]:
        with self._opening:
            if callable(self._sources):
                self._sources = self._sources()
            return self._sources

    def scorer_for(self, query: Query, mode: Mode) -> Scorer:
        scorer = query.item.scorer(mode) if isinstance(query.item, TextQuery) else self.scorer(mode)
        return scorer.personalised(query.rules.personalisation)

    def rank(self, queries: Sequence[Query]) -> Ranking:
        """Return a list for each query. Queries that can share a search do, and get what they would alone."""
        groups: dict[Hashable, list[int]] = {}
        for place, query in enumerate(queries):
            alone = place if isinstance(query.item, TextQuery) else None  # each text has its own scorer
            key = _mode(query), _is_cold(query), query.k, id(query.rules), alone
            groups.setdefault(key, []).append(place)
        parts = [
            (np.array(places), self._rank_group([queries[place] for place in places]))
            for places in groups.values()
        ]
        return Ranking.merged(parts) if parts else Ranking.in_order(Ragged.empty(0))

    def ranked_candidates(self, queries: Sequence[Query]) -> Ranking:
        """Return all that a search finds, of which `rank` keeps the first. The queries share k and rules."""
        candidates, scores = self._scored(queries[0], *self._block(queries), queries[0].k)
        return best_listed(candidates, scores, candidates.lengths.max())

    def nearest(self, queries: Sequence[Query]) -> Ranking:
        """Return the articles nearest to each query by the first source alone. They share k and rules."""
        lists, eligible = self._block(queries)
        source = self.sources()[0]
        eligible = eligible.without(lists.support, Ragged.singles(lists.queries))
        return Ranking.in_order(eligible.search(source.searched, source.queries(lists.queries), queries[0].k))

    def _block(self, queries: Sequence[Query]) -> tuple[Lists, Eligible]:
        first = queries[0]
        lists = lists_of(queries)
        allowed = first.rules.allowed
        if self.listable is not None:
            allowed = self.listable if allowed is None else allowed & self.listable
        dates = None if isinstance(first.item, TextQuery | None) else first.rules.dates
        excluded = _joined([query.excluded for query in queries])
        return lists, Eligible(excluded, allowed, Older.than(dates, lists.queries))

    def _rank_group(self, queries: Sequence[Query]) -> Ranking:
        first = queries[0]
        lists, eligible = self._block(queries)
        quotas = first.rules.quotas
        if quotas is None:
            candidates, scores = self._scored(first, lists, eligible, first.k)
            return best_listed(candidates, scores, min(first.k, candidates.lengths.max()))
        # Given candidates are scored once, however often a list is filled up.
        given = Ranking(*self._scored(first, lists, eligible, first.k)) if _mode(first) == "listed" else None

        def best(rows: np.ndarray, depth: int, excluded: Ragged) -> Ranking:
            if given is not None:
                return best_listed(*given.take(rows), depth, excluded)
            remaining = eligible.take(rows)._replace(excluded=excluded)
            return best_listed(*self._scored(first, lists.take(rows), remaining, depth), depth)

        found = fill_lists(best, first.k, eligible.excluded, len(quotas.groups), quotas, None)
        return best_listed(*found, first.k)

    def _scored(
        self, query: Query, lists: Lists, eligible: Eligible, depth: int
    ) -> tuple[Ragged, np.ndarray]:
        """Return the candidates of lists like that of `query`, and their scores."""
        if _is_cold(query):
            return self._most_linked(eligible.without(lists.support), depth)
        mode = _mode(query)
        scorer = self.scorer_for(query, mode).for_block(lists)
        pool = max(self.pool, depth)
        if mode == "listed":
            candidates = eligible.among(lists.articles)
        elif mode == "feed":
            candidates = feed_candidates(self.sources(), scorer, lists, pool, eligible)
        else:
            text_vectors = query.item.vectors if isinstance(query.item, TextQuery) else None
            candidates = search_candidates(self.sources(), scorer, lists, pool, eligible, text_vectors)
        return candidates, candidate_scores(scorer, lists, candidates)

    def _most_linked(self, eligible: Eligible, k: int) -> Ranking:
        raise NotImplementedError("only a saved model knows its most linked articles")


class SavedArticleEngine(ArticleEngine):
    def __init__(self, bundle: Bundle, searching: Searching, pool: int) -> None:
        self.bundle = bundle
        self.searching = searching
        self.model = cast(ArticleModel, bundle.model(searching.device))
        self.ids = bundle.ids("items")
        self._codes = bundle.stored(INDEX_FOLDER) if bundle.has_stored(INDEX_FOLDER) else None
        self.corpus = self.model.open_corpus(bundle.stored("articles"), self._codes)
        self.listable = listable_items(bundle, self.ids)
        super().__init__(partial(self.model.scorer, self.corpus), self._open_sources, pool)

    def text_query(self, text: str) -> TextQuery:
        """Encode a text that is not in the catalogue."""
        model = self.model
        texts = pa.array([text])
        tokens = self.bundle.vocabulary.encode(texts)
        if not (len(tokens.values) or model.reads_sentences or model.reads_raw_text):
            raise DistRecError(f"the text {text[:60]!r} has no word that the model knows")
        sentences = sentences_for(self.bundle, texts, model.device) if model.reads_sentences else None
        return model.text_query(self.corpus, text, tokens, sentences)

    def _open_sources(self) -> list[CandidateSource]:
        sources = []
        if self.model.has_vectors:
            vectors = self.bundle.vectors("articles")
            index = self.searching.open(vectors, lambda: own_rows(vectors), self._codes)
            sources.append(CandidateSource(index, vectors))
        is_exact = self.searching.backend != "auto" and not self.searching.approximate
        if lexicon := self.model.lexicon(self.corpus):
            sources.append(CandidateSource(lexicon.exact if is_exact else lexicon, lexicon.queries))
        return sources

    @cached_property
    def _popularity(self) -> CandidateSource:
        column = "all_positives" if self.bundle.refitted else "train_positives"
        counts = np.log1p(self.bundle.table("items", [column])[0].to_numpy())
        return CandidateSource.dense(counts[:, None].astype(np.float32), torch.device("cpu"))

    def _most_linked(self, eligible: Eligible, k: int) -> Ranking:
        ones = np.ones((len(eligible.excluded), 1), np.float32)
        return self._popularity.searched.search(ones, k, eligible.excluded, eligible.allowed)


def _is_cold(query: Query) -> bool:
    """Tell whether it is the feed of a user who has liked nothing, who gets the most linked articles."""
    return query.item is None and not (query.history and (query.history.labels > 0).any())
