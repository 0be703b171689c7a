"""Training examples for an embedding: a query, perhaps with a support set, and candidates to choose from."""

from typing import NamedTuple

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.triples import Triples


class Episodes(NamedTuple):
    triples: Triples
    candidates: np.ndarray  # the better articles, the worse ones, then drawn ones
    masked: np.ndarray  # [queries, candidates]: neither the answer nor known to be worse than it
    support: Ragged
    support_weights: np.ndarray
