"""`tafa_next`'s hyperparameters, beside those of `tafa_rank`."""

from dataclasses import dataclass

from dist_rec.config import option
from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa_next.ranking_config import RankingConfig

_FEW_AXES, _CHEAP_CELLS = 256, 2**21


@dataclass
class TafaNextConfig(RankingConfig):
    sequence_dim: int = option(128, "width of the transformer over the latest rows; 0: none", at_least=0)
    sequence_temperature: float = option(0.1, "the transformer's cosine is divided by this", above=0)
    window: int = option(16, "a user's latest rows that the transformer reads", at_least=1)
    dropout: float = option(
        0.4, "dropout on the transformer's input; half of this inside it", at_least=0, below=1
    )

    times: bool = option(True, "read the rows' order and times")
    ratings: bool = option(True, "read ratings and event types, and let a strong dislike lower similar items")
    catalogue: bool = option(True, "read the catalogue")
    catalogue_dim: int = option(256, "dimensions of the catalogue's features in the item vectors", at_least=0)

    rerank: bool = option(True, "order the candidates with a network fitted on validation rows")
    transitions: bool = option(True, "propose and score by which items follow which")
    cooccurrence: bool = option(True, "propose and score by which items the same users have")
    pool: int = option(100, "candidates that the vectors propose", at_least=1)

    def reads_times(self, sizes: Sizes) -> bool:
        return self.times and sizes.dated

    def reads_catalogue(self, sizes: Sizes) -> bool:
        return self.catalogue and sizes.catalogue_columns > 0

    def neighbours(self, sizes: Sizes) -> int:
        """Beside a `sequence` part, many axes of a large catalogue only add to the time of every search."""
        axes = super().neighbours(sizes)
        if self.neighbour_dim is not None or not self.sequence_width(sizes):
            return axes
        return min(axes, max(_FEW_AXES, _CHEAP_CELLS // sizes.items))

    def sequence_width(self, sizes: Sizes) -> int:
        return self.sequence_dim if self.reads_times(sizes) else 0
