"""The search of `shortlist_index.py` for a model in training, whose vectors may be divided among ranks."""

from copy import copy
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from dist_rec.parallel.partition import Partition
from dist_rec.search.calibration import EXACT
from dist_rec.search.part_scores import part_scores
from dist_rec.search.selection import Exclusions, TopK
from dist_rec.search.sharded_index import ShardedIndex

if TYPE_CHECKING:
    from dist_rec.search.sign_codes import SignCodes

_LISTED_AT_ONCE = 2**20


class ShardedShortlists(ShardedIndex):
    """A rank makes the shortlists of its own queries from all the codes, and the items' owners score them.

    So the lists do not depend on the number of ranks. `vectors` are this rank's, in bfloat16.
    """

    def __init__(self, codes: "SignCodes", vectors: Tensor, partition: Partition, length: int) -> None:
        super().__init__(vectors.__getitem__, vectors.shape[1], partition)
        self.codes = codes
        self.length = length
        self._vectors = vectors

    def with_length(self, length: int) -> Self:
        index = copy(self)
        index.length = length
        return index

    def top_k(self, queries: Tensor, k: int, excluded: Exclusions) -> TopK:
        if self.length == EXACT:
            return super().top_k(queries, k, excluded)
        length = max(self.length, k)
        hidden = excluded.lists(len(queries))
        turns = 1 + max(self._partition.lengths(queries)) * length // _LISTED_AT_ONCE
        blocks = []
        for rows in np.array_split(np.arange(len(queries)), turns):
            block = queries[torch.from_numpy(rows)]
            shortlists, _ = self.codes.shortlists(block.cpu().numpy(), length, hidden.take(rows))
            listed = torch.from_numpy(shortlists).to(queries.device).long()
            scores = self.part_scores(block, listed, [queries.shape[1]])[:, :, 0]
            blocks.append(TopK.merged([TopK(listed, scores.masked_fill_(listed < 0, -torch.inf))], k))
        return TopK(*map(torch.cat, zip(*blocks, strict=True)))

    def _own_part_scores(self, queries: Tensor, listed: Tensor, widths: list[int]) -> Tensor:
        return part_scores(queries, self._vectors, listed - self._partition.own.start, widths)
