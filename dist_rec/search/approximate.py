"""Approximate search through FAISS, with as little effort as reaches a given recall.

FAISS's indexes group items that are near each other, but a recommender needs groups that its queries
score alike. So the items are first stretched by the root of the queries' second moment, and the queries
shrunk by it. That changes no inner product.
"""

import math
from typing import Any

import numpy as np
import torch

from dist_rec.core.devices import copy_to_device, has_room
from dist_rec.core.ragged import Ragged
from dist_rec.search.faiss_gpu import GPU_DEPTH, faiss_has_room
from dist_rec.search.faiss_index import FaissIndex, best_found, faiss_library
from dist_rec.search.part_scores import part_scores
from dist_rec.search.ranking import Mask, Ranking

KINDS = ("ivf", "ivfpq", "hnsw")
FEWEST_ITEMS = 1000  # below that there is too little to cluster, and nothing to gain
_RIDGE = 0.01  # of the mean variance, for directions that the sample of queries lacks
_POINTS_PER_CELL = 40  # that k-means is given
# What FAISS supports on a GPU: the bytes of a code, and the numbers that each byte stands for.
_GPU_CODE_BYTES, _GPU_CODE_WIDTHS = (4, 8, 16, 24, 32, 48), (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32)
_LINKS = 32
_BLOCK = 2**16
_NEIGHBOURHOOD = 64  # a query's nearest items, among which a mask's share is counted
_PLAIN_SHARE = 0.75  # a query with so much of its neighbourhood allowed needs no more effort
_EXACT_SPEEDUP = 4  # the items that an exact search gets through while the index visits one
_CPU = torch.device("cpu")


def build_approximate(kind: str, items: np.ndarray, queries: np.ndarray) -> Any:
    """A FAISS index that takes queries as they are."""
    faiss = faiss_library()
    width = items.shape[1]
    moment = queries.T.astype(float) @ queries / len(queries)
    moment /= moment.diagonal().mean() or 1
    # A column that is large in the items and that no query reads must not decide the groups.
    spread = items[:: 1 + len(items) // _BLOCK].var(0, float).clip(min=1e-30)
    typical = (moment.diagonal() * spread).mean() or spread.max()
    variances, axes = np.linalg.eigh(moment + np.diag(_RIDGE * (typical / spread).clip(1e-8, 1)))
    roots = np.sqrt(variances)
    codes = next((size for size in _GPU_CODE_BYTES if 2 * size >= width), _GPU_CODE_BYTES[-1])
    wide = codes * next((w for w in _GPU_CODE_WIDTHS if codes * w >= width), math.ceil(width / codes))
    # A random rotation gives each byte of a code an equal share of the variance.
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(wide if kind == "ivfpq" else width, width))).Q.T
    stretch, shrink = (np.ascontiguousarray(axes * scale @ turn, np.float32) for scale in (roots, 1 / roots))
    if kind == "hnsw":
        # Linked by inner product, all items would point to the few popular ones, and none to the others.
        inner = faiss.IndexHNSWFlat(width, _LINKS, faiss.METRIC_L2)
        inner.hnsw.efConstruction = 3 * _LINKS
        by_distance = [inner, inner.storage]
    else:
        cells = min(round(4 * len(items) ** 0.5), len(items) // _POINTS_PER_CELL)
        storage = "Flat" if kind == "ivf" else f"PQ{codes}np"
        inner = faiss.index_factory(turn.shape[1], f"IVF{cells},{storage}", faiss.METRIC_INNER_PRODUCT)
        # An item goes to the centre that is nearest to it; a query visits those that it scores highest.
        centres = faiss.downcast_index(inner.quantizer)
        centres.metric_type = faiss.METRIC_L2
        inner.cp.spherical = False
        inner.cp.min_points_per_centroid = 1
        by_distance = [centres]
        if kind == "ivfpq":
            inner.pq.cp.min_points_per_centroid = 1
        sample = np.random.default_rng(0).permutation(len(items))[: max(2**14, cells * _POINTS_PER_CELL)]
        inner.train(items[np.sort(sample)] @ stretch)
    for start in range(0, len(items), _BLOCK):
        inner.add(items[start : start + _BLOCK] @ stretch)
    for part in by_distance:
        part.metric_type = faiss.METRIC_INNER_PRODUCT
    if kind == "hnsw" and hasattr(inner.hnsw, "is_similarity"):  # newer FAISS keeps the metric here too
        inner.hnsw.is_similarity = True
    transform = faiss.LinearTransform(*shrink.shape)
    faiss.copy_array_to_vector(shrink.T.ravel(), transform.A)
    transform.is_trained = True
    return faiss.IndexPreTransform(transform, inner)


class ApproximateIndex(FaissIndex):
    """Scores are exact. A query that the index leaves short of `k` is searched exactly."""

    def __init__(self, index: Any, items: np.ndarray, effort: int = 1, device: torch.device = _CPU) -> None:
        self.inner = faiss_library().downcast_index(index.index)
        self.graph = hasattr(self.inner, "hnsw")
        self.coded = hasattr(self.inner, "pq")
        self._set(effort)
        movable = not self.graph and self.inner.nprobe <= GPU_DEPTH  # a GPU has no HNSW
        # Each item has a code, or its whole vector, and an id of 8 bytes.
        movable = movable and faiss_has_room(device, self.inner.ntotal * (self.inner.code_size + 8))
        super().__init__(index, items, device if movable else _CPU)
        # Codes are also for catalogues whose vectors outgrow the GPU. Those are rescored on the host.
        self._rescoring = torch.from_numpy(items)
        if self.coded and has_room(self.device, items.nbytes):
            self._rescoring = self._rescoring.to(self.device)

    def _set(self, effort: int) -> None:
        self.effort = effort
        self.surplus = 2 + math.isqrt(effort) if self.coded else 1
        if self.graph:
            self.inner.hnsw.efSearch = 16 * effort
        else:
            self.inner.nprobe = min(effort, self.inner.nlist)

    @property
    def settings(self) -> dict[str, int]:
        if self.graph:
            return {"efSearch": self.inner.hnsw.efSearch}
        rescored = {"rescored_multiple": self.surplus} if self.coded else {}
        return {"nlist": self.inner.nlist, "nprobe": self.inner.nprobe, **rescored}

    def calibrate(self, queries: np.ndarray, k: int, excluded: Ragged, target: float) -> float:
        """Choose the effort on half of the queries, and return the recall on the other half.

        The index must reach the target without the exact search of short lists, which is slow and which an
        exported index lacks.
        """
        k = min(k, len(self.items))
        halves = [np.arange(len(queries))[start::2] for start in (0, len(queries) > 1)]
        samples = [(queries[rows], k, excluded.take(rows)) for rows in halves]
        truths = [self.exact.search(*sample) for sample in samples]
        most = len(self.items) // 16 if self.graph else 16 * self.inner.nlist
        while self.effort < most:
            found = recalls(self.in_tiers(*samples[0]), truths[0])
            if found.mean() - 2 * found.std() / len(found) ** 0.5 >= target:
                break
            self._set(math.ceil(self.effort * 1.25))
        return float(recalls(self.search(*samples[1]), truths[1]).mean())

    def search(self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        k = min(k, len(self.items))
        if allowed is None or not (k and len(queries)):
            return self.completed(self.in_tiers(queries, k, excluded), queries, k, excluded, None)
        allowed = allowed[: len(self.items)]
        passing = int(np.count_nonzero(allowed))
        if self._exact_is_faster(len(allowed) / max(passing, 1), passing):
            return self.exactly(queries, k, excluded, allowed)
        parts = []
        for rows, depth in self.tiers(max(math.ceil(k / _PLAIN_SHARE), _NEIGHBOURHOOD), excluded):
            parts.append((rows, self._masked(queries[rows], k, depth, excluded.take(rows), allowed, passing)))
        return self.completed(Ranking.merged(parts), queries, k, excluded, allowed)

    def _masked(
        self, queries: np.ndarray, k: int, depth: int, excluded: Ragged, allowed: np.ndarray, passing: int
    ) -> Ranking:
        """Give each query the effort that meets as many allowed items as the calibrated one met items.

        A mask may allow half of the catalogue and nothing near a query, so each query first counts the
        allowed share of its own neighbourhood. The effort is then multiplied by the inverse, or more.
        """
        found, scores = self.nearest(queries, depth)
        near = found[:, :depth]
        shares = (allowed[near] & (near >= 0)).sum(1) / np.maximum((near >= 0).sum(1), 1)
        boosts = np.where(shares >= _PLAIN_SHARE, 1, 2 ** np.ceil(-np.log2(shares.clip(min=2**-30))))
        parts = []
        for boost in np.unique(boosts).astype(int).tolist():
            rows = np.flatnonzero(boosts == boost)
            hidden = excluded.take(rows)
            if boost == 1:
                lists = best_found(found[rows], scores[rows], k, hidden, allowed)
            elif self._exact_is_faster(boost, passing):
                lists = self.exactly(queries[rows], k, hidden, allowed)
            else:
                lists = best_found(*self.nearest(queries[rows], depth, allowed, boost), k, hidden, allowed)
            parts.append((rows, lists))
        return Ranking.merged(parts)

    def _exact_is_faster(self, boost: float, passing: int) -> bool:
        if self.graph:
            visited = 2 * _LINKS * self.inner.hnsw.efSearch
        else:
            visited = len(self.items) * self.inner.nprobe / self.inner.nlist
        return passing <= _EXACT_SPEEDUP * visited * boost

    def nearest(
        self, queries: np.ndarray, depth: int, allowed: Mask = None, boost: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search with `boost` times the effort. A GPU also returns items that the mask does not allow."""
        faiss = faiss_library()
        depth = min(depth * self.surplus, len(self.items))
        # The effort goes with the call, since other threads are searching the same index.
        if self.graph:
            params = faiss.SearchParametersHNSW(efSearch=self.inner.hnsw.efSearch * boost)
        else:
            params = faiss.SearchParametersIVF(nprobe=min(self.inner.nprobe * boost, self.inner.nlist))
        if self.gpu is not None and max(depth * boost, params.nprobe) <= GPU_DEPTH:
            scores, found = self.gpu.search(queries, depth * boost, params if boost > 1 else None)
        else:
            if allowed is not None:
                selector = faiss.IDSelectorBitmap(np.packbits(allowed, bitorder="little"))
                params.sel = selector  # which does not keep it alive
            scores, found = self.cpu.search(queries, depth, params=params)
        if self.coded:
            rows, listed = copy_to_device(self._rescoring.device, queries, found)
            scores = part_scores(rows, self._rescoring, listed, [queries.shape[1]]).cpu().numpy()[:, :, 0]
        return found, scores


def recalls(found: Ranking, truth: Ranking) -> np.ndarray:
    """For each query, the share of its exact list that was found. An item that ties with its last counts."""
    lengths = truth.items.lengths
    bars = np.append(truth.scores, 0)[truth.items.offsets[1:] - 1][found.items.owners]
    hits = found.items.where(found.scores >= bars - 1e-5 * np.abs(bars)).lengths
    return np.where(lengths > 0, hits / np.maximum(lengths, 1), 1)
