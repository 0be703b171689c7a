"""A byte for each number of the items' vectors, which spares an exact search most of its products.

The queries that the codes are fitted to decide only how many products are spared, never a list or a score.
"""

import numpy as np

from dist_rec.kernels.byte_scan import (
    BAR,
    HAS_PANELS,
    MOST_WORDS,
    PANEL_LIMITS,
    ROWS,
    TILE,
    WORD,
    ZERO,
    code_rows,
    offer_coded,
)
from dist_rec.kernels.simd import LANES

_SAMPLED_ITEMS = 2048
_BLOCK_CELLS = 2**17
_LEAST_WEIGHT = 0.1  # of the mean. Later queries may differ in a column in which the sample does not
_HIGH_SCORE = 3  # standard deviations above an item's mean score
_FEWEST_IN_PANEL = 4  # fewer queries are faster alone
_NO_PANELS = np.zeros((0, 0, 0), np.int32)


def takes_panels(queries: int, adds: bool) -> bool:
    return HAS_PANELS and queries >= _FEWEST_IN_PANEL and not adds


class ByteCodes:
    """Both sides lose their mean, and are scaled to one spread in each column, which makes errors least."""

    def __init__(self, items: np.ndarray, typical_queries: np.ndarray) -> None:
        count, width = items.shape
        self.rounds = -(-width // (WORD * MOST_WORDS))
        self.width = -(-width // (WORD * self.rounds)) * WORD * self.rounds
        item_mean, item_spread = _mean_and_spread(items[:: -(-count // _SAMPLED_ITEMS)])
        query_mean, query_spread = _mean_and_spread(typical_queries)
        weights = item_spread * query_spread
        weights += _LEAST_WEIGHT * weights.mean() or 1
        gains = np.sqrt(weights) / np.where(item_spread > 0, item_spread, item_spread.mean() or 1)
        self._query_columns = np.stack([query_mean, 1 / gains, item_mean])
        # A query alone has codes of 16 bits, unless its sums would then not fit 32.
        self._alone_limits = float(min(2**15 - 1, (2**31 - 1) // (ZERO * self.width))), np.inf

        step = max(1, _BLOCK_CELLS // width)
        blocks = [slice(start, start + step) for start in range(0, count, step)]
        # The sooner a query meets its best items, the fewer others it scores.
        high_scores = np.empty(count, np.float32)
        with np.errstate(all="ignore"):
            mean, weight, variance = np.array([item_mean, query_mean, query_spread**2], np.float32)
            for block in blocks:
                centred = items[block] - mean
                high_scores[block] = centred @ weight + _HIGH_SCORE * np.sqrt(centred**2 @ variance)
        self._order = np.argsort(-high_scores)

        codes = np.empty((count, self.width), np.uint8)
        terms = np.empty((BAR, count), np.float32)
        columns = np.stack([item_mean, gains, query_mean])
        for block in blocks:
            signed, own_terms = self._coded(items[self._order[block]], columns, PANEL_LIMITS)
            codes[block] = signed + ZERO
            terms[:, block] = own_terms[:BAR]
        self._items = items, self._order, codes, terms
        self._all_places = _with_spares(np.arange(count))

    def _coded(
        self, rows: np.ndarray, columns: np.ndarray, limits: tuple[float, float], lanes: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes and the terms, padded to a multiple of `lanes` rows."""
        count = -(-len(rows) // lanes) * lanes
        codes = np.zeros((count, self.width), np.int16)
        terms = np.zeros((BAR + 1, count), np.float32)
        code_rows(rows, columns, limits, np.zeros(self.width), codes, terms)
        return codes, terms

    def places(self, mask: np.ndarray) -> np.ndarray:
        """Return where the allowed items' codes are. An empty mask allows all."""
        return _with_spares(np.flatnonzero(mask.take(self._order))) if len(mask) else self._all_places

    def offer(
        self,
        places: np.ndarray,
        queries: np.ndarray,
        hidden: np.ndarray,
        bounds: np.ndarray,
        added: np.ndarray,
        best: np.ndarray,
        found: np.ndarray,
    ) -> None:
        """Fill the empty heaps of `kernels/top_k.py` with the best of the items at `places`."""
        rows = queries.astype(np.float32, "C")
        if takes_panels(len(rows), bool(len(added))):
            codes, terms = self._coded(rows, self._query_columns, PANEL_LIMITS, LANES)
            coded = rows, codes, self._panels(codes), terms
        else:
            codes, terms = self._coded(rows, self._query_columns, self._alone_limits)
            coded = rows, codes, _NO_PANELS, terms
        offer_coded(self._items, places, coded, hidden, bounds, added, np.empty(TILE, np.int32), best, found)

    def _panels(self, codes: np.ndarray) -> np.ndarray:
        """Return [panels, words and then rounds, `LANES`]."""
        by_round = codes.reshape(len(codes), -1, self.rounds * WORD).sum(1, dtype=np.int16)
        first_sums = (by_round[:, 0::2] + by_round[:, 1::2]) * np.int16(-ZERO)  # these wrap around too
        words = np.hstack([codes.astype(np.int8).view(np.int32), first_sums.view(np.int32)])
        return words.reshape(-1, LANES, words.shape[1]).transpose(0, 2, 1).copy()


def _mean_and_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    finite = np.where(np.isfinite(rows), rows, 0)
    return finite.mean(0, np.float64), finite.std(0, np.float64)


def _with_spares(places: np.ndarray) -> np.ndarray:
    return np.concatenate([places, np.zeros(ROWS, np.int64)])
