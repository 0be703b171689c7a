"""Search through FAISS, and its exact index.

A query asks for k plus as many as it excludes, and the surplus is dropped afterwards. GPU indexes take no
IDSelector, so under a mask they are asked for more still. They stop at 2,048 results; deeper queries go to
the CPU index.
"""

import os
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.search.faiss_gpu import GPU_DEPTH, GpuIndex, gpu_number
from dist_rec.search.ranking import Index, Mask, Ranking
from dist_rec.search.selection import best_listed
from dist_rec.search.sharded_index import StreamedIndex
from dist_rec.search.torch_index import TorchIndex

_BLOCK_RESULTS = 2**23
_WORTH_STREAMING = 256  # queries; the host is through fewer before the items have reached the GPU
_OPENBLAS_KERNELS = {"AVX512": "SkylakeX", "AVX2": "Haswell"}


def faiss_gpus() -> int:
    """The GPUs that the installed FAISS can use."""
    return faiss_library().get_num_gpus() if has_faiss() else 0


def faiss_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if the installed FAISS cannot use a GPU."""
    return device if device.type == "cuda" and faiss_gpus() else torch.device("cpu")


def has_faiss() -> bool:
    return find_spec("faiss") is not None


@cache
def faiss_library() -> Any:
    # FAISS's wheel holds an old OpenBLAS, which takes its slowest kernels on a newer processor.
    kernels = _OPENBLAS_KERNELS.get(torch.backends.cpu.get_cpu_capability())
    steered = {"OPENBLAS_CORETYPE": kernels} if kernels and "OPENBLAS_CORETYPE" not in os.environ else {}
    os.environ.update(steered)
    try:
        import faiss
    except ImportError as error:
        raise DistRecError(
            "FAISS is not installed: add the `cpu` or `gpu` extra, or use index=torch"
        ) from error
    finally:
        for name in steered:
            os.environ.pop(name, None)
    return faiss


class FaissIndex:
    """`device` is where it searches: the CPU, or the one GPU that holds a copy of `cpu`."""

    def __init__(self, index: Any, items: np.ndarray, device: torch.device) -> None:
        self.cpu = index
        self.items = items
        self.device = device
        self.gpu = GpuIndex(faiss_library(), index, gpu_number(device)) if device.type == "cuda" else None
        self.exact: Index = TorchIndex(torch.from_numpy(items))

    def search(self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask = None) -> Ranking:
        k = min(k, len(self.items))
        if allowed is None or not (k and len(queries)):
            return self.in_tiers(queries, k, excluded)
        allowed = allowed[: len(self.items)]
        # Twice the depth at which k allowed items are expected leaves few lists short.
        depth = 2 * k * len(allowed) // max(int(np.count_nonzero(allowed)), 1)
        # On a CPU, a selector would make FAISS give up its matrix product.
        if self.gpu is None or depth > GPU_DEPTH // 2:
            return self.exactly(queries, k, excluded, allowed)
        return self.completed(
            self.in_tiers(queries, k, excluded, allowed, depth), queries, k, excluded, allowed
        )

    def exactly(self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
        """Search the allowed items' own vectors."""
        if self.gpu is not None and len(queries) >= _WORTH_STREAMING:
            return StreamedIndex(torch.from_numpy(self.items), self.device).search(
                queries, k, excluded, allowed
            )
        return self.exact.search(queries, k, excluded, allowed)

    def completed(
        self, found: Ranking, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask
    ) -> Ranking:
        """Replace each list that is short of `k` by an exact search's."""
        if len(found.scores) == k * len(queries):
            return found
        full = np.flatnonzero(found.items.lengths == k)
        short = np.flatnonzero(found.items.lengths < k)
        again = self.exactly(queries[short], k, excluded.take(short), allowed)
        return Ranking.merged([(full, found.take(full)), (short, again)])

    def in_tiers(
        self, queries: np.ndarray, k: int, excluded: Ragged, allowed: Mask = None, depth: int = 0
    ) -> Ranking:
        """Return the best `k` eligible items among each query's `depth` nearest that it does not exclude."""
        if not (k and len(queries)):
            return Ranking.in_order(Ragged.empty(len(queries)))
        parts = []
        for rows, needed in self.tiers(max(k, depth), excluded):
            found, scores = self.nearest(queries[rows], needed)
            parts.append((rows, best_found(found, scores, k, excluded.take(rows), allowed)))
        return Ranking.merged(parts)

    def tiers(self, depth: int, excluded: Ragged) -> Iterator[tuple[np.ndarray, int]]:
        """Yield queries of like depth with that depth, so that one with many exclusions slows no others."""
        needed = np.minimum(depth + excluded.lengths, len(self.items))
        tiers = np.ceil(np.log2(np.maximum(needed, 128)))
        for tier in np.unique(tiers):
            members = np.flatnonzero(tiers == tier)
            most = int(needed[members].max())
            for rows in np.array_split(members, min(len(members), -(-len(members) * most // _BLOCK_RESULTS))):
                yield rows, most

    def nearest(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Return [queries, depth] items, padded with -1, and their scores."""
        index = self.gpu if self.gpu is not None and depth <= GPU_DEPTH else self.cpu
        scores, found = index.search(queries, depth)
        return found, scores


def best_found(found: np.ndarray, scores: np.ndarray, k: int, excluded: Ragged, allowed: Mask) -> Ranking:
    lists = Ragged(found.ravel(), np.arange(len(found) + 1) * found.shape[1])
    return best_listed(lists, scores.ravel(), k, excluded, allowed)


def flat_index(items: np.ndarray, device: torch.device) -> FaissIndex:
    faiss = faiss_library()
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatIP(items.shape[1])
    index.add(items)
    return FaissIndex(index, items, device)
