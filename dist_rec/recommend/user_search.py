"""Top-K for a block of users, however the model scores."""

from collections.abc import Callable
from functools import cache

import pyarrow as pa
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import weighted_positives
from dist_rec.data.prepared import vector_matrix
from dist_rec.models.item_scoring import HistoryModel
from dist_rec.search.filters import Allowed, among
from dist_rec.search.ranking import Index, Ranking
from dist_rec.search.score_index import ScoreIndex

UserSearch = Callable[[pa.Table, int, Ragged], Ranking]  # users, k, each user's excluded items


def by_vector(index: Index) -> UserSearch:
    return lambda users, k, excluded: index.search(vector_matrix(users["vector"]), k, excluded)


def by_history(model: HistoryModel, last_split: str, allowed: Allowed = None) -> UserSearch:
    """A user's query is their positives of the splits up to `last_split`."""
    count = model.sizes.items if allowed is None else len(allowed)

    @cache
    def allowed_on(device: torch.device) -> Tensor:
        return torch.tensor(allowed, device=device)

    def allowed_scores(positives: csr_array) -> Tensor:
        scores = model.scores(positives)
        return scores if allowed is None else scores.index_select(1, allowed_on(scores.device))

    index = among(allowed, lambda items: ScoreIndex(allowed_scores, count))

    def search(users: pa.Table, k: int, excluded: Ragged) -> Ranking:
        histories = Histories.from_table(users).through(last_split)
        return index.search(weighted_positives(histories, model.sizes), k, excluded)

    return search
