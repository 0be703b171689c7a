"""Which articles the training rows connect."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dist_rec.data.articles.lists import Lists
from dist_rec.data.views import TrainingData


class Graph(NamedTuple):
    links: csr_array  # queries x articles: how many lists call that pair a positive
    groups: csr_array  # 0 or 1. A row holds all that one user liked or asked about, or a list without a user
    group_queries: np.ndarray  # of each group without a user; else -1

    @classmethod
    def of(cls, data: TrainingData) -> "Graph":
        nothing = [np.zeros(0, int), np.zeros(0, int)]
        links, members, numbers = [nothing], [nothing], dict[str | int, int]()
        splits = [split for split in data.splits if data.scorable(split)]
        for table in chain.from_iterable(data.shards(split).read() for split in splits):
            lists = Lists.from_table(table)
            owners = zip(table["user_id"].to_pylist(), lists.queries.tolist(), strict=True)
            keys = (query if user is None else user for user, query in owners)
            groups = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
            positives, liked = (
                lists.articles.where(lists.labels > 0),
                lists.support.where(lists.support_labels > 0),
            )
            links.append([lists.queries[positives.owners], positives.values])
            members += [[groups, lists.queries], *([groups[r.owners], r.values] for r in (positives, liked))]
        articles = data.sizes.items
        return cls(
            _counted(links, (articles, articles)),
            _counted(members, (len(numbers), articles)).sign(),
            np.array([key if isinstance(key, int) else -1 for key in numbers], int),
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


def _counted(blocks: list[list[np.ndarray]], shape: tuple[int, int]) -> csr_array:
    rows, columns = (np.concatenate(part).astype(np.int32) for part in zip(*blocks, strict=True))
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)
