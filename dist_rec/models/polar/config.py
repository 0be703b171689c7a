"""POLAR's hyperparameters."""

from dataclasses import dataclass

from dist_rec.config import option
from dist_rec.models.pair_network import PairConfig


@dataclass
class MatchingConfig(PairConfig):
    alpha: float = option(1.0, "lower bound of the local weights", at_least=0)
    beta: float = option(0.25, "power of IDF in the global weights", at_least=0)
    local_weights: bool = option(True, "weigh a word by its part in its article")
    global_weights: bool = option(True, "weigh a word by its rarity in the corpus")
    dropout: float = option(0.2, "dropout on the hidden layer", at_least=0, below=1)
    swap: bool = option(True, "in half of the steps, train with the two articles exchanged")
