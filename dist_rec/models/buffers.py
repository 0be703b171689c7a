"""Large scratch tensors for the hand-written CPU paths."""

import numpy as np
import torch


def empty_rows(rows: int, width: int) -> torch.Tensor:
    """Uninitialised float32. NumPy asks Linux for huge pages and torch does not; with small pages,
    faulting a step's buffers in takes a fifth of the step."""
    return torch.from_numpy(np.empty((rows, width), np.float32))


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return torch.index_select(table, 0, rows, out=empty_rows(len(rows), table.shape[1]))
