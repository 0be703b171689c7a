"""The leading eigenvectors of a sparse matrix's Gram matrix, on a device and over several ranks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.devices import copy_to_device
from dist_rec.parallel.partition import Partition

_SPARE, _PASSES = 32, 3  # of the randomised method (Halko, Martinsson and Tropp, 2011)
_SLAB_CELLS = 2**25  # a few columns are multiplied at a time, so that no temporary is as large as the result
_SHIFT = 1e-10  # keeps the Gram matrix of dependent columns positive definite
_LEAST_SINE = 1e-4  # columns nearer than this to dependence need a second Cholesky QR
_LEAST_SHARE = 1e-5  # of the largest eigenvalue; a smaller one is rounding error


class SparseRows(NamedTuple):
    """A CSR matrix whose products are `embedding_bag`s, which are fast on every device."""

    columns: Tensor
    values: Tensor
    offsets: Tensor
    width: int

    @classmethod
    def of(cls, matrix: csr_array, device: torch.device) -> "SparseRows":
        columns, values, offsets = copy_to_device(device, matrix.indices, matrix.data, matrix.indptr)
        return cls(columns, values, offsets, matrix.shape[1])

    @property
    def height(self) -> int:
        return len(self.offsets) - 1

    @property
    def rows(self) -> Tensor:
        """Each value's row."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))

    def row_sums(self) -> Tensor:
        return self.values.new_zeros(self.height).index_add_(0, self.rows, self.values)

    def column_sums(self) -> Tensor:
        return self.values.new_zeros(self.width).index_add_(0, self.columns, self.values)

    def times(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, dense, self.offsets[:-1], mode="sum", per_sample_weights=self.values
        )

    def transposed(self) -> "SparseRows":
        columns, order = self.columns.sort(stable=True)
        every = torch.arange(self.width + 1, dtype=columns.dtype, device=columns.device)
        offsets = torch.searchsorted(columns, every).to(self.offsets.dtype)
        return SparseRows(self.rows[order], self.values[order], offsets, self.height)


def leading_axes(matrix: SparseRows, count: int, partition: Partition | None = None) -> tuple[Tensor, Tensor]:
    """The `count` largest eigenvalues of `matrix.T @ matrix` and their vectors. Both are 0 beyond its rank.

    Each rank brings some rows of the matrix, and gets its own `partition` of the vectors' entries.
    """
    partition = partition or Partition(matrix.width)
    device = matrix.values.device
    transposed = matrix.transposed()
    width = min(matrix.width, count + _SPARE)
    columns = slabs(width, max(matrix.height, matrix.width), partition, device)

    def gram_times(slab: Tensor) -> Tensor:
        whole = partition.joined(slab.contiguous())
        return partition.total(transposed.times(matrix.times(whole)))[partition.own]

    basis = partition.random_rows(width, 0).to(device)
    for _ in range(_PASSES):
        for slab in columns:
            basis[:, slab] = gram_times(basis[:, slab])
        if _orthonormalise(basis, partition) < _LEAST_SINE:
            _orthonormalise(basis, partition)
    projected = torch.cat([basis.T @ gram_times(basis[:, slab]) for slab in columns], dim=1)
    values, rotation = _ritz_pairs(partition.total(projected), partition.total(basis.T @ basis), count)
    # Machines may round differently, and all must rotate alike.
    values, rotation = partition.from_first(values), partition.from_first(rotation)
    if count > basis.shape[1]:
        return values, basis @ rotation
    for rows in partition.own_blocks():
        basis[rows, :count] = basis[rows] @ rotation
    return values, basis[:, :count]


def slabs(width: int, height: int, partition: Partition, device: torch.device) -> list[slice]:
    """Cut the columns of a matrix into ranges that are small enough to copy, alike on every rank."""
    highest = int(partition.largest(torch.full((1,), height, device=device)))
    step = max(8, _SLAB_CELLS // highest)
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]


def _orthonormalise(basis: Tensor, partition: Partition) -> float:
    """Cholesky QR, which works in place and needs only a small sum over the ranks.

    Returns the least sine of a column's angle to those before it.
    """
    gram = basis.new_zeros(basis.shape[1], basis.shape[1], dtype=torch.float64)
    for rows in partition.own_blocks():
        block = basis[rows].double()
        gram.addmm_(block.T, block)
    partition.total(gram)
    gram.diagonal().mul_(1 + _SHIFT).add_(1e-30)
    upper = partition.from_first(torch.linalg.cholesky(gram).T.float())
    for rows in partition.own_blocks():
        basis[rows] = torch.linalg.solve_triangular(upper, basis[rows], upper=True, left=False)
    return (upper.diagonal() / torch.linalg.vector_norm(upper, dim=0)).min().item()


def _ritz_pairs(projected: Tensor, overlaps: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Solves `projected @ x = value * overlaps @ x`, since dependent columns leave a basis imperfect."""
    lengths, directions = torch.linalg.eigh(overlaps.double())
    whitening = directions * torch.where(lengths > 1e-3, lengths, torch.inf).rsqrt()
    values, rotation = torch.linalg.eigh(whitening.T @ projected.double() @ whitening)
    values, rotation = values.flip(0)[:count].float(), (whitening @ rotation.flip(1)[:, :count]).float()
    # Rounding would otherwise choose the signs, and so differ with the number of ranks.
    rotation = rotation * rotation.gather(0, rotation.abs().argmax(0, keepdim=True)).sign()
    real, missing = values > _LEAST_SHARE * values[0], (0, count - len(values))
    return F.pad(values * real, missing), F.pad(rotation * real, missing)
