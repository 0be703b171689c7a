"""Exact search through FAISS.

GPU indexes ignore an IDSelector, so a query asks for k plus as many as it excludes, and the surplus
is filtered afterwards. They also stop at 2,048 results; deeper queries go to the CPU index.
"""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from dist_rec.core.devices import copy_to_device
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.search.faiss_gpu import GPU_DEPTH, GpuIndex, gpu_number
from dist_rec.search.ranking import Ranking, without_padding
from dist_rec.search.selection import Exclusions, TopK, best_candidates, best_of_few

_BLOCK_RESULTS = 2**23
_FEW_RESULTS = 2**11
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
    """`device` is where it searches and filters: the CPU, or the one GPU that holds a copy of `cpu`."""

    def __init__(self, index: Any, device: torch.device) -> None:
        self.cpu = index
        self.device = device
        self.gpu = None
        if device.type == "cuda":
            self.gpu = GpuIndex(faiss_library(), index, gpu_number(device))

    def search(self, queries: np.ndarray, k: int, excluded: Ragged) -> Ranking:
        return without_padding(*self.padded(queries, min(k, self.cpu.ntotal), excluded))

    def padded(self, queries: np.ndarray, k: int, excluded: Ragged) -> tuple[np.ndarray, np.ndarray]:
        items, scores = np.full((len(queries), k), -1), np.zeros((len(queries), k), np.float32)
        needed = np.minimum(k + excluded.lengths, self.cpu.ntotal)
        # Queries of like depth go together, so that one user with many items does not slow the rest.
        tiers = np.ceil(np.log2(np.maximum(needed, 128)))
        for tier in np.unique(tiers):
            members = np.flatnonzero(tiers == tier)
            depth = int(needed[members].max())
            for rows in np.array_split(members, -(-len(members) * depth // _BLOCK_RESULTS)):
                items[rows], scores[rows] = self.best(queries[rows], k, depth, excluded.take(rows)).arrays()
        return items, scores

    def best(self, queries: np.ndarray, k: int, depth: int, excluded: Ragged) -> TopK:
        """The best `k` eligible items among each query's `depth` nearest."""
        scores, found = self.nearest(queries, depth)
        if found.size <= _FEW_RESULTS:
            return best_of_few(found, scores, k, excluded)
        items, values, *pairs = copy_to_device(self.device, found, scores, excluded.owners, excluded.values)
        return best_candidates(items, values, k, Exclusions(*pairs))

    def nearest(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        index = self.gpu if self.gpu is not None and depth <= GPU_DEPTH else self.cpu
        return index.search(queries, depth)


def flat_index(items: np.ndarray, device: torch.device) -> FaissIndex:
    faiss = faiss_library()
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatIP(items.shape[1])
    index.add(items)
    return FaissIndex(index, device)
