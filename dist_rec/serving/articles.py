"""Related articles from a saved article model."""

from functools import cache, cached_property
from typing import cast

import numpy as np
import pyarrow as pa

from dist_rec.data.lists import Lists
from dist_rec.data.matrices import read_corpus
from dist_rec.data.ragged import Ragged
from dist_rec.errors import DistRecError
from dist_rec.models.article_scoring import ArticleModel, Question
from dist_rec.retrieval.filling import Quotas, fill_lists
from dist_rec.retrieval.filters import Allowed, eligible
from dist_rec.retrieval.ranking import Ranking
from dist_rec.retrieval.related import CandidateSource, lexical_stage, propose, rank, recommend
from dist_rec.retrieval.rules import ListRules
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.newcomers import sentences_for
from dist_rec.serving.searching import SAMPLE_QUERIES, Searching

ARTICLE_LISTS = pa.schema(
    {
        "query_id": pa.string(),
        "user_id": pa.string(),
        "article_id": pa.string(),
        "rank": pa.int32(),
        "score": pa.float32(),
    }
)


class ArticleServer:
    def __init__(self, bundle: Bundle, searching: Searching, pool: int) -> None:
        self.bundle, self.searching, self.pool = bundle, searching, pool
        self.model = cast(ArticleModel, bundle.model(searching.device))
        self.ids, self.corpus = bundle.ids("items"), read_corpus(bundle.shards("articles"))
        self.scorer = cache(lambda searched: self.model.scorer(self.corpus, searched))

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.bundle.vectors("articles")

    def stages(self, allowed: Allowed) -> list[CandidateSource]:
        """The sources of a corpus search's candidates."""
        stages = []
        if self.model.has_vectors:
            index = self.searching.open(self.vectors, allowed, lambda: own_rows(self.vectors))
            stages.append(CandidateSource(index, self.vectors))
        if lexicon := self.model.lexicon(self.corpus):
            stages.append(lexical_stage(*lexicon, allowed))
        return stages

    def question(self, text: str) -> Question:
        """A text that is not in the catalogue, as a query."""
        tokens = self.bundle.vocabulary.encode(pa.array([text]))
        reads = self.model.reads_sentences
        if not (len(tokens.values) or reads or self.model.reads_raw_text):
            raise DistRecError(f"the text {text[:60]!r} has no word that the model knows")
        sentences = sentences_for(self.bundle, pa.array([text]), self.model.device) if reads else None
        return self.model.question(self.corpus, text, tokens, sentences)

    def search(
        self,
        lists: Lists,
        stages: list[CandidateSource],
        excluded: Ragged,
        k: int,
        question: Question | None = None,
        quotas: Quotas | None = None,
    ) -> Ranking:
        """With a `question`, the one list's own query is passed over."""
        scorer, asked = self.scorer(True), None
        if question:
            asked = [part for part in (question.vector, question.words) if part is not None]
            scorer = scorer._replace(query=lambda _, articles: question.score(articles, True))

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            own = lists.take(rows)
            candidates = propose(stages, own, max(self.pool, depth), scorer.dislike, left_out, asked)
            return recommend(scorer, own, candidates, depth)

        found = fill_lists(best, k, excluded, len(self.ids), quotas, None)
        # A further search may bring an article that outscores those of the first.
        return found if quotas is None else rank(found.items, found.scores, k)

    def rank(
        self,
        lists: Lists,
        allowed: Allowed,
        excluded: Ragged,
        k: int,
        question: Question | None = None,
        quotas: Quotas | None = None,
    ) -> Ranking:
        """The lists' own articles."""
        scorer, candidates = self.scorer(False), eligible(lists.articles, allowed, excluded)
        if question:
            scorer = scorer._replace(query=lambda _, articles: question.score(articles, False))
        if quotas is None:
            return recommend(scorer, lists, candidates, k)
        scored = recommend(scorer, lists, candidates, len(self.ids))

        def best(rows: np.ndarray, depth: int, left_out: Ragged) -> Ranking:
            items, scores = scored.take(rows)
            kept = ~left_out.contains(items.owners, items.values)
            return rank(items.where(kept), scores[kept], depth)

        return fill_lists(best, k, excluded, len(self.ids), quotas, None)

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
