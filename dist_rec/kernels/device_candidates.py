"""The twin of `candidates.generate_candidates` for a GPU, in plain torch, for a block of users at once.

Where the kernel adds into scratch, this lists every term and sorts them. Both add in the same order, so they
find the same ties. A list's items come in ascending order. The syncs do not grow with the users.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.device_sparse import KeySet, Sums, keys_of, lists_and_columns, spans, sums_of_runs
from dist_rec.core.devices import copy_to_device, copy_to_host
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows
from dist_rec.kernels.candidates import ABSENT, GIVEN, Table, Tables


class Block(NamedTuple):
    """What both twins are given of some users. `generate_candidates` describes it."""

    history: Rows
    given: Rows
    user_features: np.ndarray
    found: Ragged
    excluded: Ragged
    is_allowed: np.ndarray | None
    proposals: int


class _Entries(NamedTuple):
    """The rows of a table that each user adds up."""

    users: Tensor
    rows: Tensor
    weights: Tensor


def _read(cells: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell of these spans: the number of its span, its column and its value."""
    numbers, places = spans(starts.flatten(), lengths.flatten())
    columns, bits = cells[places].unbind(1)
    return numbers, columns, bits.view(torch.float32)


def _flattened(values: Tensor, flattens: bool) -> Tensor:
    return values.abs().sqrt_().sqrt_().copysign_(values) if flattens else values


class _Table(NamedTuple):
    spans: Tensor
    cells: Tensor
    scales: Tensor
    unit: float
    is_symmetric: bool

    @classmethod
    def of(cls, table: Table, device: torch.device) -> "_Table":
        bounds, cells, scales = (torch.tensor(array, device=device) for array in table[:3])
        return cls(bounds, cells, scales, float(table.unit), table.is_symmetric)

    def terms(self, entries: _Entries, flattens: bool = False) -> tuple[Tensor, Tensor]:
        """Return the keys and the values of the weighted rows' cells, without the scales of their columns."""
        starts, ends = self.spans[entries.rows].view(-1, 2, 2).unbind(2)
        numbers, columns, values = _read(
            self.cells, starts, (ends - starts) * (entries.weights != 0)[:, None]
        )
        places = numbers >> 1
        weights = entries.weights * _flattened(self.unit * self.scales[entries.rows], flattens)
        return keys_of(entries.users[places], columns), weights[places] * _flattened(values, flattens)


def bytes_on_device(tables: Tables) -> int:
    parts = *tables, *(part for table in tables.sparse for part in table)
    return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


class DeviceCandidates:
    """It holds a copy of the tables, and of all items' features and degrees. Threads may share it."""

    def __init__(
        self, tables: Tables, item_features: np.ndarray, degrees: np.ndarray, device: torch.device
    ) -> None:
        def copied(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=device)

        self.device = device
        self.tables = tables
        self.sparse = [_Table.of(table, device) for table in tables.sparse]
        self.attribute_bounds = copied(tables.attribute_bounds)
        self.attributes = copied(tables.attributes)
        self.is_cold = copied(tables.is_cold)
        self.trending = copied(tables.trending)
        self.item_features = copied(item_features).float()
        self.degrees = copied(degrees).float()
        rows = [table.spans[:, 1::2].sum(1) - table.spans[:, ::2].sum(1) for table in self.sparse]
        self._longest_row = max((int(lengths.max()) for lengths in rows if len(lengths)), default=0)
        self._attributes_of_item = len(tables.attributes) / len(tables.is_cold)

    def terms(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return about the most terms of users with so many rows and candidates. Each takes some 60 bytes."""
        read = rows * (len(self.tables.scores) + 1) + self.tables.hop_items
        return read * self._longest_row + (rows + candidates) * (
            len(self.tables.scores) + self._attributes_of_item
        )

    def __call__(self, block: Block, width: int) -> tuple[Ragged, Tensor]:
        """Return the candidates, and [candidates, `width`] features. The first columns are 0."""
        starts, own, own_weights = block.history
        found = block.found.where(block.found.values != ABSENT)
        lengths, items, weights, of_users, *pairs = copy_to_device(
            self.device,
            *(np.diff(starts), own, own_weights, block.user_features),
            *(found.owners, found.values, block.excluded.owners, block.excluded.values),
        )
        lengths = lengths.long()
        history = _Entries(torch.repeat_interleave(lengths, output_size=len(own)), items.long(), weights)
        scores = self._scores(history, block.given)
        ranked = scores.ranked()
        lists, scored_items = lists_and_columns(ranked.keys)
        count = len(self.tables.scores)
        users = lists // max(1, count)
        sources = lists - users * count
        offered = [keys_of(*pairs[:2])]
        if block.proposals:
            hidden = KeySet(keys_of(*pairs[2:]).sort().values)
            is_allowed = (
                None if block.is_allowed is None else torch.tensor(block.is_allowed, device=self.device)
            )

            def is_eligible(keys: Tensor) -> Tensor:
                is_shown = ~hidden.contains(keys)
                return is_shown if is_allowed is None else is_shown & is_allowed[lists_and_columns(keys)[1]]

            keys = keys_of(users, scored_items)
            may_be_listed = is_eligible(keys)
            is_proposed = ranked.best(block.proposals, may_be_listed)
            if self.tables.cold_score != ABSENT:
                is_cold = (sources == self.tables.cold_score) & self.is_cold[scored_items]
                is_proposed |= ranked.best(block.proposals, may_be_listed & is_cold)
            trending = keys_of(
                torch.arange(len(lengths), device=self.device)[:, None], self.trending
            ).flatten()
            offered.append(torch.cat([keys, trending])[torch.cat([is_proposed, is_eligible(trending)])])
        listed = torch.cat(offered).unique()
        owners, candidates = lists_and_columns(listed)

        of_scores = keys_of(
            owners[:, None] * count + torch.arange(count, device=self.device), candidates[:, None]
        )
        columns = [self.item_features[candidates], of_users[owners], self.degrees[candidates]]
        columns.append(torch.asinh(self.tables.score_scale * scores.at(of_scores)[..., 0]))
        if self.tables.first_hop != ABSENT:
            hops = ranked.best(self.tables.hop_items, sources == self.tables.first_hop).nonzero()[:, 0]
            columns += self._of_graph(
                history, _Entries(users[hops], scored_items[hops], ranked.values[hops]), listed
            )
        if self.attribute_bounds.shape[1] > 1:
            columns.append(self._affinities(history, lengths, owners, candidates))
        unset = of_users.new_zeros(len(listed), width - sum(part.shape[1] for part in columns))
        features = torch.cat([unset, *columns], dim=1)
        bounds = torch.searchsorted(owners, torch.arange(len(lengths) + 1, device=self.device))
        offsets, values = copy_to_host(bounds, candidates.int())
        return Ragged(values, offsets), features

    def _scores(self, history: _Entries, given: Rows) -> Sums:
        """Return a list for each user and score, whose number is `user * scores + score`."""
        count = len(self.tables.scores)
        keys = [history.rows[:0]]
        terms = [history.weights[:0, 0]]
        for score, (table, weighting) in enumerate(self.tables.scores.tolist()):
            if table == GIVEN:
                voted = Ragged(given[1], given[0])
                users, items, values = copy_to_device(self.device, voted.owners, voted.values, given[2])
                own = keys_of(users * count + score, items), values
            else:
                entries = _Entries(history.users * count + score, history.rows, history.weights[:, weighting])
                own = self.sparse[table].terms(entries)
            keys.append(own[0])
            terms.append(own[1])
        sums = Sums.of(torch.cat(keys), torch.cat(terms)[:, None])
        lists, items = lists_and_columns(sums.keys)
        for score, table in enumerate(self.tables.scores[:, 0].tolist()):
            if table != GIVEN and self.sparse[table].is_symmetric:
                sums.values[:, 0] *= torch.where(lists % count == score, self.sparse[table].scales[items], 1)
        return sums

    def _of_graph(self, history: _Entries, hops: _Entries, listed: Tensor) -> list[Tensor]:
        """Return the listed items' scores of the second hop, and of the overlap."""
        tables = self.tables
        graph = self.sparse[tables.scores[tables.first_hop, 0]]
        hop_keys, hop_terms = graph.terms(hops)
        keys, terms = graph.terms(history._replace(weights=history.weights[:, 0]), flattens=True)
        is_overlap = torch.arange(len(hop_keys) + len(keys), device=self.device) >= len(hop_keys)
        # Most terms are of items that are not listed, and need not be sorted.
        places, is_listed = KeySet(listed).find(torch.cat([hop_keys, keys]))
        kept = is_listed.nonzero()[:, 0]
        sums = Sums.of(2 * places[kept] + is_overlap[kept], torch.cat([hop_terms, terms])[kept, None])
        by_hop, by_overlap = (
            sums.at(torch.arange(2 * len(listed), device=self.device)).view(-1, 2).split(1, 1)
        )
        scales = graph.scales[lists_and_columns(listed)[1], None]
        return [
            torch.asinh(tables.hop_scale * by_hop * scales),
            torch.asinh(tables.score_scale * by_overlap * _flattened(scales, True)),
        ]

    def _affinities(self, history: _Entries, lengths: Tensor, owners: Tensor, candidates: Tensor) -> Tensor:
        """Return the signed root of each item's mean cosine to the user's, for each column and weighting."""
        count = self.attribute_bounds.shape[1] - 1
        weights = history.weights[:, : self.tables.weightings]

        def attributes_of(items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            bounds = self.attribute_bounds[items]
            return _read(self.attributes, bounds[:, :-1], bounds.diff())

        places, attributes, values = attributes_of(history.rows)
        rows = places // count
        profiles = Sums.of(keys_of(history.users[rows], attributes), weights[rows] * values[:, None])
        places, attributes, values = attributes_of(candidates)
        terms = values[:, None] * profiles.at(keys_of(owners[places // count], attributes))
        runs = self.attribute_bounds[candidates].diff().flatten()
        products = sums_of_runs(terms, runs).unflatten(0, (len(candidates), count))
        means = products / sums_of_runs(weights.abs(), lengths).clamp(min=1e-12)[owners, None]
        return means.abs().sqrt().copysign(means).flatten(1)
