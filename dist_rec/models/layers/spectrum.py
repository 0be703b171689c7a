"""The leading eigenvectors of a sparse matrix's Gram matrix, when its rows are spread over ranks."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

_SPARE, _PASSES = 32, 3  # of the randomised method (Halko, Martinsson and Tropp, 2011)
_SLAB = 64  # columns at a time, so that no temporary is as large as the result

Total = Callable[[np.ndarray], np.ndarray]  # adds an array up over the ranks, perhaps in place


def leading_axes(rows: csr_array, rank: int, total: Total = lambda part: part) -> tuple[Tensor, Tensor]:
    """The `rank` largest eigenvalues of `rows.T @ rows` and their vectors. Both are 0 beyond its rank."""
    width = rows.shape[1]

    def gram_times(slab: Tensor) -> Tensor:
        return torch.from_numpy(total(rows.T @ (rows @ slab.contiguous().numpy()))).float()

    basis = torch.randn(width, min(width, rank + _SPARE), generator=torch.Generator().manual_seed(0))
    for _ in range(_PASSES):
        for slab in basis.split(_SLAB, dim=1):
            slab.copy_(gram_times(slab))
        basis = torch.linalg.qr(basis).Q
    small = torch.cat([basis.T @ gram_times(slab) for slab in basis.split(_SLAB, dim=1)], dim=1)
    values, rotation = torch.linalg.eigh(small.double())
    values, rotation = values.flip(0)[:rank].float(), rotation.flip(1)[:, :rank].float()
    real, missing = values > 1e-5 * values[0], (0, rank - len(values))
    pad = torch.nn.functional.pad
    return pad(values * real, missing), basis @ pad(rotation * real, missing)
