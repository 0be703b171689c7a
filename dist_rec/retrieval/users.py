"""Top-K for a block of users, however the model scores."""

from collections.abc import Callable

import pyarrow as pa

from dist_rec.data.histories import Histories
from dist_rec.data.matrices import counts_matrix
from dist_rec.data.prepared import vector_matrix
from dist_rec.data.ragged import Ragged
from dist_rec.models.base import HistoryModel
from dist_rec.retrieval.filters import Allowed, among
from dist_rec.retrieval.ranking import Index, Ranking
from dist_rec.retrieval.score_index import ScoreIndex

UserSearch = Callable[[pa.Table, int, Ragged], Ranking]  # users, k, each user's excluded items


def by_vector(index: Index) -> UserSearch:
    return lambda users, k, excluded: index.search(vector_matrix(users["vector"]), k, excluded)


def by_history(model: HistoryModel, last_split: str, allowed: Allowed = None) -> UserSearch:
    """A user's query is their positives of the splits up to `last_split`."""
    count = model.sizes.items if allowed is None else len(allowed)
    index = among(allowed, lambda items: ScoreIndex(lambda users: model.scores(users)[:, items], count))

    def search(users: pa.Table, k: int, excluded: Ragged) -> Ranking:
        positives = Histories.from_table(users).through(last_split).positives
        return index.search(counts_matrix(positives, model.sizes.items), k, excluded)

    return search
