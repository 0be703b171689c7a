"""Sparse matrices as the tensors of a saved model."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor


def as_tensors(name: str, matrix: csr_array) -> dict[str, Tensor]:
    arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": matrix.shape}
    return {f"{name}_{part}": torch.tensor(array) for part, array in arrays.items()}


def as_matrix(stored: Callable[[str], np.ndarray], name: str) -> csr_array:
    *arrays, shape = (stored(f"{name}_{part}") for part in ("data", "indices", "indptr", "shape"))
    return csr_array(tuple(arrays), shape=tuple(shape))
