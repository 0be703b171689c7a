"""The second stage's candidates for a block of users, and the features of each."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array

from dist_rec.core.devices import Values, has_room, use_device
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import Rows, rows_of
from dist_rec.data.interactions.histories import Histories
from dist_rec.kernels.candidates import (
    ABSENT,
    GIVEN,
    WEIGHTINGS,
    Lists,
    Scratch,
    Table,
    Tables,
    copy_features,
    generate_candidates,
)
from dist_rec.kernels.device_candidates import Block, DeviceCandidates, bytes_on_device
from dist_rec.models.item_scoring import FEWEST_ON_DEVICE, PartScores, without_each
from dist_rec.models.tafa_next.count_table import NO_TABLE, CountTable
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.leave_one_out import sums_without, write_sums_without
from dist_rec.models.tafa_next.network import TwoTowerNetwork
from dist_rec.models.tafa_next.rows import as_read, distinct_copies, latest_rows
from dist_rec.nn.reranker import Candidates, beside, on_host

_TABLES = "transitions", "cooccurrence", "likeness", "successors", "predecessors"
_NO_SCORES = rows_of(csr_array((0, 0)))
_NO_MASK = np.zeros(0, bool)
_LONGEST_GAP = 1e12  # seconds
_BLOCK_TERMS = 2**25  # about 2 GB of a GPU's memory
_MOST_THREADS = 4

Generate = Callable[[Block, int], tuple[Ragged, Values]]  # either twin


class SparseCandidates:
    """A `CandidateGenerator`. The features are, in order: the scores of the vectors' parts, the profile's
    lift, the item's own, the user's own, the item's degrees, the sparse scores, and the affinity by each
    column of the catalogue.
    """

    def __init__(self, model: TwoTowerNetwork, store: FeatureStore) -> None:
        self.spec = spec = model.feature_spec
        self.store = store
        self.constants = store.constants
        self.time_marks = store.time_marks
        self.row_weights = model.input_weights
        self.parts = len(model.parts)
        self.width = self.parts + spec.width
        self.popularity = model.statistics.on_host("popularity")
        self.lifts = store.lifts if spec.profiles else None
        self.items = store.items
        self.first_of_item = self.parts + spec.habit_width + spec.profiles  # the column
        self.tables = _kernel_tables(spec, store)
        self.most_proposed = self.constants.proposals * (len(spec.scores) + 1) + len(self.tables.trending)
        self.threads = threading.local()
        self.device = model.device
        self.on_devices = store.on_devices

    def __call__(
        self,
        users: Histories,
        found: Ragged,
        part_scores: PartScores,
        excluded: Ragged | None = None,
        is_allowed: np.ndarray | None = None,
        k: int = 0,
    ) -> Candidates:
        listed, _, features = self.by_counts(users, found, excluded, is_allowed, k)
        scores = part_scores(listed)
        self.write_parts(listed, scores, features)
        return Candidates(listed, on_host(scores.sum(1)), features)

    def candidates_without(
        self, user: Histories, rows: np.ndarray, item: int, parts: np.ndarray
    ) -> Candidates:
        """Only the latest rows are read for each copy of the user. A log's habits need all its rows."""
        user = replace(user, tokens=None, sentences=None)
        items = user.items.values
        if self.spec.repeats:
            return self._of_copies(user, items[rows], item, parts)
        is_read = latest_rows(user, self.spec, self.constants.recent_rows)
        short = user.where(is_read | (items == item))  # a profile's lift asks whether the user has the item
        distinct, copies = distinct_copies(short, items[rows])
        features = self._of_copies(short, distinct, item, parts).features[copies]
        listed = Ragged.singles(np.full(len(parts), item))
        self.write_parts(listed, parts, features)
        lengths = sums_without(np.ones(len(items)), rows)
        features[:, self.first_of_item + self.items.width] = np.log1p(lengths)
        write_sums_without(self.store, items, self.row_weights(user), rows, item, features)
        return Candidates(listed, parts.sum(1), features)

    def _of_copies(self, user: Histories, lacking: np.ndarray, item: int, parts: np.ndarray) -> Candidates:
        """Return the item as a candidate of each user of `without_each`. Each has a row of `parts`."""
        blocks = []
        start = 0
        for users in without_each(user, lacking):
            own = parts[start : start + len(users)]
            blocks.append(self._as_candidate(users, item, own))
            start += len(users)
        listed, scores, features = zip(*blocks, strict=True)
        return Candidates(
            Ragged.joined(listed), np.concatenate(scores), np.concatenate(list(map(on_host, features)))
        )

    def _as_candidate(self, users: Histories, item: int, parts: np.ndarray) -> Candidates:
        return self(users, Ragged.singles(np.full(len(users), item)), lambda _: parts)

    def write_parts(self, listed: Ragged, scores: Values, features: Values) -> None:
        features[:, : self.parts] = beside(features, scores)
        # The re-ranker reads popularity without its weight, so that `popularity=` only adds to the score.
        features[:, self.parts - 1] = beside(features, self.popularity[listed.values])

    @cached_property
    def on_device(self) -> DeviceCandidates | None:
        """The kernel's twin, if the model is on a GPU that has room for the tables."""
        if self.device.type == "cpu":
            return None
        if self.device not in self.on_devices:
            fits = has_room(self.device, bytes_on_device(self.tables))
            self.on_devices[self.device] = self.twin_on(self.device) if fits else None
        return self.on_devices[self.device]

    def twin_on(self, device: torch.device) -> DeviceCandidates:
        of_items = self.items.derived(np.arange(len(self.tables.is_cold)))
        features, degrees = np.hsplit(of_items, [self.items.width])
        return DeviceCandidates(self.tables, features, degrees, device)

    def by_counts(
        self, users: Histories, found: Ragged, excluded: Ragged | None, is_allowed: np.ndarray | None, k: int
    ) -> Candidates:
        """Return candidates that owe nothing to the vectors or to a network, whose columns are not set.

        Many users go to the GPU in blocks. Those take turns on threads, so the host's part of one overlaps
        the card's part of another.
        """
        if len(users) < FEWEST_ON_DEVICE or (twin := self.on_device) is None:
            return self._of_block(users, found, excluded, is_allowed, k, self._on_host)
        terms = twin.terms(users.items.lengths, found.lengths + self.most_proposed)

        def of_rows(rows: np.ndarray) -> Candidates:
            # A history that would overfill a block by itself is left to the kernel, which needs no such room.
            generate = twin if terms[rows].max() <= _BLOCK_TERMS else self._on_host
            hidden = None if excluded is None else excluded.take(rows)
            block = self._of_block(users.take(rows), found.take(rows), hidden, is_allowed, k, generate)
            return block._replace(features=torch.as_tensor(block.features, device=twin.device))

        blocks = np.split(np.arange(len(users)), np.flatnonzero(np.diff(terms.cumsum() // _BLOCK_TERMS)) + 1)
        count = min(_MOST_THREADS, torch.get_num_threads() + 1)
        with ThreadPoolExecutor(count, initializer=use_device, initargs=(twin.device,)) as threads:
            listed, scores, features = zip(*threads.map(of_rows, blocks), strict=True)
        return Candidates(Ragged.joined(listed), np.concatenate(scores), torch.cat(features))

    def _of_block(
        self,
        users: Histories,
        found: Ragged,
        excluded: Ragged | None,
        is_allowed: np.ndarray | None,
        k: int,
        generate: Generate,
    ) -> Candidates:
        listed, features = self.counted(as_read(users, self.spec), found, excluded, is_allowed, generate)
        return Candidates(listed, np.zeros(len(features), np.float32), features)

    def counted(
        self,
        users: Histories,
        found: Ragged,
        excluded: Ragged | None,
        is_allowed: np.ndarray | None,
        generate: Generate,
        given: Rows = _NO_SCORES,
    ) -> tuple[Ragged, Values]:
        """Return the candidates, and their features from the sparse tables. The first columns are not set."""
        starts = users.items.offsets.astype(np.int64)
        lengths = starts[1:] - starts[:-1]
        owners = np.arange(len(lengths)).repeat(lengths)
        opens_basket = users.items.opens(users.baskets)
        weights = self._weightings(users, owners, starts, opens_basket)
        block = Block(
            history=self._by_item(users.items.values, owners, starts, weights),
            given=given,
            user_features=self._user_features(users.times, starts, opens_basket),
            found=found,
            excluded=Ragged.empty(len(lengths)) if excluded is None else excluded,
            is_allowed=is_allowed,
            proposals=0 if excluded is None else self.constants.proposals,
        )
        listed, features = generate(block, self.width)
        if self.lifts is not None:
            lifts = self.lifts.of_candidates(users, listed)
            features[:, self.parts + self.spec.habit_width] = beside(features, lifts)
        return listed, features

    def _on_host(self, block: Block, width: int) -> tuple[Ragged, np.ndarray]:
        most = len(block.found.values) + len(block.found) * self.most_proposed
        offsets = np.zeros(len(block.found) + 1, np.int64)
        items = np.empty(most, np.int32)
        features = np.empty((most, width), np.float32)
        mask = (_NO_MASK if block.is_allowed is None else block.is_allowed).view()
        mask.flags.writeable = False  # or a writable mask would compile the kernel a second time
        # A thread keeps its scratch, since zeroing a large catalogue's would cost more than a request.
        if not hasattr(self.threads, "scratch"):
            self.threads.scratch = Scratch.of(self.tables)
        generate_candidates(
            self.tables,
            block.history,
            block.given,
            _lists(block.found),
            _lists(block.excluded),
            mask,
            block.proposals,
            self.threads.scratch,
            offsets,
            items,
            features,
        )
        listed = Ragged(items[: offsets[-1]], offsets)
        features = features[: offsets[-1]]
        of_items = self.items
        is_known = of_items.is_known.take(listed.values)
        if not is_known.all():
            of_items.learn(listed.values[~is_known])
        of_users = block.user_features
        copy_features(
            of_items.known, of_items.width, of_users, offsets, listed.values, features, self.first_of_item
        )
        return listed, features

    def _by_item(
        self, items: np.ndarray, owners: np.ndarray, starts: np.ndarray, weights: np.ndarray
    ) -> Rows:
        """Sums are taken in the order of the items, so that rounding does not depend on that of the rows."""
        pairs = (owners << 32) + items
        order = pairs.argsort(kind="stable")
        if not (self.spec.repeats and len(order)):
            return starts, items[order].astype(np.int32), weights[order]
        firsts = np.flatnonzero(np.diff(pairs[order], prepend=-1))
        merged = np.add.reduceat(weights[order], firsts)
        merged[:, 0] /= np.sqrt(np.diff(firsts, append=len(order)))
        return firsts.searchsorted(starts), items[order[firsts]].astype(np.int32), merged

    def _weightings(
        self, users: Histories, owners: np.ndarray, starts: np.ndarray, opens_basket: np.ndarray
    ) -> np.ndarray:
        """Return [rows, weightings]. A missing time is taken to be that of the user's last row."""
        constants = self.constants
        weights = self.row_weights(users)
        weightings = np.zeros((len(weights), WEIGHTINGS), np.float32)
        weightings[:, 0] = weights / np.sqrt(starts[1:] - starts[:-1])[owners]
        if self.spec.times:
            last = starts[1:][owners] - 1
            baskets = opens_basket.cumsum()
            later = baskets[last] - baskets
            weights = weights / np.sqrt(np.bincount(baskets)[baskets])
            seconds = np.fmax(users.times[last] - users.times, 0)
            by_time = np.fmax(np.exp(-seconds / constants.time_decay), constants.least_time_decay)
            recency = constants.row_decay**later * by_time
            weightings[:, 1] = weights * recency * (later < constants.recent_rows)
            weightings[:, 2] = weights * (later == 0)
        return weightings

    def _user_features(self, times: np.ndarray, starts: np.ndarray, opens_basket: np.ndarray) -> np.ndarray:
        """Return each user's number of rows, their last gap, and the share of all rows since their last."""
        lengths = starts[1:] - starts[:-1]
        features = np.empty((len(lengths), 3 if self.spec.times else 1), np.float32)
        features[:, 0] = np.log1p(lengths)
        if self.spec.times:
            firsts = np.flatnonzero(opens_basket)
            bounds = firsts.searchsorted(starts)
            baskets = bounds[1:] - bounds[:-1]
            times = np.concatenate([[np.nan], times[firsts]])
            last = times[bounds[1:] * (baskets >= 1)]
            before = times[(bounds[1:] - 1) * (baskets >= 2)]
            features[:, 1] = np.log1p(np.fmin(np.fmax(last - before, 0), _LONGEST_GAP) / 3600)
            features[:, 2] = np.sqrt(1 - self.time_marks.searchsorted(last, "right") / len(self.time_marks))
        return features


def _lists(lists: Ragged) -> Lists:
    return lists.offsets.astype(np.int64), lists.values.astype(np.int32)


def _kernel_tables(spec: FeatureSpec, store: FeatureStore) -> Tables:
    """Nothing here may copy or read an array that grows with the items."""
    constants = store.constants
    items = store.parts["items"]
    attributes = store.attributes
    numbers = {name: number for number, name in enumerate(_TABLES)} | {"votes": GIVEN}
    scores = [(numbers[table], spec.weightings.index(weighting)) for table, weighting in spec.scores]
    return Tables(
        sparse=tuple(_kernel_table(CountTable(store.parts.get(name, NO_TABLE))) for name in _TABLES),
        scores=np.array(scores, np.int64).reshape(-1, 2),
        score_scale=float(constants.score_scale),
        cold_score=spec.scores.index(("likeness", "all")) if spec.columns else ABSENT,
        first_hop=spec.scores.index(("cooccurrence", "all")) if "cooccurrence" in spec.tables else ABSENT,
        hop_items=constants.hop_items,
        hop_scale=float(constants.hop_scale),
        is_cold=items["is_cold"],
        trending=items["trending"],
        attribute_bounds=attributes.arrays["bounds"],
        attributes=attributes.arrays["cells"],
        attribute_count=attributes.count,
        weightings=len(spec.weightings),
    )


def _kernel_table(table: CountTable) -> Table:
    arrays = table.arrays
    return Table(arrays["spans"], arrays["cells"], arrays["scales"], arrays["unit"][0], table.is_symmetric)
