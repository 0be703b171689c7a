"""POLAR's hyperparameters."""

from dataclasses import dataclass

from dist_rec.config import option
from dist_rec.models.base import PairConfig


@dataclass
class PolarConfig(PairConfig):
    terms: int | None = option(
        None, "terms read of an article; null follows the corpus, up to 64", at_least=8
    )
    alpha: float = option(1.0, "lower bound of the local weights", at_least=0)
    beta: float = option(0.25, "power of IDF in the global weights", at_least=0)
    local_weights: bool = option(True, "weigh a word by its part in its article")
    global_weights: bool = option(True, "weigh a word by its rarity in the corpus")
    dropout: float = option(0.2, "dropout on the hidden layer", at_least=0, below=1)
    loss: str = option(
        "auto",
        "auto is hinge where labels are graded, else cross-entropy",
        choices=("auto", "hinge", "cross_entropy"),
    )
    word_lr_scale: float = option(0.5, "the word vectors' share of lr; 0 freezes them", at_least=0)
    swap: bool = option(True, "in half of the steps, train with the two articles exchanged")
