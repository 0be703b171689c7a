"""The scores of listed items, split by the parts of the vectors."""

import torch
from torch import Tensor

from dist_rec.kernels.compiled import HAS_NUMBA

_FEWEST_COMPILED = 256  # queries; fewer do not repay loading the kernel


def part_scores(queries: Tensor, items: Tensor, listed: Tensor, widths: list[int]) -> Tensor:
    """[queries, listed, parts]. A negative entry of `listed` is padding, and gets 0."""
    if queries.is_cpu and HAS_NUMBA and len(queries) >= _FEWEST_COMPILED:
        from dist_rec.kernels.top_k import part_scores_on_cpu

        return part_scores_on_cpu(queries, items, listed, widths)
    of_part = torch.block_diag(*(queries.new_ones(width, 1) for width in widths))
    step = 2 if queries.is_cpu else 256  # on a CPU, the listed items' rows should stay in cache
    blocks = zip(queries.split(step), listed.clamp(min=0).split(step), strict=True)
    scores = [torch.embedding(items, some) @ (block[:, :, None] * of_part) for block, some in blocks]
    return torch.cat(scores) * (listed >= 0)[:, :, None]
