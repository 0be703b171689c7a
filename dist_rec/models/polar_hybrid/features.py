"""The candidates that links propose to a block of queries, and what the re-ranker sees of each candidate."""

import numpy as np
from scipy.sparse import csr_array, eye_array

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of
from dist_rec.kernels.pair_products import sparse_products
from dist_rec.kernels.sparse_scores import listed_products
from dist_rec.models.link_votes import Voters
from dist_rec.models.polar_hybrid.columns import CatalogueFeatures
from dist_rec.models.polar_hybrid.neighbours import neighbours_among
from dist_rec.models.polar_hybrid.representations import Representations
from dist_rec.search.ranking import Mask

_SHARPNESS = (1, 3)  # powers of a neighbour's lead, for a wide and a narrow vote
_RECENCY = 2  # halvings of a link's weight for each standard deviation of its article's age
_PROPOSED = 100
_PROPOSED_NEW = 30
_SECOND_HOP = 50  # the articles with most votes, whose own links are scored


class ArticleFeatures:
    """What the re-ranker knows of each article, whatever the query."""

    def __init__(self, articles: Representations, columns: CatalogueFeatures) -> None:
        self.articles = articles
        self.columns = columns
        count = len(articles.tokens)
        empty = csr_array((count, count), dtype=np.float32)
        links = articles.tables.links if articles.tables else empty
        linked = articles.tables.linked if articles.tables else empty
        links_in = links.sum(0)
        links_out = links.sum(1)
        self.is_new = links_in + links_out == 0
        self.freshness = 0.5 ** (_RECENCY * columns.ages)
        linked_share = 1 / linked.sum(1).clip(min=1)
        self.links = rows_of(links)
        self.linked = rows_of(linked)
        self.second_hops = (self.links, links_out.clip(min=1) ** -0.5), (self.linked, linked_share)
        self.self_links = rows_of(eye_array(count, format="csr"))
        self.citing_by_text = neighbours_among(articles, links_out > 0, by_text=True)
        self.citing_by_embedding = neighbours_among(articles, links_out > 0, by_text=False)
        self.new_by_text = neighbours_among(articles, self.is_new, by_text=True)

        cited = _relative(links_in)
        cited_lately = _relative(self.freshness @ links)
        features = [cited, cited_lately, _relative(links_out), self.is_new, links_in == 0]
        features += [linked_share * (linked @ cited_lately), np.log1p(articles.tokens.lengths)]
        features += [_mean_of_peers(values, cited, 1.0 - self.is_new) for values in columns.values]
        self.table = np.column_stack([*features, columns.numbers]).astype(np.float32)


def _relative(counts: np.ndarray) -> np.ndarray:
    """Return logs that mean the same in a larger graph, such as that of a refit."""
    return np.log1p(10 * counts * np.count_nonzero(counts) / max(counts.sum(), 1e-30))


def _mean_of_peers(values: csr_array, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return how the other articles of the same authors or category do, or 0 if there is no such peer."""
    own = values.power(2).sum(1)
    centred = (scores - np.average(scores, weights=counts + 1e-9)) * counts
    sums, weights = (values @ (column @ values) - own * column for column in (centred, counts))
    return sums / (weights + 1)


class QueryFeatures:
    """The neighbours of the numbered rows of `queries`, which are the corpus itself or a text."""

    def __init__(self, corpus: ArticleFeatures, queries: Representations, numbers: np.ndarray) -> None:
        self.corpus = corpus
        self.numbers = numbers
        self.is_text = queries is not corpus.articles
        by_text = corpus.citing_by_text.nearest(queries, numbers)
        by_embedding = corpus.citing_by_embedding.nearest(queries, numbers)
        self.nearest_new = corpus.new_by_text.nearest(queries, numbers)
        self.voters = [
            voters.normalised(power, corpus.freshness if power == 1 else None)
            for voters in (by_text, by_embedding)
            for power in _SHARPNESS
        ]
        self.all_voters = Voters.mean(self.voters)

    def proposals(self, rows: np.ndarray, allowed: Mask, excluded: Ragged) -> list[Ragged]:
        """Return the articles with most votes, and the nearest of those that have no link."""
        voted = self.all_voters.take(rows).most_voted(self.corpus.links, _PROPOSED, allowed, excluded)
        new = self.nearest_new.take(rows).most_voted(self.corpus.self_links, _PROPOSED_NEW, allowed, excluded)
        return [voted.items, new.items]

    def features(self, candidates: Ragged) -> np.ndarray:
        """Return a row for each candidate. None depends on the other candidates."""
        corpus = self.corpus
        owners = candidates.owners
        articles = candidates.values
        queries = self.numbers[owners]
        nothing = np.zeros(len(articles), np.float32)
        columns = [np.arcsinh(50 * voters.votes(corpus.links, candidates)) for voters in self.voters]
        most_voted = self._most_voted()
        for links, factors in corpus.second_hops:
            shared = sparse_products(most_voted, links, len(corpus.table))(owners, articles)
            columns.append(np.arcsinh(10 * factors[articles] * shared))
        if corpus.articles.groups is not None:
            groups = corpus.articles.rows["groups"]
            width = corpus.articles.groups.shape[1]
            columns.append(np.sqrt(listed_products(most_voted, groups, width, groups, candidates)))
        for values, width in corpus.columns.rows:
            with_query = (
                nothing if self.is_text else sparse_products(values, values, width)(queries, articles)
            )
            with_neighbours = listed_products(self.voters[0].rows, values, width, values, candidates)
            columns += [np.sqrt(with_query), np.sqrt(with_neighbours)]
        itself = Voters(self.numbers[:, None].astype(np.int32), np.ones((len(self.numbers), 1), np.float32))
        columns.append(nothing if self.is_text else itself.votes(corpus.linked, candidates))
        columns.append(self._time_distances(queries, articles))
        return np.concatenate([np.array(columns, np.float32).T, corpus.table[articles]], axis=1)

    def _most_voted(self) -> Rows:
        nothing = Ragged.empty(len(self.numbers))
        articles, votes = self.all_voters.most_voted(self.corpus.links, _SECOND_HOP, None, nothing)
        return articles.offsets, articles.values, votes

    def _time_distances(self, queries: np.ndarray, articles: np.ndarray) -> np.ndarray:
        """Both directions count alike. A text is one step newer than the newest article."""
        ages = self.corpus.columns.ages
        step = self.corpus.columns.step
        distances = np.abs(ages[articles] - (-step if self.is_text else ages[queries]))
        return np.arcsinh(5 * np.maximum(distances, step))
