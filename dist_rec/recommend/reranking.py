"""The second stage of a search: a model adds candidates to those of its vectors, and re-ranks them all."""

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.item_scoring import Reranked
from dist_rec.nn.reranker import Candidates
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import best_listed

_BLOCK_USERS = 256
# Items with equal catalogue entries score alike but for rounding, which must not order them by the batch.
_GRAIN = 2**-14


class SecondStage:
    """It works on NumPy arrays, and holds a copy of the re-ranker's present weights. Threads may share it."""

    def __init__(self, model: Reranked) -> None:
        from dist_rec.kernels.top_k import part_products  # it loads Numba

        self.pool = model.pool
        self.candidates = model.candidate_generator()
        self._reranker = model.reranker.folded()
        self._part_bounds = np.cumsum([0, *model.vector_layout(model.config, model.sizes).widths.values()])
        self._part_products = part_products

    def rank(
        self,
        users: Histories,
        queries: np.ndarray,
        item_vectors: np.ndarray,
        found: Ragged,
        k: int,
        excluded: Ragged | None,
        is_allowed: np.ndarray | None = None,
    ) -> Ranking:
        """Return each user's `k` best items. `found` is the first stage's `max(k, pool)` best.

        Without `excluded`, it orders just those.
        """
        if len(queries) > _BLOCK_USERS:
            blocks = []
            for rows in np.array_split(np.arange(len(queries)), -(-len(queries) // _BLOCK_USERS)):
                block = users.take(rows), queries[rows], item_vectors, found.take(rows)
                blocks.append(
                    self.rank(*block, k, None if excluded is None else excluded.take(rows), is_allowed)
                )
            return Ranking.joined(blocks)

        def part_scores(items: Ragged) -> np.ndarray:
            return self._part_products(queries, item_vectors, items.values, items.offsets, self._part_bounds)

        return self.best(self.candidates(users, found, part_scores, excluded, is_allowed, k), k)

    def best(self, candidates: Candidates, k: int) -> Ranking:
        scores = self._reranker(candidates.scores, candidates.features)
        return best_listed(candidates.items, np.rint(scores / _GRAIN) * _GRAIN, k)
