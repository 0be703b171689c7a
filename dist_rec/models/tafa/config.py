"""TAFA's hyperparameters."""

from dataclasses import dataclass

from dist_rec.config import ModelConfig, option

_SOURCES = ("released", "paper")


@dataclass
class TafaConfig(ModelConfig):
    encoder_dim: int = option(500, "width of the preference encoder", at_least=1)
    lstm_dim: int = option(64, "width of each direction of the LSTMs", at_least=1)
    fusion_dim: int = option(256, "width of the fused vector", at_least=1)
    dropout: float = option(0.5, "dropout on the user's items", at_least=0, below=1)
    l2: float | None = option(
        None, "lambda, the weight penalty; null follows the number of users", at_least=0
    )
    max_reviews: int | None = option(None, "latest reviews read; null is the 85th percentile", at_least=1)
    max_words: int | None = option(None, "words read of a review; null is the 85th percentile", at_least=1)

    reviews: bool = option(True, "use the review encoder")
    nce: bool = option(True, "use the NCE head")
    fusion: bool = option(True, "early and late fusion; false concatenates the two encoders")

    # Where the authors' released code departs from their paper. docs/tafa.md sets the two side by side.
    layers: int = option(1, "layers of the preference encoder and the heads; the paper has 2", choices=(1, 2))
    nce_target: str = option("released", "the NCE head's target", choices=_SOURCES)
    nce_root: float = option(1.0, "power of an item's count in the released target", above=0)
    fusion_value: str = option("released", "where late fusion's value takes its tanh", choices=_SOURCES)
    loss: str = option("released", "mean squared errors, or the paper's norms", choices=_SOURCES)
