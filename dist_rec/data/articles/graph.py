"""Which articles the training rows connect."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.data.views import TrainingData

_COLUMNS = ["query", "user_id", "articles", "labels", "support", "support_labels"]


class Graph(NamedTuple):
    links: csr_array  # queries x articles: how many lists call that pair a positive
    groups: csr_array  # 0 or 1. A row holds all that one user liked or asked about, or a list without a user
    group_queries: np.ndarray  # of each group without a user; else -1

    @classmethod
    def of(cls, data: TrainingData) -> "Graph":
        users = [pa.array([], pa.string())]
        queries = [np.zeros(0, np.int32)]
        positives = [Ragged.empty(0)]
        members = [Ragged.empty(0)]
        splits = [split for split in data.splits if data.scorable(split)]
        for table in chain.from_iterable(data.shards(split).read(_COLUMNS) for split in splits):
            lists = Lists.from_table(table)
            users += table["user_id"].cast(pa.string()).chunks
            queries.append(lists.queries)
            positives.append(lists.articles.where(lists.labels > 0))
            liked = lists.support.where(lists.support_labels > 0)
            together = positives[-1].union(liked, Ragged.singles(lists.queries))
            members.append(together.with_values(together.values.astype(np.int32)))
        articles = data.sizes.items
        asked = np.concatenate(queries)
        user_numbers = pa.concat_arrays(users).dictionary_encode().indices.fill_null(-1).to_numpy()
        groups = pa.array(np.where(user_numbers < 0, asked, -1 - user_numbers)).dictionary_encode()
        keys = groups.dictionary.to_numpy()
        return cls(
            _counted(asked, positives, (articles, articles)),
            _counted(groups.indices.to_numpy(), members, (len(keys), articles)).sign(),
            keys.clip(min=-1).astype(int),
        )

    def without(self, is_new: np.ndarray) -> "Graph":
        """The graph as it was before the marked articles came."""
        is_old = (~is_new).astype(np.float32)
        keeps_group = np.append(is_old, np.float32(1))[self.group_queries]
        links, groups = (
            matrix.multiply(rows[:, None]).multiply(is_old).tocsr()
            for matrix, rows in ((self.links, is_old), (self.groups, keeps_group))
        )
        links.eliminate_zeros()
        groups.eliminate_zeros()
        return Graph(links, groups, self.group_queries)


def _counted(owners: np.ndarray, blocks: list[Ragged], shape: tuple[int, int]) -> csr_array:
    """Count the values of all lists, each in the row of its owner."""
    rows = owners.astype(np.int32).repeat(np.concatenate([block.lengths for block in blocks]))
    columns = np.concatenate([block.values for block in blocks], dtype=np.int32)
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)
