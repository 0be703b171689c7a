"""TAFA written straight from its equations: dense rows, padded batches, packed bidirectional LSTMs.

It shares no arithmetic with `dist_rec.models.tafa`, so it serves as the reference for outputs and
gradients, and as the baseline for speed.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa.config import TafaConfig


class PlainBatch(NamedTuple):
    ratings: Tensor  # users x items
    words: Tensor  # reviews x words, padded
    lengths: Tensor  # of each review
    counts: list[int]  # each user's reviews


def plain_batch(users: Histories, config: TafaConfig, sizes: Sizes) -> PlainBatch:
    ratings = torch.zeros(len(users), sizes.items)
    reviews, counts = [], []
    for user in range(len(users)):
        rows = range(users.items.offsets[user], users.items.offsets[user + 1])
        ratings[user, [int(users.items.values[row]) for row in rows if users.liked[row]]] = 1
        written = [users.tokens[row] for row in rows if len(users.tokens[row])] if users.tokens else []
        written = written[-(config.max_reviews or sizes.typical_reviews) :]
        reviews += [
            torch.tensor(words[: config.max_words or sizes.typical_words]).long() for words in written
        ]
        counts.append(len(written))
    words = pad_sequence(reviews, batch_first=True) if reviews else torch.zeros(0, 0, dtype=torch.long)
    return PlainBatch(ratings, words, torch.tensor([len(review) for review in reviews]), counts)


def _mlp(inputs: int, hidden: int, outputs: int, layers: int) -> nn.Sequential:
    if layers == 1:
        return nn.Sequential(nn.Linear(inputs, outputs))
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _contextualise(lstm: nn.LSTM, padded: Tensor, lengths: Tensor) -> Tensor:
    packed = pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(lstm(packed)[0], batch_first=True)[0]


def _attend(scores: Tensor, states: Tensor, lengths: Tensor) -> Tensor:
    beyond = torch.arange(states.shape[1]) >= lengths[:, None]
    weights = scores.squeeze(2).masked_fill(beyond.to(scores.device), -torch.inf).softmax(1)
    return torch.bmm(weights.unsqueeze(1), states).squeeze(1)


class PlainTafa(nn.Module):
    def __init__(self, config: TafaConfig, sizes: Sizes, counts: np.ndarray) -> None:
        super().__init__()
        self.config, self.sizes = config, sizes
        self.l2 = min(30, 40_000 / sizes.users) if config.l2 is None else config.l2
        self.text = config.reviews and sizes.words > 0
        e, h, f = config.encoder_dim, 2 * config.lstm_dim, config.fusion_dim
        self.encoder = _mlp(sizes.items, e, e, config.layers)
        width = e
        if self.text:
            self.embedding = nn.Embedding(sizes.words + 1, sizes.vector_dim)
            self.word_lstm = nn.LSTM(sizes.vector_dim, h // 2, bidirectional=True, batch_first=True)
            self.review_lstm = nn.LSTM(h, h // 2, bidirectional=True, batch_first=True)
            self.w1, self.w2 = nn.Linear(h, h), nn.Linear(h, 1, bias=False)
            self.w3, self.w4 = nn.Linear(h + e * config.fusion, h), nn.Linear(h, 1, bias=False)
            width = f if config.fusion else e + h
            if config.fusion:
                self.w5, self.w6, self.w7, self.wv = (
                    nn.Linear(f, 1),
                    nn.Linear(h, f),
                    nn.Linear(e, f),
                    nn.Linear(f, f),
                )
        self.mse = _mlp(width, width, sizes.items, config.layers)
        self.nce = _mlp(width, width, sizes.items, config.layers) if config.nce else None
        count = torch.tensor(counts).clamp(min=1).double()
        if config.nce_target == "paper":
            target = torch.log(counts.sum() / count)
        else:
            target = torch.log(sizes.users / count**config.nce_root).clamp(min=0)
        self.target = nn.Buffer(target.float(), persistent=False)

    def fused(self, batch: PlainBatch) -> Tensor:
        e = F.relu(self.encoder(F.dropout(batch.ratings, self.config.dropout, self.training)))
        if not self.text:
            return e
        counts = torch.tensor(batch.counts)
        writes = (counts > 0).to(e.device)
        s = e.new_zeros(len(e), 2 * self.config.lstm_dim)
        if len(batch.words):
            t = _contextualise(self.word_lstm, self.embedding(batch.words), batch.lengths)
            a = _attend(self.w2(torch.tanh(self.w1(t))), t, batch.lengths)  # equation 1
            a = pad_sequence([part for part in a.split(batch.counts) if len(part)], batch_first=True)
            a = _contextualise(self.review_lstm, a, counts[counts > 0])
            seen = torch.cat([a, e[writes, None].expand(-1, a.shape[1], -1)], 2) if self.config.fusion else a
            s[writes] = _attend(self.w4(torch.tanh(self.w3(seen))), a, counts[counts > 0])  # equation 2
        if not self.config.fusion:
            return torch.cat([e, s], 1)
        from_s, from_e = self.w6(s), self.w7(e)  # equation 3
        alpha_s = self.w5(torch.tanh(from_s)).masked_fill(~writes[:, None], -torch.inf)
        alpha = torch.cat([alpha_s, self.w5(torch.tanh(from_e))], 1).softmax(1)
        if self.config.fusion_value == "paper":
            v_s, v_e = self.wv(torch.tanh(from_s)), self.wv(torch.tanh(from_e))
        else:
            v_s, v_e = torch.tanh(self.wv(from_s)), torch.tanh(self.wv(from_e))
        return alpha[:, :1] * v_s + alpha[:, 1:] * v_e

    def scores(self, batch: PlainBatch) -> Tensor:
        return self.mse(self.fused(batch))

    def forward(self, batch: PlainBatch) -> Tensor:
        """The loss for each user, with the penalty."""
        v, r = self.fused(batch), batch.ratings
        errors = [self.mse(v) - r] + ([self.nce(v) - r * self.target] if self.nce else [])
        if self.config.loss == "paper":
            penalty = sum(weight.square().sum() for weight in self.parameters()) / self.sizes.users
            return sum(error.norm(dim=1).mean() for error in errors) + self.l2 * penalty
        layers = [layer for part in (self.encoder, self.mse, self.nce or []) for layer in part]
        penalty = sum(layer.weight.square().mean() for layer in layers if isinstance(layer, nn.Linear))
        return sum(error.square().mean() for error in errors) + self.l2 * penalty


def plain_layout(tuned: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tuned model's weights, or their gradients, under the plain model's names and shapes."""
    last = 2 if "preference.second.weight" in tuned else 0
    renames = {
        "preference.second.": "encoder.2.",
        "preference.": "encoder.0.",
        "reviews.words": "embedding.weight",
        "reviews.word_attention.hidden.": "w1.",
        "reviews.word_attention.score.": "w2.",
        "reviews.review_attention.hidden.": "w3.",
        "reviews.review_attention.score.": "w4.",
        "fusion.score.": "w5.",
        "fusion.from_reviews.": "w6.",
        "fusion.from_preference.": "w7.",
        "fusion.value.": "wv.",
        **{f"{head}_head.hidden.": f"{head}." for head in ("mse", "nce")},
        **{f"{head}_head.out.": f"{head}.{last}." for head in ("mse", "nce")},
    }
    plain = {}
    for name, value in tuned.items():
        if "_lstm." in name:
            plain[name.removeprefix("reviews.")] = value
        elif prefix := next((prefix for prefix in renames if name.startswith(prefix)), None):
            plain[renames[prefix] + name.removeprefix(prefix)] = value
    plain["encoder.0.weight"] = plain["encoder.0.weight"].T
    if "reviews.early_fusion.weight" in tuned:
        plain["w3.weight"] = torch.cat([plain["w3.weight"], tuned["reviews.early_fusion.weight"]], 1)
    return plain
