"""TIFU-KNN (Hu et al., SIGIR 2020): a user's own decayed counts, plus those of the nearest users."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.config import option
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of, scaled_rows, unit_rows
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import Clock
from dist_rec.data.views import TrainingData
from dist_rec.models.baselines.items.personal_top import (
    HALF_LIFE_HELP,
    POPULARITY_HELP,
    PersonalTop,
    PersonalTopConfig,
    RecentRows,
)

_PARTS = "offsets", "columns", "values"


@dataclass
class TifuKnnConfig(PersonalTopConfig):
    popularity: float = option(1.0, POPULARITY_HELP, above=0)
    half_life: float = option(0.05, HALF_LIFE_HELP, above=0)
    neighbours: int = option(300, "nearest users", at_least=1)
    neighbour_weight: float = option(20.0, "weight of an item's share of their recent visits", at_least=0)


class TifuKnn(PersonalTop):
    Config = TifuKnnConfig

    def fit_neighbours(self, data: TrainingData, clock: Clock, recent: RecentRows) -> None:
        counts = vstack([self.own_counts(users) for users in self.training_logs(data)], format="csr")
        buyers = np.bincount(counts.indices, minlength=self.sizes.items)
        rarity = np.log((1 + data.user_count) / buyers.clip(min=1))
        self.keep(rarity=rarity.astype(np.float32), visits=recent.visits.astype(np.float32))
        for name, matrix in ("by_item", self._unit_vectors(counts).T.tocsr()), ("recent", recent.counts):
            self.keep(
                **{f"{name}_{part}": array for part, array in zip(_PARTS, rows_of(matrix), strict=True)}
            )

    def personal_scores(self, users: Histories) -> csr_array:
        from dist_rec.kernels.sparse_scores import best_scores

        own = self.own_counts(users)
        visits = self.get_buffer("visits").numpy()
        offsets, neighbours, similarities = best_scores(
            rows_of(self._unit_vectors(own)),
            self._rows("by_item"),
            self.config.neighbours,
            np.ones(len(visits), bool),
            Ragged.empty(len(users)),
        )
        nearest = csr_array((similarities, neighbours, offsets), shape=(len(users), len(visits)))
        factors = self.config.neighbour_weight / np.maximum(nearest @ visits, 1e-30)
        return own + scaled_rows(nearest, factors) @ self._recent

    def _unit_vectors(self, counts: csr_array) -> csr_array:
        weighted = counts.copy()
        weighted.data *= self.get_buffer("rarity").numpy()[counts.indices]
        return unit_rows(weighted)

    def _rows(self, name: str) -> Rows:
        offsets, columns, values = (self.get_buffer(f"{name}_{part}").numpy() for part in _PARTS)
        return offsets, columns, values

    @cached_property
    def _recent(self) -> csr_array:
        offsets, columns, values = self._rows("recent")
        return csr_array((values, columns, offsets), shape=(len(offsets) - 1, self.sizes.items))
