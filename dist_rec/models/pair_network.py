"""What the networks that score pairs of articles share: word vectors, the losses, and a search vector."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.config import ModelConfig, option
from dist_rec.core.errors import CannotFit
from dist_rec.core.ragged import Ragged
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import ArticleModel, NewArticles
from dist_rec.models.base import Trained
from dist_rec.nn.word_vectors import bag_of_vectors, centred, idf, whitened
from dist_rec.parallel.row_blocks import ALONE
from dist_rec.parallel.world import World

_MOST_TERMS = 64


@dataclass
class PairConfig(ModelConfig):
    terms: int | None = option(
        None, "terms read of an article; null follows the corpus, up to 64", at_least=8
    )
    loss: str = option(
        "auto",
        "auto is hinge where labels are graded, else cross-entropy",
        choices=("auto", "hinge", "cross_entropy"),
    )
    word_lr_scale: float = option(0.5, "the word vectors' share of lr; 0 freezes them", at_least=0)
    near_negatives: float = option(
        0.15, "share of drawn negatives that are positives of the query's positives", at_least=0, below=1
    )


def default_terms(sizes: Sizes) -> int:
    return min(_MOST_TERMS, -(-sizes.typical_words // 8) * 8)


class PairNetwork(Trained, ArticleModel):
    documents: Tensor  # how many articles use each word

    def __init__(self, config: PairConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.terms = config.terms or default_terms(sizes)
        self.words = nn.Parameter(torch.zeros(sizes.words + 1, sizes.vector_dim), config.word_lr_scale > 0)
        self.register_buffer("documents", torch.zeros(sizes.words + 1))
        self._search_tables: tuple[Tensor, Tensor] | None = None

    @classmethod
    def check(cls, config: Any, sizes: Sizes) -> None:
        if sizes.items and not sizes.grades:
            raise CannotFit(
                "this model learns from links between articles, and the data has none; "
                "polar_hybrid can learn from the text alone"
            )

    @torch.no_grad()
    def initialise(self, data: TrainingData) -> None:
        self.documents.copy_(torch.from_numpy(data.word_documents()))
        self.words.copy_(centred(torch.from_numpy(data.word_vectors()), self.documents))

    def add_articles(self, new: NewArticles) -> None:
        self.documents += new.documents(self.sizes.words).to(self.documents.device)
        self._search_tables = None

    def parameter_groups(self) -> list[dict[str, Any]]:
        others = {"params": [weight for weight in self.parameters() if weight is not self.words]}
        words = {"params": [self.words], "lr_scale": self.config.word_lr_scale}
        return [others, words] if self.words.requires_grad else [others]

    @property
    def idf(self) -> Tensor:
        return idf(self.documents, self.sizes.items)

    @abstractmethod
    def batch(self, words: Tensor, worse_labels: Tensor, generator: torch.Generator) -> Any:
        """Make the input of `forward`. `words` is [3, triples, terms], with zeros beyond an article's end."""

    def loss(self, scores: Tensor, worse_labels: Tensor) -> Tensor:
        """`scores` are those of the triples' better articles, then of their worse ones."""
        better, worse = scores.float().chunk(2)
        if self.config.loss == "hinge" or (self.config.loss == "auto" and self.sizes.grades > 1):
            return F.relu(1 - better + worse).sum()
        return (F.softplus(-better) + F.softplus(torch.where(worse_labels > 0, -worse, worse))).sum() / 2

    def no_loss(self) -> Tensor:
        """The loss of an empty batch. DDP needs every weight's gradient from every rank."""
        return 0 * torch.stack([weight.sum() for weight in self.parameters()]).sum()

    def embedding(self, corpus: Ragged, world: World = ALONE) -> np.ndarray:
        tables = self._search_tables or (whitened(self.words, self.documents), self.idf.cpu())
        # A loaded model's weights cannot change, so each new text need not fetch and whiten them again.
        if not any(weight.requires_grad for weight in self.parameters()):
            self._search_tables = tables
        return bag_of_vectors(corpus, *tables, world)
