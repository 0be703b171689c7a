"""One vector for each article, from which FAISS proposes candidates. The paper has no such stage."""

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.data.ragged import Ragged

_RIDGE = 0.05  # of the mean variance; it keeps directions that hold only noise from being blown up


def whitened(words: Tensor, documents: Tensor) -> Tensor:
    """Unit word vectors with the corpus's dominant directions scaled down, so that narrow topics count."""
    units, shares = F.normalize(words.detach().cpu()).double(), (documents / documents.sum()).cpu().double()
    units -= shares @ units
    variances, axes = torch.linalg.eigh(units.T @ (shares[:, None] * units))
    return F.normalize(
        units @ axes * (variances + _RIDGE * variances.mean() + 1e-12).rsqrt() @ axes.T
    ).float()


def bag_of_vectors(tokens: Ragged, words: np.ndarray, idf: np.ndarray) -> np.ndarray:
    """Unit sums of word vectors, weighted by (1 + log count) x the root of IDF; zero for an empty article."""
    ones = np.ones(len(tokens.values), np.float32)
    counts = scipy.sparse.csr_array((ones, (tokens.owners, tokens.values)), shape=(len(tokens), len(words)))
    counts.data = (1 + np.log(counts.data)) * np.sqrt(idf)[counts.indices]
    return F.normalize(torch.from_numpy(counts @ words)).numpy()
