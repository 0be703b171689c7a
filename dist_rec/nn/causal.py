"""Causal self-attention over users' rows that lie end to end, so that short histories need no padding."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MASKED = -1e4


def in_chunks(rows: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """[chunks, window, ...], and each chunk after the one before it, as [chunks, 2 * window, ...]."""
    spare = window - len(rows) % window
    padded = F.pad(rows, (0, 0) * (rows.dim() - 1) + (window, spare)).unflatten(0, (-1, window))
    return padded[1:], torch.cat([padded[:-1], padded[1:]], dim=1)


def rows_back(window: int, device: torch.device) -> Tensor:
    """[window, 2 * window]: how far a row of a chunk is after each row that `in_chunks` pairs it with."""
    places = torch.arange(2 * window, device=device)
    return places[window:, None] - places


def causal_mask(users: Tensor, window: int) -> Tensor:
    """A bias that lets a row see itself and its user's rows before it, `window` in all."""
    own, others = in_chunks(users + 1, window)
    back = rows_back(window, users.device)
    is_visible = (own[:, :, None] == others[:, None, :]) & (back >= 0) & (back < window)
    return (~is_visible)[:, None] * _MASKED


class Dropout(nn.Dropout):
    """On a CPU, torch's draws take as long as a layer's products. This cuts each draw into four."""

    def forward(self, rows: Tensor) -> Tensor:
        if not (self.training and self.p and rows.is_cpu):
            return super().forward(rows)
        draws = torch.empty(-(-rows.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        noise = draws.view(torch.int16)[: rows.numel()].view(rows.shape).float()
        is_kept = noise.ge_(self.p * 2**16 - 2**15)
        return rows * is_kept.div_(1 - self.p).to(rows.dtype)


class CausalBlock(nn.Module):
    """A transformer layer that normalises first."""

    def __init__(self, dim: int, heads: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.to_attention = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.from_attention = nn.Sequential(nn.Linear(dim, dim), Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, dim),
            Dropout(dropout),
        )

    def forward(self, rows: Tensor, bias: Tensor) -> Tensor:
        """`bias` is added to the attention's logits: [chunks, heads or 1, window, 2 * window]."""
        window = bias.shape[2]
        queries, keys, values = self.to_attention(rows).unflatten(1, (3, self.heads, -1)).unbind(1)
        queries = in_chunks(queries * queries.shape[2] ** -0.5, window)[0].transpose(1, 2)
        keys, values = (in_chunks(part, window)[1].transpose(1, 2) for part in (keys, values))
        weights = (queries @ keys.transpose(2, 3) + bias).softmax(3)
        attended = (weights @ values).transpose(1, 2).flatten(2).flatten(0, 1)[: len(rows)]
        return self._after_attention(rows, attended)

    def latest(self, windows: Tensor, bias: Tensor) -> Tensor:
        """What `forward` gives for the first row of each of [users, window, dim], which run back in time.

        `bias` is [users, heads, window]. With one query for a user, the keys' and the values' weights can be
        applied to the query and to the weighted sum, and not to every row.
        """
        norm, linear = self.to_attention[0], cast(nn.Linear, self.to_attention[1])
        normed = norm(windows)
        to_queries, to_keys, to_values = linear.weight.unflatten(0, (3, self.heads, -1))
        query_bias, _, value_bias = linear.bias.unflatten(0, (3, self.heads, -1))
        queries = torch.einsum("ud,hed->uhe", normed[:, 0], to_queries) + query_bias
        asked = torch.einsum("uhe,hed->uhd", queries * queries.shape[2] ** -0.5, to_keys)
        weights = (asked @ normed.transpose(1, 2) + bias).softmax(2)
        attended = torch.einsum("uhd,hed->uhe", weights @ normed, to_values) + value_bias
        return self._after_attention(windows[:, 0], attended.flatten(1))

    def _after_attention(self, rows: Tensor, attended: Tensor) -> Tensor:
        rows = rows + self.from_attention(attended)
        return rows + self.feed_forward(rows)


def latest_places(starts: Tensor, rows: int, window: int) -> tuple[Tensor, Tensor]:
    """[users, window]: each user's rows from the latest back, counted from 1, and 0 where they run out.

    The second tensor is the bias that hides the latter.
    """
    ends = F.pad(starts, (0, 1), value=rows)[1:]
    places = ends[:, None] - torch.arange(window, device=starts.device)
    is_missing = places <= starts[:, None]
    return places.masked_fill(is_missing, 0), is_missing * _MASKED


def last_rows(rows: Tensor, starts: Tensor) -> Tensor:
    """Each user's last row, or zeros if they have none."""
    ends = F.pad(starts, (0, 1), value=len(rows))[1:]
    return F.pad(rows, (0, 0, 1, 0))[ends * (ends > starts)]
