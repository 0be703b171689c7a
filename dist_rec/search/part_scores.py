"""The scores of listed items, split by the parts of the vectors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import Values, copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import HAS_NUMBA

_BLOCK_CELLS = 2**27  # of the listed items' vectors


def part_scores(queries: Tensor, items: Tensor, listed: Tensor, widths: list[int]) -> Tensor:
    """Return [queries, listed, parts]. A negative entry of `listed` is padding, and gets 0.

    The items may be bfloat16.
    """
    if queries.is_cpu and items.dtype == torch.bfloat16:
        from dist_rec.kernels.sign_scan import listed_products

        arrays = [
            tensor.contiguous().numpy()
            for tensor in (queries.detach(), items.view(torch.int16), listed.int())
        ]
        return torch.from_numpy(listed_products(*arrays, np.cumsum([0, *widths])))
    if queries.is_cpu and HAS_NUMBA:
        from dist_rec.kernels.top_k import part_products

        arrays = [
            tensor.detach().contiguous().numpy() for tensor in (queries, items, listed.long().flatten())
        ]
        offsets = np.arange(len(listed) + 1) * listed.shape[1]
        scores = part_products(*arrays, offsets, np.cumsum([0, *widths]))
        return torch.from_numpy(scores).view(*listed.shape, len(widths))
    of_part = torch.block_diag(*(queries.new_ones(width, 1) for width in widths))
    step = max(1, _BLOCK_CELLS // max(1, listed.shape[1] * items.shape[1]))
    blocks = zip(queries.split(step), listed.clamp(min=0).split(step), strict=True)
    parts = [torch.embedding(items, some).float() @ (block[:, :, None] * of_part) for block, some in blocks]
    return torch.cat(parts) * (listed >= 0)[:, :, None]


def of_lists(
    scores_of: Callable[[Tensor, Tensor], Tensor], queries: np.ndarray, lists: Ragged, device: torch.device
) -> Values:
    """Return [listed items, parts] from `scores_of(queries, padded lists)`. A GPU keeps them."""
    sent, items, lengths = copy_to_device(device, queries, lists.values, lists.lengths)
    owners = torch.repeat_interleave(lengths.long(), output_size=len(items))
    places = torch.arange(len(items), device=device) - (lengths.cumsum(0) - lengths)[owners]
    listed = owners.new_full((len(lists), int(lists.lengths.max(initial=0))), -1)
    listed[owners, places] = items.long()
    scores = scores_of(sent, listed)[owners, places]
    return scores.numpy() if scores.is_cpu else scores
