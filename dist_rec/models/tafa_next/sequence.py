"""A one-layer transformer over a user's latest baskets, their times and their ratings."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa_next.batch import Baskets
from dist_rec.models.tafa_next.rows import RatingScale, signs
from dist_rec.nn.causal import CausalBlock, Dropout, causal_mask, in_chunks, latest_places, rows_back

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
    """Attention knows a basket by how many baskets and how much time lie between it and the latest."""

    def __init__(self, dim: int, window: int, events: int, dropout: float) -> None:
        super().__init__()
        self.window = window
        self.gaps = nn.Parameter(torch.randn(_SPANS + 1, dim) * _INITIAL_STD)
        self.events = nn.Parameter(torch.zeros(events + 1, dim))
        self.verdicts = nn.Parameter(torch.zeros(DETAILS - LIKED, dim))
        self.dropout = Dropout(dropout)
        self.by_rows = nn.Parameter(torch.zeros(window, HEADS))
        self.by_time = nn.Parameter(torch.zeros(_SPANS, HEADS))
        self.block = CausalBlock(dim, HEADS, 2 * dim, dropout / 2)
        self.last = nn.LayerNorm(dim)

    def forward(
        self, items: Tensor, users: Tensor, details: Tensor, baskets: Baskets | None = None
    ) -> Tensor:
        """For each basket, its user's state just after it. `items` are the rows' unit vectors."""
        tokens, users, minutes = self._tokens(items, users, details, baskets)
        return self.last(self.block(tokens, self._bias(users, minutes)))

    def latest(
        self, items: Tensor, users: Tensor, details: Tensor, starts: Tensor, baskets: Baskets | None = None
    ) -> Tensor:
        """Each user's state after their last basket, or zeros if they have none. It skips the others."""
        tokens, _, minutes = self._tokens(items, users, details, baskets)
        places, hidden = latest_places(
            starts if baskets is None else baskets.starts, len(tokens), self.window
        )
        windows = F.pad(tokens, (0, 0, 1, 0))[places]
        minutes = F.pad(minutes, (1, 0))[places]
        bias = (self.by_time[_span(minutes - minutes[:, :1])] + self.by_rows).transpose(1, 2)
        return self.last(self.block.latest(windows, bias + hidden[:, None])) * (places[:, :1] > 0)

    def _tokens(
        self, items: Tensor, users: Tensor, details: Tensor, baskets: Baskets | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each basket's input, user and minutes. A sum of its rows has no order."""
        minutes = details[:, MINUTES]
        weights = details[:, SIGN] * items.shape[1] ** 0.5
        is_event = details[:, EVENT, None] == torch.arange(len(self.events), device=items.device)
        traits = torch.cat([is_event, details[:, LIKED:]], dim=1)
        if baskets is None:
            tokens = items * weights[:, None]
        else:
            users = baskets.users

            def summed(rows: Tensor) -> Tensor:
                return rows.new_zeros(len(users), rows.shape[1]).index_add_(0, baskets.of_entries, rows)

            sums = summed(details)
            sizes = sums[:, IS_REAL].clamp(min=1)
            minutes = sums[:, MINUTES] / sizes
            shares = details[:, IS_REAL] * sizes.rsqrt()[baskets.of_entries]
            tokens = summed(items * (weights * shares)[:, None])
            traits = summed(traits * shares[:, None])
        tokens = tokens + traits @ torch.cat([self.events, self.verdicts])
        is_first = users != F.pad(users, (1, 0), value=-1)[:-1]
        gaps = _span(F.pad(minutes, (1, 0))[:-1] - minutes).masked_fill(is_first, _SPANS)
        return self.dropout(tokens + F.embedding(gaps, self.gaps)), users, minutes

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
