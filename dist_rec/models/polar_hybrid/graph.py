"""Which articles the training rows connect."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from dist_rec.data.lists import Lists


class Graph(NamedTuple):
    links: csr_array  # queries x articles: how many lists call that pair a positive
    groups: csr_array  # 0 or 1. A row holds all that one user liked or asked about, or a list without a user

    @classmethod
    def of(cls, tables: Iterable[pa.Table], articles: int) -> "Graph":
        links, members, numbers = [], [], dict[str | int, int]()
        for table in tables:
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
        return cls(_counted(links, (articles, articles)), _counted(members, (len(numbers), articles)).sign())


def _counted(blocks: list[list[np.ndarray]], shape: tuple[int, int]) -> csr_array:
    rows, columns = (np.concatenate(part).astype(np.int32) for part in zip(*blocks, strict=True))
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)
