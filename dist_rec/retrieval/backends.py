"""The choice between the exact back ends."""

import torch

from dist_rec.retrieval.faiss_index import faiss_device, flat_index
from dist_rec.retrieval.ranking import Index
from dist_rec.retrieval.torch_index import TorchIndex


def build_index(items: torch.Tensor, backend: str, device: torch.device) -> tuple[Index, str]:
    """An index over `items`, and words that say where it searches."""
    if backend != "torch":
        place = faiss_device(device)
        if place.type == "cuda":
            return flat_index(items.cpu().numpy(), place), f"FAISS on {place}"
        if backend == "faiss":
            return flat_index(items.cpu().numpy(), place), "FAISS on the CPU"
    return TorchIndex(items.to(device)), f"torch on {device}"
