"""The choice between the exact back ends."""

import torch

from dist_rec.core.devices import has_room
from dist_rec.kernels.compiled import HAS_NUMBA
from dist_rec.search.faiss_gpu import faiss_has_room
from dist_rec.search.faiss_index import faiss_device, flat_index
from dist_rec.search.host_index import HostIndex
from dist_rec.search.ranking import Index
from dist_rec.search.sharded_index import StreamedIndex
from dist_rec.search.torch_index import TorchIndex


def build_index(items: torch.Tensor, backend: str, device: torch.device) -> tuple[Index, str]:
    """An index over `items`, and words that say where it searches."""
    if backend != "torch":
        place = faiss_device(device)
        if place.type == "cuda" and faiss_has_room(place, items.nbytes):
            return flat_index(items.cpu().numpy(), place), f"FAISS on {place}"
        if backend == "faiss" and place.type == "cpu":
            return flat_index(items.cpu().numpy(), place), "FAISS on the CPU"
    index = torch_index(items, device)
    return index, f"torch on {device}" + (", shard by shard" if isinstance(index, StreamedIndex) else "")


def torch_index(items: torch.Tensor, device: torch.device) -> Index:
    """Items that do not fit on the device stay on the host."""
    if device.type == "cpu" and HAS_NUMBA:
        return HostIndex(items.detach().cpu().numpy())
    return TorchIndex(items.to(device)) if has_room(device, items.nbytes) else StreamedIndex(items, device)
