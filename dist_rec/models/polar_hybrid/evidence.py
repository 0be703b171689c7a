"""The candidates that links propose to a block of queries, and what the re-ranker sees of each candidate."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of, scaled_rows, strongest
from dist_rec.kernels.pair_products import sparse_products
from dist_rec.kernels.sparse_scores import listed_products
from dist_rec.models.polar_hybrid.columns import Columns
from dist_rec.models.polar_hybrid.views import Views, all_cosines
from dist_rec.nn import link_votes

_NEIGHBOURS = 100
_SHARPNESS = (1, 3)  # powers of a neighbour's lead, for a wide and a narrow vote
_RECENCY = 2  # halvings of a link's weight for each standard deviation of its article's age
_PROPOSED, _PROPOSED_NEW = 100, 30
_SECOND_HOP = 50  # the articles with most votes, whose own ties are scored


class ArticleFacts:
    """What the re-ranker knows of each article, whatever the query."""

    def __init__(self, known: Views, columns: Columns) -> None:
        self.known = known
        self.columns = columns
        count, tables = len(known.tokens), known.tables
        empty = csr_array((count, count), dtype=np.float32)
        self.links = empty if tables is None or tables.links is None else tables.links
        self.linked = empty if tables is None else tables.linked
        self.citing = np.flatnonzero(np.diff(self.links.indptr))
        self.cited = self.links.sum(0)
        self.is_new = self.cited + self.links.sum(1) == 0
        self.new = np.flatnonzero(self.is_new)
        self.freshness = 0.5 ** (_RECENCY * columns.ages)

    @cached_property
    def link_rows(self) -> Rows:
        return rows_of(scaled_rows(self.links, self.links.sum(1).clip(min=1) ** -0.5))

    @cached_property
    def mean_of_linked(self) -> csr_array:
        return scaled_rows(self.linked, 1 / self.linked.sum(1).clip(min=1))

    @cached_property
    def linked_rows(self) -> Rows:
        return rows_of(self.mean_of_linked)

    @cached_property
    def table(self) -> np.ndarray:
        """[articles, facts]."""
        cited, citing = _relative(self.cited), _relative(self.links.sum(1))
        lately = _relative(self.freshness @ self.links)
        facts = [cited, lately, citing, self.is_new, self.cited == 0, self.mean_of_linked @ lately]
        facts.append(np.log1p(self.known.tokens.lengths))
        facts += [_mean_of_peers(values, cited, 1.0 - self.is_new) for values in self.columns.values]
        return np.column_stack([*facts, self.columns.numbers]).astype(np.float32)


def _relative(counts: np.ndarray) -> np.ndarray:
    """Logs that mean the same in a larger graph, such as that of a refit."""
    return np.log1p(10 * counts * np.count_nonzero(counts) / max(counts.sum(), 1e-30))


def _mean_of_peers(values: csr_array, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How the other articles of the same authors or category do. It is 0 for one that has no such peer."""
    own = values.power(2).sum(1)
    centred = (scores - np.average(scores, weights=counts + 1e-9)) * counts
    sums, weights = (values @ (column @ values) - own * column for column in (centred, counts))
    return sums / (weights + 1)


class QueryEvidence:
    """`queries` are rows of `asked`, which is the corpus itself or a text."""

    def __init__(self, facts: ArticleFacts, asked: Views, queries: np.ndarray) -> None:
        self.facts = facts
        self.asked = asked
        self.queries = queries
        self.is_text = asked is not facts.known
        by_text, by_links, newest, known = [], [], [], facts.known
        for some in link_votes.query_blocks(queries, len(known.tokens)):
            scores = self._without_itself(some, known.by_text(asked, some))
            by_text.append(link_votes.nearest(scores, facts.citing, _NEIGHBOURS))
            newest.append(link_votes.nearest(scores, facts.new, _NEIGHBOURS))
            scores = self._without_itself(some, all_cosines(asked.embedding[some], known.embedding))
            by_links.append(link_votes.nearest(scores, facts.citing, _NEIGHBOURS))
        self.newest = vstack(newest, "csr")
        self.voters = [
            link_votes.voters(vstack(margins, "csr"), power, facts.freshness if power == 1 else None)
            for margins in (by_text, by_links)
            for power in _SHARPNESS
        ]
        self.votes = [voters @ facts.links for voters in self.voters]
        self.all_votes = sum(self.votes[1:], self.votes[0]) / len(self.votes)

    def _without_itself(self, some: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if not self.is_text:
            scores[np.arange(len(some)), some] = 0
        return scores

    def proposals(self, rows: np.ndarray, is_allowed: np.ndarray | None, excluded: Ragged) -> Ragged:
        """The articles with most votes, and the nearest of those that have no link."""
        voted = link_votes.best_of(self.all_votes[rows], _PROPOSED, is_allowed, excluded)
        return voted.union(link_votes.best_of(self.newest[rows], _PROPOSED_NEW, is_allowed, excluded))

    def features(self, candidates: Ragged) -> np.ndarray:
        """A row for each candidate. None depends on the other candidates."""
        facts, owners, articles = self.facts, candidates.owners, candidates.values
        known, count, queries = facts.known, len(facts.cited), self.queries[owners]
        columns = [np.arcsinh(50 * link_votes.at(votes, candidates)) for votes in self.votes]
        leading = rows_of(strongest(self.all_votes, _SECOND_HOP))
        for ties in facts.link_rows, facts.linked_rows:
            columns.append(np.arcsinh(10 * sparse_products(leading, ties, count)(owners, articles)))
        if known.groups is not None:
            groups, width = known.rows["groups"], known.groups.shape[1]
            columns.append(np.sqrt(listed_products(leading, groups, width, groups, candidates)))
        for values, width in facts.columns.rows:
            shared = (
                0 * articles if self.is_text else sparse_products(values, values, width)(queries, articles)
            )
            of_neighbours = listed_products(rows_of(self.voters[0]), values, width, values, candidates)
            columns += [np.sqrt(shared), np.sqrt(of_neighbours)]
        columns.append(
            0 * articles if self.is_text else link_votes.at(facts.linked[self.queries], candidates)
        )
        columns.append(self._distances(queries, articles))
        return np.column_stack([*columns, facts.table[articles]]).astype(np.float32)

    def _distances(self, queries: np.ndarray, articles: np.ndarray) -> np.ndarray:
        """In time, in either direction. A text is one step newer than the newest article."""
        ages, step = self.facts.columns.ages, self.facts.columns.step
        distances = np.abs(ages[articles] - (-step if self.is_text else ages[queries]))
        return np.arcsinh(5 * distances.clip(min=step))
