"""The choice between the exact back ends."""

import torch

from dist_rec.retrieval.faiss_index import FaissIndex, faiss_gpus
from dist_rec.retrieval.ranking import Index
from dist_rec.retrieval.torch_index import TorchIndex


def build_index(items: torch.Tensor, backend: str, device: torch.device) -> tuple[Index, str]:
    """An index over `items`, and words that say where it searches."""
    gpus = faiss_gpus() if device.type == "cuda" and backend != "torch" else 0
    if backend == "faiss" or gpus:
        index = FaissIndex(items.cpu().numpy(), use_gpus=gpus > 0, threads=torch.get_num_threads())
        return index, f"FAISS on {gpus} GPU(s)" if gpus else "FAISS on the CPU"
    return TorchIndex(items.to(device)), f"torch on {device}"
