"""Which features the re-ranker has, and the constants that they are computed with."""

from dataclasses import dataclass
from typing import NamedTuple

from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.item_features import item_feature_count

_MOST_COLUMNS = 8  # of the catalogue that are told apart; further ones join them


class FeatureConstants(NamedTuple):
    """A saved model records these, so that a change of a default here leaves its lists as they were."""

    proposals: int = 25  # by each sparse score, and of the cold items
    trending_items: int = 25
    cold_rows: int = 5  # an item with fewer is cold
    recent_rows: int = 20  # of a history, that the `recent` weighting reads
    row_decay: float = 0.6  # of a row's weight in it, for each later row
    time_decay: float = 30 * 86_400  # seconds in which that weight falls by a factor of e
    least_time_decay: float = 0.3
    score_scale: float = 4
    hop_items: int = 100  # a user's best by co-occurrence, whose own neighbours are scored
    hop_scale: float = 0.1
    overlap_power: float = 0.25  # of the co-occurrences, so that many weak ties outweigh a strong one


@dataclass(frozen=True)
class FeatureSpec:
    """It follows from the config and the data's sizes."""

    weightings: tuple[str, ...]  # of a history: all rows alike, the recent ones more, or the last alone
    scores: tuple[tuple[str, str], ...]  # a table, and the weighting that is multiplied by it
    columns: int  # of the catalogue
    times: bool
    ratings: bool

    @classmethod
    def of(cls, config: TafaNextConfig, sizes: Sizes) -> "FeatureSpec":
        times = config.reads_times(sizes)
        catalogue = config.reads_catalogue(sizes)
        weightings = ("all", "recent", "last") if times else ("all",)
        wanted = {
            "transitions": weightings[1:] if config.transitions else (),
            "cooccurrence": weightings[:2] if config.cooccurrence else (),
            "likeness": weightings[:2] if catalogue else (),  # content similarity, by its stored name
        }
        scores = tuple((table, weighting) for table, own in wanted.items() for weighting in own)
        columns = min(sizes.catalogue_columns, _MOST_COLUMNS) if catalogue else 0
        return cls(weightings, scores, columns, times, config.ratings)

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(table for table, _ in self.scores))

    @property
    def width(self) -> int:
        """The number of a candidate's features, beside the scores of the vectors' parts."""
        of_items = item_feature_count(self.times, self.ratings, self.columns)
        of_users = 3 if self.times else 1
        of_graph = 4 if "cooccurrence" in self.tables else 0
        return len(self.scores) + of_graph + self.columns * len(self.weightings) + of_items + of_users
