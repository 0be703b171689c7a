"""A FAISS index on one GPU, which any thread may search.

FAISS's resources (scratch memory, streams, a cuBLAS handle) take up to 1.5 GiB, so all indexes on a GPU
share one set. They are not thread-safe, so those indexes take turns to be built, searched and freed.
"""

from threading import RLock
from typing import Any

import numpy as np
import torch

GPU_DEPTH = 2048  # the most results of a query, and the most cells that it probes
_RESOURCE_BYTES = 3 * 2**29

# Both are by the GPU's number. The locks are reentrant, since the collector may free an index at any time.
_locks: dict[int, RLock] = {}
_resources: dict[int, Any] = {}


def gpu_number(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def faiss_has_room(device: torch.device, size: int) -> bool:
    """Whether an index of so many bytes leaves half of a GPU's free memory to work in.

    FAISS allocates for itself and cannot use what torch has cached. So torch first returns what it can,
    and the rest, which lies in blocks that are partly in use, does not count.
    """
    if device.type == "cpu":
        return True
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    if gpu_number(device) not in _resources:
        free -= _RESOURCE_BYTES
    return size <= free // 2


class GpuIndex:
    def __init__(self, faiss: Any, index: Any, gpu: int) -> None:
        self._lock = _locks.setdefault(gpu, RLock())
        with self._lock:
            if gpu not in _resources:
                _resources[gpu] = faiss.StandardGpuResources()
            self._index = faiss.index_cpu_to_gpu(_resources[gpu], gpu, index)

    def search(self, queries: np.ndarray, depth: int, params: Any = None) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            return self._index.search(queries, depth, params=params)

    def __del__(self) -> None:
        with self._lock:
            self._index = None
