"""Sparse matrices as the tensors of a saved model."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor


def as_arrays(name: str, matrix: csr_array) -> dict[str, np.ndarray]:
    arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": matrix.shape}
    return {f"{name}_{part}": np.require(array, requirements=("C", "W")) for part, array in arrays.items()}


def as_tensors(name: str, matrix: csr_array) -> dict[str, Tensor]:
    """They share the matrix's memory."""
    return {key: torch.from_numpy(array) for key, array in as_arrays(name, matrix).items()}


def as_matrix(stored: Callable[[str], np.ndarray], name: str) -> csr_array:
    *arrays, shape = (stored(f"{name}_{part}") for part in ("data", "indices", "indptr", "shape"))
    return csr_array(tuple(arrays), shape=tuple(shape))
