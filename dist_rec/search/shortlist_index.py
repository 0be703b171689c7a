"""The approximate search of `index=auto`: sign codes give a shortlist, whose items are scored exactly."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dist_rec.core.devices import has_room
from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import HAS_NUMBA
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.world import World
from dist_rec.search.backends import build_index, torch_index
from dist_rec.search.calibration import BEST_TARGET, EXACT, Calibration, longest_shortlist
from dist_rec.search.faiss_gpu import GPU_DEPTH
from dist_rec.search.ranking import Index, Mask, Ranking
from dist_rec.search.score_index import ScoreIndex
from dist_rec.search.selection import best_listed

if TYPE_CHECKING:
    from dist_rec.search.sign_codes import SignCodes

INDEX_FOLDER = "index"
FEWEST_CODED = 2**16  # items
_FEWEST_CELLS = 2**23  # an exact search of fewer takes a third of a millisecond
_PLAIN_SHARE = 0.9  # of the items; a mask that allows fewer may leave out all that stand out for a query
_MASKED_MULTIPLE = 4
_MOST_GATHERED = 2**14  # items that a mask allows
_CPU = torch.device("cpu")


def is_worth_an_index(items: int, width: int) -> bool:
    return HAS_NUMBA and items >= FEWEST_CODED and items * width >= _FEWEST_CELLS


def stored_arrays(
    codes: "SignCodes", k: int, depth: int, usual: Calibration, without_popularity: Calibration
) -> dict[str, np.ndarray]:
    """The calibrations are of lists of `k`, which take `depth` items from their shortlists."""
    tables = {"recalls": usual.table, "recalls_without_popularity": without_popularity.table}
    return codes.arrays | tables | {"depths": np.array([k, depth])}


def index_arrays(
    vectors: np.ndarray, queries: np.ndarray, excluded: Ragged, k: int, world: World
) -> dict[str, np.ndarray]:
    """Code a matrix that every rank has whole, and measure on `queries`, which are also the same on all."""
    from dist_rec.search.sign_codes import Axes, SignCodes, pieces_of  # it loads Numba

    partition = Partition(len(vectors), world.rank, world.size)
    own = vectors[partition.own]

    def rows(block: slice) -> torch.Tensor:
        return torch.tensor(own[block])

    # Axes suit the queries that they were fitted on better than any others, so those cannot measure them.
    axes = Axes.fitted(pieces_of(rows, partition), len(vectors), queries[1::2], -1, world)
    codes = SignCodes.of(pieces_of(rows, partition), len(vectors), axes, world)
    unmeasured = Calibration(np.zeros((0, 3)))
    index = ShortlistIndex(stored_arrays(codes, k, k, unmeasured, unmeasured), vectors)
    sample = np.array_split(np.arange(0, len(queries), 2), world.size)[world.rank]

    def lists(length: int) -> Ragged:
        return index.from_shortlists(queries[sample], k, excluded.take(sample), None, length).items

    measured = Calibration.measured(lists, k, len(vectors), BEST_TARGET, world)
    return stored_arrays(codes, k, k, measured, measured)


class ShortlistIndex:
    """Where no shortlist reaches the `recall`, it searches exactly."""

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        vectors: np.ndarray,
        recall: float = 0.95,
        device: torch.device = _CPU,
    ) -> None:
        from dist_rec.search.sign_codes import SignCodes  # it loads Numba

        self.codes = SignCodes.restored(arrays)
        if vectors.shape != (self.codes.count, len(self.codes.axes.item_mean)):
            raise ValueError(f"an index of {self.codes.count} items does not fit {vectors.shape} vectors")
        self.vectors = np.ascontiguousarray(vectors, np.float32)
        self.device = device
        self.target = recall
        self.k, self.depth = arrays["depths"].tolist()
        self.length, self.recall = Calibration(arrays["recalls"]).chosen(recall)
        # Another weight of popularity is taken to be as hard as none, which leaves the codes least to go by.
        hardest = Calibration(arrays["recalls_without_popularity"]).chosen(recall)[0]
        self._reweighted_length = EXACT if EXACT in (self.length, hardest) else max(self.length, hardest)
        self._on_gpu: Index | None = None
        self._searched_by = "sign codes"
        rows_bytes = 4 * self.codes.count * self.codes.axes.item_axes.shape[1]
        if device.type == "cuda" and 0 < self.length <= GPU_DEPTH // 2 and has_room(device, rows_bytes):
            self._on_gpu, where = build_index(self.codes.decoded(), "auto", device)
            self._searched_by += f" in {where}"

    @property
    def facts(self) -> dict[str, Any]:
        if self.length == EXACT:
            return {"vectors": len(self.vectors), "searched_by": f"torch on {self.device}"}
        measured = {"k": self.k, "recall": self.recall, "target": self.target}
        settings = {"shortlist": self.length}
        return {
            "vectors": len(self.vectors),
            "searched_by": self._searched_by,
            "settings": settings,
            **measured,
        }

    @cached_property
    def _exact(self) -> Index:
        return torch_index(torch.from_numpy(self.vectors), self.device)

    def search(self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        length = self._reweighted_length if self.codes.shifts(queries).any() else self.length
        length = -(-length * max(k, self.depth) // self.depth)
        passing = len(self.vectors) if allowed is None else np.count_nonzero(allowed[: len(self.vectors)])
        if (
            length != EXACT
            and allowed is not None
            and passing <= min(_MOST_GATHERED, 2 * _MASKED_MULTIPLE * length)
        ):
            return self._among(np.flatnonzero(allowed[: len(self.vectors)]), queries, k, excluded)
        is_masked = bool(passing < _PLAIN_SHARE * len(self.vectors))
        return self.from_shortlists(queries, k, excluded, allowed, length, is_masked)

    def _among(self, items: np.ndarray, queries: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        """Score just these few items."""
        vectors = self.vectors[items]
        is_among = np.isin(excluded.values, items)
        places = excluded.with_values(items.searchsorted(excluded.values)).where(is_among)
        ranking = ScoreIndex(lambda block: block @ vectors.T, len(items)).search(queries, k, places)
        return Ranking(ranking.items.with_values(items[ranking.items.values]), ranking.scores)

    def from_shortlists(
        self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask, length: int, checked: bool = False
    ) -> Ranking:
        """A `checked` search takes longer shortlists, until the shorter would have reached the recall."""
        from dist_rec.kernels.sign_scan import listed_products
        from dist_rec.search.sign_codes import in_threads

        if checked:
            length *= _MASKED_MULTIPLE
        if not len(queries):
            return Ranking.in_order(Ragged.empty(0))
        if length == EXACT or length > longest_shortlist(len(self.vectors)):
            return self._exact.search(queries, k, excluded, allowed)
        queries = queries.astype(np.float32, "C")
        whole = np.array([0, queries.shape[1]])
        on_gpu = self._shortlists_on_gpu(queries, length, excluded, allowed)
        is_doubtful = np.zeros(len(queries), bool)

        def best(rows: slice) -> Ranking:
            if on_gpu is None:
                is_all = rows.stop - rows.start == len(queries)
                hidden = excluded if is_all else excluded.take(np.arange(rows.start, rows.stop))
                listed, estimates = self.codes.shortlists(queries[rows], length, hidden, allowed)
            else:
                listed, estimates = (part[rows] for part in on_gpu)
            scores = listed_products(queries[rows], self.vectors, listed, whole)[:, :, 0]
            if checked:
                shares = _shares_foreseen(estimates, scores, max(k, self.depth))
                is_doubtful[rows] = (shares < self.target) & (listed[:, -1] >= 0)
            lists = Ragged(listed.ravel(), np.arange(len(listed) + 1) * listed.shape[1])
            return best_listed(lists, scores.ravel(), k)

        blocks = in_threads(best, len(queries))
        found = blocks[0] if len(blocks) == 1 else Ranking.joined(blocks)
        if not is_doubtful.any():
            return found
        sure = np.flatnonzero(~is_doubtful)
        doubtful = np.flatnonzero(is_doubtful)
        again = self.from_shortlists(queries[doubtful], k, excluded.take(doubtful), allowed, length, checked)
        return Ranking.merged([(sure, found.take(sure)), (doubtful, again)])

    def _shortlists_on_gpu(
        self, queries: np.ndarray, length: int, excluded: Ragged, allowed: Mask
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if self._on_gpu is None or length > GPU_DEPTH // 2:
            return None
        columns = [self.codes.turned(queries), self.codes.shifts(queries), np.ones(len(queries), np.float32)]
        found = self._on_gpu.search(np.column_stack(columns), length, excluded, allowed)
        listed, is_real = found.items.padded(length)
        estimates = np.full(listed.shape, -np.inf, np.float32)
        estimates[is_real] = found.scores
        return np.where(is_real, listed, -1).astype(np.int32), estimates


def _shares_foreseen(estimates: np.ndarray, scores: np.ndarray, depth: int) -> np.ndarray:
    """Return the share of each shortlist's best items that the next shorter one would have held."""
    shorter = estimates.shape[1] // _MASKED_MULTIPLE
    bars = np.partition(estimates, -shorter, axis=1)[:, [-shorter]]
    best = np.argpartition(scores, -depth, axis=1)[:, -depth:]
    return (np.take_along_axis(estimates, best, 1) >= bars).mean(1)
