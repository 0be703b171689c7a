"""The lists of `audience`, a block of a loaded model's users at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.recommend.audience import BLOCK_USERS, Audiences, Pairs, best_users
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.query import NO_ITEMS
from dist_rec.recommend.rules import ListRules
from dist_rec.search.ranking import Ranking


def audiences_among(
    audiences: Audiences,
    engine: Engine,
    users: np.ndarray | range,
    items: np.ndarray,
    k: int,
    rules: ListRules,
    excluded: Mapping[int, np.ndarray],
) -> Ranking:
    """Return each item's `k` best of the `users`, who are in the model's order."""

    def pairs() -> Iterator[Pairs]:
        for start in range(0, len(users), BLOCK_USERS):
            block = np.asarray(users[start : start + BLOCK_USERS])
            barred = Ragged.empty(len(block))
            if excluded:
                barred = Ragged.from_arrays([excluded.get(user, NO_ITEMS) for user in block.tolist()])
            yield from audiences.pairs(engine.over(block), np.arange(len(block)), items, k, rules, barred)

    return best_users(pairs(), len(items), k)
