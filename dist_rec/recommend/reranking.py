"""A search in two stages: the vectors and a model's other evidence propose, and its re-ranker orders."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import vector_matrix
from dist_rec.models.item_scoring import Reranked
from dist_rec.nn.reranker import Evidence
from dist_rec.recommend.user_search import UserSearch
from dist_rec.search.filters import Allowed
from dist_rec.search.part_scores import part_scores
from dist_rec.search.ranking import Index, Ranking, without_padding
from dist_rec.search.selection import TopK, best_keys

_BLOCK_USERS = 1024
# Items with equal catalogue entries score alike but for rounding, which must not order them by the batch.
_GRAIN = 2**-14


class Candidates(NamedTuple):
    """Each list is in the order of the items' numbers. The arrays have a row for each entry."""

    items: Ragged
    scores: np.ndarray  # the vectors'
    features: np.ndarray

    @classmethod
    def of(cls, model: Reranked, evidence: Evidence, items: Ragged, parts: Tensor) -> "Candidates":
        """`parts` has the scores of the padded `items`, split by the vectors' parts."""
        scores = parts.cpu().numpy()[items.padded()[1]]
        return cls(items, scores.sum(1), model.candidate_features(evidence, items, scores))

    def best(self, model: Reranked, k: int) -> Ranking:
        listed, is_real = self.items.padded()
        if not (k and listed.size):
            return Ranking.in_order(Ragged.empty(len(listed)))
        scores = np.full(listed.shape, -np.inf, np.float32)
        scores[is_real] = np.round(model.reranked(self.scores, self.features) / _GRAIN) * _GRAIN
        places, found = TopK.of_keys(best_keys(torch.from_numpy(scores), k)).arrays()
        return without_padding(np.where(places < 0, -1, np.take_along_axis(listed, places, 1)), found)


def in_two_stages(
    model: Reranked, index: Index, vectors: np.ndarray, allowed: Allowed, last_split: str
) -> UserSearch:
    """`index` holds the `allowed` ones of the items' `vectors`. Users are read up to `last_split`."""
    items, widths = (
        torch.from_numpy(vectors),
        list(model.vector_layout(model.config, model.sizes).widths.values()),
    )
    is_allowed = None if allowed is None else np.bincount(allowed, minlength=len(items)) > 0

    def search_block(users: pa.Table, k: int, excluded: Ragged) -> Ranking:
        queries = vector_matrix(users["vector"])
        evidence = model.evidence(Histories.from_table(users).through(last_split))
        found = index.search(queries, max(k, model.pool), excluded).items
        found = found.union(evidence.proposals(is_allowed, excluded))
        parts = part_scores(torch.from_numpy(queries), items, torch.from_numpy(found.padded()[0]), widths)
        return Candidates.of(model, evidence, found, parts).best(model, k)

    def search(users: pa.Table, k: int, excluded: Ragged) -> Ranking:
        blocks = [Ranking.in_order(Ragged.empty(0))] if not len(users) else []
        for start in range(0, len(users), _BLOCK_USERS):
            block = users.slice(start, _BLOCK_USERS)
            blocks.append(search_block(block, k, excluded.take(start + np.arange(len(block)))))
        return Ranking.joined(blocks)

    return search
