"""A one-layer transformer over a user's latest rows, their times and their ratings."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa_next.ratings import RatingScale, signs
from dist_rec.nn.causal import CausalBlock, causal_mask, in_chunks, latest_places, rows_back

HEADS = 2
# The columns of a batch's `details`. Those of a padding entry are all 0.
IS_REAL, MINUTES, EVENT, SIGN, LIKED, GRADE, WEIGHT = range(DETAILS := 7)
_SPANS = 24  # of time, each twice as long as the one before; the last begins at 16 years
_INITIAL_STD = 0.1  # standard deviation of the initial embeddings


def seconds_before_last(users: Histories) -> np.ndarray:
    """Return how long before its user's last row each row was. A missing time is taken to be that row's."""
    last = users.times[users.items.offsets[users.items.owners + 1] - 1]
    return np.fmin(np.fmax(last - users.times, 0), 1e12)


def row_details(users: Histories, scale: RatingScale | None, sizes: Sizes) -> np.ndarray:
    """Return [rows, `DETAILS`]. Without a `scale`, every row is a plain like."""
    details = np.zeros((len(users.liked), DETAILS), np.float32)
    details[:, IS_REAL] = 1
    details[:, SIGN] = 1
    details[:, MINUTES] = seconds_before_last(users) / 60
    if scale is not None:
        grades = scale.grades(users)
        details[:, EVENT] = users.events + 1
        details[:, SIGN] = signs(grades)
        details[:, LIKED] = users.liked
        details[:, GRADE] = grades
        details[:, WEIGHT] = np.log(relative_weights(users, sizes))
    return details


class SequenceEncoder(nn.Module):
    """Attention knows a row by how many rows and how much time lie between it and the latest."""

    def __init__(self, dim: int, window: int, events: int, dropout: float) -> None:
        super().__init__()
        self.window = window
        self.gaps = nn.Parameter(torch.randn(_SPANS + 1, dim) * _INITIAL_STD)
        self.events = nn.Parameter(torch.zeros(events + 1, dim))
        self.verdicts = nn.Parameter(torch.zeros(DETAILS - LIKED, dim))
        self.dropout = nn.Dropout(dropout)
        self.by_rows = nn.Parameter(torch.zeros(window, HEADS))
        self.by_time = nn.Parameter(torch.zeros(_SPANS, HEADS))
        self.block = CausalBlock(dim, HEADS, 2 * dim, dropout / 2)
        self.last = nn.LayerNorm(dim)

    def forward(self, items: Tensor, users: Tensor, details: Tensor) -> Tensor:
        """For each row, its user's state just after it. `items` are the rows' unit vectors."""
        rows = self._rows(items, users, details)
        return self.last(self.block(rows, self._bias(users, details[:, MINUTES])))

    def latest(self, items: Tensor, users: Tensor, details: Tensor, starts: Tensor) -> Tensor:
        """Each user's state after their last row, or zeros if they have none. It skips the earlier states."""
        places, hidden = latest_places(starts, len(items), self.window)
        windows = F.pad(self._rows(items, users, details), (0, 0, 1, 0))[places]
        minutes = F.pad(details[:, MINUTES], (1, 0))[places]
        bias = (self.by_time[_span(minutes - minutes[:, :1])] + self.by_rows).transpose(1, 2)
        return self.last(self.block.latest(windows, bias + hidden[:, None])) * (places[:, :1] > 0)

    def _rows(self, items: Tensor, users: Tensor, details: Tensor) -> Tensor:
        minutes = details[:, MINUTES]
        is_first = users != F.pad(users, (1, 0), value=-1)[:-1]
        gaps = _span(F.pad(minutes, (1, 0))[:-1] - minutes).masked_fill(is_first, _SPANS)
        rows = (
            items * (details[:, SIGN, None] * items.shape[1] ** 0.5)
            + F.embedding(gaps, self.gaps)
            + F.embedding(details[:, EVENT].long(), self.events)
            + details[:, LIKED:] @ self.verdicts
        )
        return self.dropout(rows)

    def _bias(self, users: Tensor, minutes: Tensor) -> Tensor:
        own, others = in_chunks(minutes, self.window)
        back = rows_back(self.window, users.device).clamp(0, self.window - 1)
        spans = _span(others[:, None, :] - own[:, :, None])
        by_time = torch.stack(
            [head.index_select(0, spans.flatten()).view_as(spans) for head in self.by_time.T], 1
        )
        return by_time + F.embedding(back, self.by_rows).permute(2, 0, 1) + causal_mask(users, self.window)


def _span(minutes: Tensor) -> Tensor:
    return (minutes.clamp(min=0) + 1).log2().long().clamp(max=_SPANS - 1)
