"""Nearest sessions, after STAN (Garg et al., SIGIR 2019) and VMIS-kNN (Serenade, SIGMOD 2022)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.config import option
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.recency import Clock
from dist_rec.data.views import TrainingData
from dist_rec.models.baselines.items.personal_top import (
    HALF_LIFE_HELP,
    PersonalTop,
    PersonalTopConfig,
    RecentRows,
)
from dist_rec.models.nearest_sessions import SessionSearch, WeightedLogs, index_sessions, later_groups
from dist_rec.parallel.world import World
from dist_rec.search.selection import best_listed

_SECOND_QUERY = 8  # the best items of the first search


@dataclass
class SessionKnnConfig(PersonalTopConfig):
    decay: float = option(0.7, "what a row keeps of its weight with each later step", above=0, at_most=1)
    popularity: float = option(0.01, "weight of an item's share of all recent visits", above=0)
    half_life: float = option(0.5, HALF_LIFE_HELP, above=0)
    own_weight: float = option(3.0, "weight of an own row; all neighbours' votes weigh 1", at_least=0)
    latest: float = option(0.6, "factor of own_weight for the latest step", at_least=0)
    neighbours: int = option(500, "nearest sessions", at_least=1)
    sample: int = option(300, "newest sessions of each item that can be neighbours", at_least=1)
    idf_power: float = option(1.5, "power of the rarity that a shared item counts by", at_least=0)
    vote_decay: float = option(0.75, "what a vote keeps with each step in a neighbour", above=0, at_most=1)
    backwards: float = option(0.7, "factor of a vote for an item that came before", at_least=0)
    second_hop: float = option(0.5, "weight of a second search, from the first one's best items", at_least=0)


class SessionKnn(PersonalTop):
    Config = SessionKnnConfig
    keys_of_order = (*PersonalTop.keys_of_order, "vote_decay", "backwards")

    def fit_neighbours(self, data: TrainingData, clock: Clock, recent: RecentRows) -> None:
        config = self.config
        logs = (WeightedLogs.of(users, self.weights_of(users)) for users in self.training_logs(data))
        users = range(data.sizes.all_users)
        alone = World(torch.device("cpu"))
        whole, own = index_sessions(
            logs, users, self.sizes.items, clock, config.half_life, config.sample, alone
        )
        self.keep(**whole, **own)

    def personal_scores(self, users: Histories) -> csr_array:
        config = self.config
        queries = self._search.queries(users.items, users.baskets, config.decay, config.idf_power)
        votes = self._votes(queries)
        if config.second_hop:
            best = best_listed(Ragged(votes.indices, votes.indptr), votes.data, _SECOND_QUERY)
            votes += config.second_hop * self._votes(counts_matrix(best.items, self.sizes.items, best.scores))
        return votes + config.own_weight * self.own_counts(users)

    def own_counts(self, users: Histories) -> csr_array:
        later = later_groups(users.items, users.baskets)
        decayed = np.where(later > 0, self.config.decay**later, self.config.latest)
        return counts_matrix(users.items, self.sizes.items, self.weights_of(users) * decayed)

    def _votes(self, queries: csr_array) -> csr_array:
        config = self.config
        offsets, items, shares = self._search.votes(
            queries, config.neighbours, config.vote_decay, config.backwards
        )
        return csr_array((shares, items, offsets), shape=queries.shape)

    @cached_property
    def _search(self) -> SessionSearch:
        return SessionSearch({name: buffer.numpy() for name, buffer in self.named_buffers(recurse=False)})
