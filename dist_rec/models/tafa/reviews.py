"""The review encoder: words to reviews (equation 1), reviews to the user with early fusion (equation 2).

Tensor names end in their shapes: T steps, N sequences, D features.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.data.buckets import Buckets, bucket
from dist_rec.data.histories import Histories
from dist_rec.data.ragged import Ragged

# What one more LSTM step costs, in sequences. A GPU step is nearly all launch time.
_STEP_OVERHEAD = {"cpu": 8, "cuda": 1024}


class ReviewBatch(NamedTuple):
    words: Buckets  # each review's word ids
    reviews: Buckets  # each writer's reviews, oldest first, by their columns in `words`
    writers: Tensor  # the batch's users who have a review, in the order of the columns of `reviews`

    @classmethod
    def of(cls, users: Histories, max_reviews: int, max_words: int, device: str) -> "ReviewBatch | None":
        assert users.tokens is not None
        rows = users.recent_reviews(max_reviews)
        writers = np.flatnonzero(rows.lengths)
        if not len(writers):
            return None
        words = bucket(users.tokens.take(rows.values, first=max_words), _STEP_OVERHEAD[device])
        columns = Ragged.from_lengths(words.place.numpy(), rows.lengths[writers])
        reviews = bucket(columns, _STEP_OVERHEAD[device])
        return cls(words, reviews, torch.from_numpy(writers)[reviews.order])


class _Mirror(torch.autograd.Function):
    """Permute rows by a permutation that is its own inverse, so the gradient is a gather too."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, rows: Tensor, mirror: Tensor) -> Tensor:
        ctx.save_for_backward(mirror)
        return rows.index_select(0, mirror)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].index_select(0, ctx.saved_tensors[0]), None  # type: ignore[attr-defined]


class BiLstm(nn.Module):
    """Two one-way LSTMs on right-padded grids, the second reading each sequence reversed.

    Padding only ever follows a sequence, so it cannot reach a real step. That makes packing, which
    has no fused CPU kernel, unnecessary.
    """

    def __init__(self, inputs: int, dim: int) -> None:
        super().__init__()
        self.ahead, self.behind = nn.LSTM(inputs, dim), nn.LSTM(inputs, dim)

    def forward(self, table: Tensor, layout: Buckets) -> Iterator[Tensor]:
        """For each grid, the states over the rows of `table` that its cells name."""
        cells = [steps * sequences for steps, sequences in layout.shapes]
        # One lookup, as each would allocate a whole gradient for the table.
        grids = table.float().index_select(0, torch.cat([layout.forward, layout.backward])).split(cells * 2)
        for number, (shape, mirror) in enumerate(zip(layout.shapes, layout.mirrors, strict=True)):
            # Autocast may give cuDNN's LSTM float16, in which these small gradients would vanish.
            with torch.autocast(table.device.type, enabled=False):
                ahead_TND, _ = self.ahead(grids[number].unflatten(0, shape))
                behind_TND, _ = self.behind(grids[len(cells) + number].unflatten(0, shape))
            behind_TND = _Mirror.apply(behind_TND.flatten(0, 1), mirror).unflatten(0, shape)
            yield torch.cat([ahead_TND, behind_TND], dim=2)


class Attention(nn.Module):
    """Additive attention over the steps of each sequence."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.hidden, self.score = nn.Linear(dim, dim), nn.Linear(dim, 1)

    def forward(self, states_TND: Tensor, padding_TN: Tensor, context_ND: Tensor | None = None) -> Tensor:
        hidden_TND = self.hidden(states_TND)
        if context_ND is not None:
            hidden_TND = hidden_TND + context_ND
        scores_TN = self.score(hidden_TND.tanh()).squeeze(2).masked_fill(padding_TN, -torch.inf)
        return (scores_TN.softmax(0).unsqueeze(2) * states_TND).sum(0)


class ReviewEncoder(nn.Module):
    def __init__(self, words: int, word_dim: int, dim: int, preference_dim: int | None) -> None:
        """Without `preference_dim` there is no early fusion."""
        super().__init__()
        self.words = nn.Parameter(torch.zeros(words + 1, word_dim))
        self.word_lstm, self.word_attention = BiLstm(word_dim, dim), Attention(2 * dim)
        self.review_lstm, self.review_attention = BiLstm(2 * dim, dim), Attention(2 * dim)
        # W3 [a; e] is W3' a + W3'' e, and the second term is the same for all of a user's reviews.
        self.early_fusion = nn.Linear(preference_dim, 2 * dim, bias=False) if preference_dim else None
        self.dim = 2 * dim

    def forward(self, batch: ReviewBatch | None, preference: Tensor) -> Tensor:
        """s_u for each user of the batch; zero for one without reviews."""
        summary = torch.zeros(len(preference), self.dim, device=preference.device)
        if batch is None:
            return summary
        word_states = self.word_lstm(self.words, batch.words)
        reviews = torch.cat(list(map(self.word_attention, word_states, batch.words.padding)))

        contexts = [None] * len(batch.reviews.shapes)
        if self.early_fusion is not None:
            context = self.early_fusion(preference.index_select(0, batch.writers))
            contexts = context.split([sequences for _, sequences in batch.reviews.shapes])
        review_states = self.review_lstm(reviews, batch.reviews)
        writers = torch.cat(list(map(self.review_attention, review_states, batch.reviews.padding, contexts)))
        return summary.index_copy(0, batch.writers, writers)
