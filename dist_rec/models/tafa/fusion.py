"""Late fusion (equation 3): attention between the two encoders, in a common space."""

import torch
from torch import Tensor, nn


class LateFusion(nn.Module):
    def __init__(self, review_dim: int, preference_dim: int, dim: int, value: str) -> None:
        super().__init__()
        self.from_reviews = nn.Linear(review_dim, dim)  # W6
        self.from_preference = nn.Linear(preference_dim, dim)  # W7
        self.score = nn.Linear(dim, 1)  # W5
        self.value = nn.Linear(dim, dim)  # Wv
        self.tanh_first = value == "paper"

    def forward(self, reviews: Tensor, preference: Tensor, silent: Tensor) -> Tensor:
        """`silent` marks users without reviews: all their weight goes to the preference encoder."""
        projected = torch.stack([self.from_reviews(reviews), self.from_preference(preference)])
        squashed = projected.tanh()
        absent = torch.stack([silent, torch.zeros_like(silent)]).unsqueeze(2)
        weights = self.score(squashed).masked_fill(absent, -torch.inf).softmax(0)
        values = self.value(squashed) if self.tanh_first else self.value(projected).tanh()
        return (weights * values).sum(0)
