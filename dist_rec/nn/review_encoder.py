"""The review encoder: words to reviews (equation 1), reviews to the user with early fusion (equation 2)."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.packing import Packed, pack
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.nn.attention import Attention
from dist_rec.nn.lstm import BiLstm


class PaddedReviews(NamedTuple):
    """A batch's reviews in a shape that does not depend on their lengths."""

    words: Tensor  # [words, reviews] ids, in which 0 is padding; a review may be all padding
    reviews: Tensor  # [reviews, users]: each user's, oldest first, by their columns in `words`
    counts: Tensor  # of each user's reviews

    def packed(self) -> "ReviewBatch | None":
        """Return the same reviews without the padding. They must be on the host."""
        counts = self.counts.numpy()
        columns = self.reviews.numpy().T[np.arange(len(self.reviews)) < counts[:, None]]
        words = self.words.numpy().T[columns]
        is_real = words > 0
        return ReviewBatch.of_words(Ragged.from_lengths(words[is_real], is_real.sum(1)), counts)


class ReviewBatch(NamedTuple):
    words: Packed  # each review's word ids
    reviews: Packed  # each writer's reviews, oldest first, by their columns in `words`
    writers: Tensor  # the batch's users who have a review, in the order of the columns of `reviews`

    @classmethod
    def of(cls, users: Histories, max_reviews: int, max_words: int) -> "ReviewBatch | None":
        assert users.tokens is not None
        rows = users.recent_reviews(max_reviews)
        return cls.of_words(users.tokens.take(rows.values, first=max_words), rows.lengths)

    @classmethod
    def of_words(cls, tokens: Ragged, counts: np.ndarray) -> "ReviewBatch | None":
        """`tokens` holds the reviews user by user, and `counts` says how many each has."""
        writers = np.flatnonzero(counts)
        if not len(writers):
            return None
        words = pack(tokens)
        reviews = pack(Ragged.from_lengths(np.argsort(words.order.numpy()), counts[writers]))
        return cls(words, reviews, torch.from_numpy(writers)[reviews.order])

    @staticmethod
    def silent(batch: "ReviewBatch | PaddedReviews | None", users: Tensor) -> Tensor:
        """For each row of `users`, whether that user has no review."""
        if isinstance(batch, PaddedReviews):
            return batch.counts == 0
        silent = torch.ones(len(users), dtype=torch.bool, device=users.device)
        return silent if batch is None else silent.index_fill_(0, batch.writers, False)


class Attended(NamedTuple):
    row: int  # of the user's history
    weight: float
    words: np.ndarray  # the weight of each word that was read


class ReviewEncoder(nn.Module):
    def __init__(self, words: int, word_dim: int, dim: int, preference_dim: int | None) -> None:
        """Without `preference_dim` there is no early fusion."""
        super().__init__()
        self.words = nn.Parameter(torch.zeros(words + 1, word_dim))
        self.word_lstm = BiLstm(word_dim, dim)
        self.word_attention = Attention(2 * dim)
        self.review_lstm = BiLstm(2 * dim, dim)
        self.review_attention = Attention(2 * dim)
        # W3 [a; e] is W3' a + W3'' e, and the second term is the same for all of a user's reviews.
        self.early_fusion = nn.Linear(preference_dim, 2 * dim, bias=False) if preference_dim else None
        self.dim = 2 * dim

    def forward(self, batch: ReviewBatch | PaddedReviews | None, preference: Tensor) -> Tensor:
        """s_u for each user of the batch; zero for one without reviews."""
        if isinstance(batch, PaddedReviews):
            return self._of_padded(batch, preference)
        summary = torch.zeros(len(preference), self.dim, device=preference.device)
        if batch is None:
            return summary
        reviews = self.word_attention(self.word_lstm.states(self.words, batch.words), batch.words)
        context = None
        if self.early_fusion is not None:
            context = self.early_fusion(preference.index_select(0, batch.writers))
        writers = self.review_attention(
            self.review_lstm.states(reviews, batch.reviews), batch.reviews, context
        )
        return summary.index_copy(0, batch.writers, writers)

    def _of_padded(self, batch: PaddedReviews, preference: Tensor) -> Tensor:
        lengths = (batch.words > 0).sum(0)
        states = self.word_lstm.padded_states(F.embedding(batch.words, self.words, padding_idx=0), lengths)
        reviews = F.embedding(batch.reviews, self.word_attention.of_padded(states, lengths))
        context = None if self.early_fusion is None else self.early_fusion(preference)
        states = self.review_lstm.padded_states(reviews, batch.counts)
        return self.review_attention.of_padded(states, batch.counts, context)

    def attention(
        self, user: Histories, max_reviews: int, max_words: int, preference: Tensor
    ) -> list[Attended]:
        """The weights of equations 1 and 2 for the reviews that are read of one user, on a CPU."""
        if (batch := ReviewBatch.of(user, max_reviews, max_words)) is None:
            return []
        states = self.word_lstm.states(self.words, batch.words)
        of_words = self.word_attention.weights(states, batch.words)[batch.words.by_sequence]
        by_column = np.split(of_words.numpy(), batch.words.starts[1:].numpy())
        states = self.review_lstm.states(self.word_attention(states, batch.words), batch.reviews)
        context = None if self.early_fusion is None else self.early_fusion(preference)
        weights = self.review_attention.weights(states, batch.reviews, context).tolist()
        rows, columns = (
            user.recent_reviews(max_reviews).values.tolist(),
            np.argsort(batch.words.order.numpy()),
        )
        return [Attended(row, w, by_column[c]) for row, w, c in zip(rows, weights, columns, strict=True)]
