"""Searching items by the catalogue alone. It ranks those of which a model knows too little."""

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.search.filters import Allowed, among
from dist_rec.search.ranking import Index
from dist_rec.search.score_index import ScoreIndex


def likeness_index(features: csr_array, allowed: Allowed) -> Index:
    """Its queries are rows like those of `features`."""

    def build(items: np.ndarray | slice) -> Index:
        by_feature = features[items].T.tocsr()
        return ScoreIndex(lambda rows: torch.from_numpy((rows @ by_feature).toarray()), by_feature.shape[1])

    return among(allowed, build)
