"""Related articles from a saved article model."""

from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import torch

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.data.matrices import read_corpus
from dist_rec.models.article_scoring import ArticleModel, Question
from dist_rec.models.bundle import Bundle
from dist_rec.models.pair_scorer import Scorer
from dist_rec.recommend.filling import Quotas, Search, fill_lists
from dist_rec.recommend.newcomers import sentences_for
from dist_rec.recommend.older import Older
from dist_rec.recommend.related import CandidateSource, CorpusSearch, lexical_stage, rank, recommend
from dist_rec.recommend.rules import ListRules
from dist_rec.recommend.searching import SAMPLE_QUERIES, Searching
from dist_rec.search.filters import Allowed, among, eligible
from dist_rec.search.ranking import Index, Ranking
from dist_rec.search.torch_index import TorchIndex

ARTICLE_LISTS = pa.schema(
    {
        "query_id": pa.string(),
        "user_id": pa.string(),
        "article_id": pa.string(),
        "rank": pa.int32(),
        "score": pa.float32(),
    }
)


class Asking(NamedTuple):
    """What the lists of one call share."""

    k: int
    quotas: Quotas | None = None
    personalisation: float = 1.0
    dates: np.ndarray | None = None  # of `older_by`
    text: Question | None = None  # the one list's query, if that is no article


class ArticleServer:
    def __init__(self, bundle: Bundle, searching: Searching, pool: int) -> None:
        self.bundle = bundle
        self.searching = searching
        self.pool = pool
        self.model = cast(ArticleModel, bundle.model(searching.device))
        self.ids = bundle.ids("items")
        self.corpus = read_corpus(bundle.shards("articles"))
        self.scorer = cache(lambda searched: self.model.scorer(self.corpus, searched))
        self.feed_scorer = cache(lambda: self.model.feed_scorer(self.corpus))

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.bundle.vectors("articles")

    def corpus_search(self, allowed: Allowed) -> CorpusSearch:
        allowed = self.bundle.listable(allowed, self.ids)
        stages = []
        if self.model.has_vectors:
            index = self.searching.open(self.vectors, allowed, lambda: own_rows(self.vectors))
            stages.append(CandidateSource(index, self.vectors))
        if lexicon := self.model.lexicon(self.corpus):
            stages.append(lexical_stage(*lexicon, allowed))
        return CorpusSearch(stages, self.pool, allowed)

    def question(self, text: str) -> Question:
        """A text that is not in the catalogue, as a query."""
        tokens = self.bundle.vocabulary.encode(pa.array([text]))
        reads = self.model.reads_sentences
        if not (len(tokens.values) or reads or self.model.reads_raw_text):
            raise DistRecError(f"the text {text[:60]!r} has no word that the model knows")
        sentences = sentences_for(self.bundle, pa.array([text]), self.model.device) if reads else None
        return self.model.question(self.corpus, text, tokens, sentences)

    def scorer_for(self, asking: Asking, searched: bool) -> Scorer:
        scorer = asking.text.scorer(searched) if asking.text else self.scorer(searched)
        return scorer.personalised(asking.personalisation)

    def search(self, lists: Lists, search: CorpusSearch, excluded: Ragged, asking: Asking) -> Ranking:
        scorer, text = self.scorer_for(asking, True), asking.text

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            own, deep = lists.take(rows), replace(search, pool=max(self.pool, depth), dates=asking.dates)
            weighed = scorer.for_block(own)
            if text is None:
                return recommend(weighed, own, deep.for_articles(weighed, own, left_out), depth)
            asked = [part for part in (text.vector, text.words) if part is not None]
            return recommend(weighed, own, deep.for_vectors(weighed, own, left_out, asked), depth)

        return self._filled(best, excluded, asking)

    def feed(self, lists: Lists, search: CorpusSearch, excluded: Ragged, asking: Asking) -> Ranking:
        """By the support sets alone. A list whose user has liked nothing gets the most linked articles."""
        scorer, has_like = self.feed_scorer(), lists.support.where(lists.support_labels > 0).lengths > 0

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            parts = []
            if len(known := np.flatnonzero(has_like[rows])):
                own, deep = lists.take(rows[known]), replace(search, pool=max(self.pool, depth))
                weighed = scorer.for_block(own)
                candidates = deep.for_feeds(weighed, own, left_out.take(known))
                parts.append((known, recommend(weighed, own, candidates, depth)))
            if len(others := np.flatnonzero(~has_like[rows])):
                hidden = left_out.take(others).union(lists.support.take(rows[others]))
                ones = np.ones((len(others), 1), np.float32)
                parts.append((others, self._most_linked(search.allowed).search(ones, depth, hidden)))
            return Ranking.merged(parts)

        return self._filled(best, excluded, asking)

    def _most_linked(self, allowed: Allowed) -> Index:
        column = "all_positives" if self.bundle.refitted else "train_positives"
        counts = np.log1p(self.bundle.table("items", [column])[0].to_numpy())
        return among(allowed, lambda rows: TorchIndex(torch.from_numpy(counts[rows, None])))

    def _filled(self, best: Search, excluded: Ragged, asking: Asking) -> Ranking:
        found = fill_lists(best, asking.k, excluded, len(self.ids), asking.quotas, None)
        # A further search may bring an article that outscores those of the first.
        return found if asking.quotas is None else rank(found.items, found.scores, asking.k)

    def rank(self, lists: Lists, allowed: Allowed, excluded: Ragged, asking: Asking) -> Ranking:
        """The lists' own articles."""
        allowed = self.bundle.listable(allowed, self.ids)
        scorer, candidates = self.scorer_for(asking, False), eligible(lists.articles, allowed, excluded)
        candidates = Older.than(None if asking.text else asking.dates, lists.queries).among(candidates)
        if asking.quotas is None:
            return recommend(scorer, lists, candidates, asking.k)
        scored = recommend(scorer, lists, candidates, len(self.ids))

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            items, scores = scored.take(rows)
            kept = ~left_out.contains(items.owners, items.values)
            return rank(items.where(kept), scores[kept], depth)

        return fill_lists(best, asking.k, excluded, len(self.ids), asking.quotas, None)

    def listed(
        self, query_ids: pa.Array, user_ids: pa.Array | pa.ChunkedArray, found: Ranking, rules: ListRules
    ) -> pa.Table:
        owners = found.items.owners
        columns = query_ids.take(owners), user_ids.take(owners), self.ids.take(found.items.values)
        lists = pa.table([*columns, found.ranks.astype(np.int32), found.scores], schema=ARTICLE_LISTS)
        return rules.with_shown(lists, found.items.values)


def own_rows(vectors: np.ndarray) -> tuple[np.ndarray, Ragged]:
    """A sample of the searched vectors as queries, each leaving out itself."""
    rows = np.sort(np.random.default_rng(0).permutation(len(vectors))[:SAMPLE_QUERIES])
    return vectors[rows], Ragged.singles(rows)
