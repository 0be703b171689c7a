"""Word vectors made ready for matching, and an article's vector from them for FAISS to propose candidates."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.parallel.row_blocks import dense_rows, rows_in
from dist_rec.parallel.world import World

_RIDGE = 0.05  # of the mean variance; it keeps directions that hold only noise from being blown up


def idf(documents: Tensor, articles: int) -> Tensor:
    return torch.log(articles / documents.clamp(min=1)).clamp(min=0)


def centred(words: Tensor, documents: Tensor) -> Tensor:
    """Unit vectors less their common direction, which otherwise makes every cosine high. Padding stays 0."""
    units = F.normalize(words)
    return F.normalize(units - (documents / documents.sum()) @ units) * (documents > 0)[:, None]


def whitened(words: Tensor, documents: Tensor) -> Tensor:
    """Unit word vectors with the corpus's dominant directions scaled down, so that narrow topics count."""
    units, shares = F.normalize(words.detach().cpu()).double(), (documents / documents.sum()).cpu().double()
    units -= shares @ units
    variances, axes = torch.linalg.eigh(units.T @ (shares[:, None] * units))
    return F.normalize(
        units @ axes * (variances + _RIDGE * variances.mean() + 1e-12).rsqrt() @ axes.T
    ).float()


def word_weights(tokens: Ragged, rarity: np.ndarray) -> csr_array:
    """Articles x words: (1 + log count) x the root of IDF."""
    counts = counts_matrix(tokens, len(rarity))
    counts.data = (1 + np.log(counts.data)) * np.sqrt(rarity[counts.indices])
    return counts


def bag_of_vectors(tokens: Ragged, words: Tensor, rarity: Tensor, world: World) -> np.ndarray:
    """Unit sums of weighted word vectors; zero for an empty article."""

    def block(rows: slice) -> np.ndarray:
        counts = word_weights(rows_in(tokens, rows), rarity.cpu().numpy())
        return F.normalize(torch.from_numpy(counts @ words.numpy())).numpy()

    return dense_rows(len(tokens), block, world)
