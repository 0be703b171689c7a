"""The second stage of a search: a model adds candidates to those of its vectors, and re-ranks them all."""

import threading

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import Values, has_room
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.item_scoring import FEWEST_ON_DEVICE, Reranked
from dist_rec.nn.reranker import Candidates
from dist_rec.search.part_scores import of_lists, part_scores
from dist_rec.search.ranking import Ranking
from dist_rec.search.selection import best_listed

_BLOCK_USERS = 256
_MOST_ON_DEVICE = 4096  # users in a block on a GPU
_DEVICE_BLOCK_ITEMS = 2**21  # that the first stage has found for them
# Items with equal catalogue entries score alike but for rounding, which must not order them by the batch.
_GRAIN = 2**-14


class SecondStage:
    """It holds a copy of the re-ranker's present weights. Threads may share it.

    A few users are ranked on the host, where that is quickest, and many on the model's GPU.
    """

    def __init__(self, model: Reranked) -> None:
        from dist_rec.kernels.top_k import part_products  # it loads Numba

        self.pool = model.pool
        self.candidates = model.candidate_generator()
        self._reranker = model.reranker.folded()
        self._part_bounds = np.cumsum([0, *model.vector_layout(model.config, model.sizes).widths.values()])
        self._part_products = part_products
        self._device = model.device
        self._copied: tuple[np.ndarray, Tensor | None] | None = None  # item vectors, and their copy on a GPU
        self._copying = threading.Lock()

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
        if len(queries) > _BLOCK_USERS and len(queries) > (most := self._block_users(found)):
            blocks = []
            for rows in np.array_split(np.arange(len(queries)), -(-len(queries) // most)):
                block = users.take(rows), queries[rows], item_vectors, found.take(rows)
                blocks.append(
                    self.rank(*block, k, None if excluded is None else excluded.take(rows), is_allowed)
                )
            return Ranking.joined(blocks)

        def of_parts(items: Ragged) -> Values:
            if len(queries) >= FEWEST_ON_DEVICE and (vectors := self._on_device(item_vectors)) is not None:
                widths = np.diff(self._part_bounds).tolist()
                return of_lists(
                    lambda sent, listed: part_scores(sent, vectors, listed, widths),
                    queries,
                    items,
                    self._device,
                )
            return self._part_products(queries, item_vectors, items.values, items.offsets, self._part_bounds)

        return self.best(self.candidates(users, found, of_parts, excluded, is_allowed, k), k)

    def _block_users(self, found: Ragged) -> int:
        if self._device.type == "cpu":
            return _BLOCK_USERS
        fitting = _DEVICE_BLOCK_ITEMS // max(1, int(found.lengths.max()))
        return max(_BLOCK_USERS, min(_MOST_ON_DEVICE, fitting))

    def _on_device(self, vectors: np.ndarray) -> Tensor | None:
        """Return a copy of the item vectors on the model's GPU, if it has one with room for them."""
        if self._device.type == "cpu":
            return None
        with self._copying:
            if self._copied is None or self._copied[0] is not vectors:
                self._copied = None  # so that two are never held
                fits = has_room(self._device, vectors.nbytes)
                self._copied = vectors, torch.tensor(vectors, device=self._device) if fits else None
            return self._copied[1]

    def best(self, candidates: Candidates, k: int) -> Ranking:
        scores = self._reranker(candidates.scores, candidates.features)
        return best_listed(candidates.items, np.rint(scores / _GRAIN) * _GRAIN, k)
