"""The hyperparameters of `tafa_next`. configs/model/tafa_rank.yaml switches some of them off."""

from dataclasses import dataclass

from dist_rec.config import ModelConfig, option
from dist_rec.data.prepared import Sizes

_MOST_NEIGHBOUR_DIM = 1024
_MOST_NEIGHBOUR_CELLS = 2**28
_ITEMS_PER_AXIS = 7
_FEW_AXES = 256
_CHEAP_CELLS = 2**21
_MOST_UNSAMPLED = 2**13
_MOST_NEGATIVES = 2**13
_ITEMS_PER_NEGATIVE = 8
_FEWEST_ROW_NEGATIVES = 512
_ITEMS_PER_ROW_NEGATIVE = 24
_DROPOUT = "dropout on the transformer's input, and half of it inside; null is 0.4, or 0.2 for sessions"
_TEMPERATURE = "the cosine is divided by this; null follows the catalogue, from 0.2 down to 0.1"


@dataclass
class TafaNextConfig(ModelConfig):
    dim: int = option(256, "width of the learned vectors", at_least=1)
    temperature: float | None = option(None, _TEMPERATURE, above=0)
    popularity: float = option(0.6, "weight of log popularity in training; the blend refits it", at_least=0)
    hidden: float = option(
        0.5, "mean share of a user's items that is hidden; 0 predicts the visible ones", at_least=0, below=1
    )
    disliked_input: float = option(0.5, "weight of a low-rated item in the input", at_least=0)
    disliked_target: float = option(0.3, "weight of a low-rated item as a target", at_least=0)
    negatives: int | None = option(
        None,
        "items drawn for a step's softmax; 0 takes all, and null draws a share of a large catalogue",
        at_least=0,
    )
    tied: bool = option(True, "one item table for the encoder and the decoder")

    text_dim: int = option(128, "directions of the reviews' TF-IDF that are kept", at_least=1)
    item_text: bool = option(True, "an item's vector reads its reviews")
    text_only: float = option(
        0.1, "share of items that a step knows by their text alone, as new items are", at_least=0, below=1
    )
    user_text: bool = option(True, "a user's vector reads their reviews, as bags of words")
    sentences: bool = option(True, "read the sentence vectors too, if the data was prepared with encoder=")

    lstm: bool = option(False, "also read the user's reviews with TAFA's review encoder")
    lstm_dim: int = option(64, "width of each direction of its LSTMs", at_least=1)
    fusion: bool = option(True, "join it by TAFA's early and late fusion; false adds a projection")
    nce: float = option(0.0, "weight of TAFA's NCE head in the loss; 0 leaves it out", at_least=0)

    neighbour_dim: int | None = option(
        None, "rank of the closed-form score; null follows the catalogue, 0 leaves it out", at_least=0
    )
    trend: bool = option(True, "score how an item does in the newest rows against all of them")
    blend: bool = option(True, "fit the weights of the scores on validation rows")

    sequence_dim: int = option(128, "width of the transformer over the latest rows; 0: none", at_least=0)
    sequence_temperature: float | None = option(
        None, "the transformer's cosine is divided by this; null is 0.1, or 0.07 for sessions", above=0
    )
    window: int = option(16, "a user's latest baskets that the transformer reads", at_least=1)
    dropout: float | None = option(None, _DROPOUT, at_least=0, below=1)

    times: bool = option(True, "read the rows' order and times")
    baskets: bool = option(True, "the rows of one order, or of one moment, have no order")
    repeats: bool = option(True, "learn when users come back to an item, if the data shows that they do")
    ratings: bool = option(True, "read ratings and event types, and let a strong dislike lower similar items")
    catalogue: bool = option(True, "read the catalogue")
    catalogue_dim: int = option(256, "dimensions of the catalogue's features in the item vectors", at_least=0)
    profiles: bool = option(True, "give the re-ranker the lift of the user's profile")
    cold_items: bool = option(True, "score items without rows even if catalogue and rerank are off")

    rerank: bool = option(True, "order the candidates with a network fitted on validation rows")
    transitions: bool = option(True, "propose and score by which items follow which")
    cooccurrence: bool = option(True, "propose and score by which items the same users have")
    pool: int = option(100, "candidates that the vectors propose", at_least=1)

    def reads_times(self, sizes: Sizes) -> bool:
        return self.times and sizes.dated

    def reads_repeats(self, sizes: Sizes) -> bool:
        return self.repeats and self.rerank and (sizes.lists_repeats or sizes.anonymous)

    def reads_profiles(self, sizes: Sizes) -> bool:
        return self.profiles and self.rerank and sizes.has_profiles

    def reads_catalogue(self, sizes: Sizes) -> bool:
        return self.catalogue and sizes.catalogue_columns > 0

    @property
    def scores_cold_items(self) -> bool:
        """Whether it scores the catalogue's items that have no rows like the others."""
        return self.cold_items or self.catalogue or self.rerank

    def sequence_width(self, sizes: Sizes) -> int:
        return self.sequence_dim if self.reads_times(sizes) else 0

    def sentence_width(self, sizes: Sizes) -> int:
        return sizes.sentence_dim if self.sentences else 0

    def temperature_for(self, sizes: Sizes) -> float:
        """Cosines are bounded, and it takes a wider range of scores to pick a few items from many."""
        return self.temperature or min(0.2, max(0.1, 0.2 * (4096 / sizes.items) ** 0.3))

    def sequence_temperature_for(self, sizes: Sizes) -> float:
        """The next page of a session is far more certain than a customer's next purchase."""
        return self.sequence_temperature or (0.07 if sizes.anonymous else 0.1)

    def dropout_for(self, sizes: Sizes) -> float:
        return (0.2 if sizes.anonymous else 0.4) if self.dropout is None else self.dropout

    def drawn(self, sizes: Sizes) -> int:
        """Return the number of negatives, or 0 if the softmax is over the whole catalogue."""
        if self.negatives is not None:
            return self.negatives
        if sizes.items <= _MOST_UNSAMPLED:
            return 0
        return self.drawn_for_rows(sizes) or min(_MOST_NEGATIVES, sizes.items // _ITEMS_PER_NEGATIVE)

    def drawn_for_rows(self, sizes: Sizes) -> int:
        """Return the transformer's negatives, or 0 for all. It has a softmax for every basket."""
        if self.negatives is not None:
            return self.negatives
        if not self.sequence_width(sizes) or sizes.items <= 2 * _FEWEST_ROW_NEGATIVES:
            return 0
        return min(_MOST_NEGATIVES, max(_FEWEST_ROW_NEGATIVES, sizes.items // _ITEMS_PER_ROW_NEGATIVE))

    def neighbours(self, sizes: Sizes) -> int:
        if self.neighbour_dim is not None:
            return min(sizes.items, self.neighbour_dim)
        # Beside a transformer, many axes only add to the time of every search.
        cells = _CHEAP_CELLS if self.sequence_width(sizes) else _MOST_NEIGHBOUR_CELLS
        affordable = max(_FEW_AXES, cells // sizes.items)
        return min(_MOST_NEIGHBOUR_DIM, affordable, sizes.items // _ITEMS_PER_AXIS)
