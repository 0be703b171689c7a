"""Which features the re-ranker has, and the constants that they are computed with."""

from dataclasses import dataclass
from typing import NamedTuple

from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa_next.config import TafaNextConfig

HABIT_FEATURES = 54  # of the pair, the user and the item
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


class LogConstants(NamedTuple):
    """The further constants of a model that reads repeats."""

    own_items: int = 150  # proposed
    neighbours: int = 200  # nearest sessions or users
    query_decay: float = 0.7  # of a row's weight in the search for them, for each later basket
    vote_decay: float = 0.75  # of a neighbour's vote, for each basket between its two rows
    backward_votes: float = 0.7
    vote_scale: float = 100


@dataclass(frozen=True)
class FeatureSpec:
    """It follows from the config and the data's sizes."""

    weightings: tuple[str, ...]  # of a history: all rows alike, the recent ones more, or the last alone
    scores: tuple[tuple[str, str], ...]  # a table, and the weighting that is multiplied by it
    columns: int  # of the catalogue
    times: bool
    ratings: bool
    baskets: bool
    repeats: bool  # whether it reads logs, and has the features of habits
    anonymous: bool  # whether those are short sessions
    profiles: bool

    @classmethod
    def of(cls, config: TafaNextConfig, sizes: Sizes) -> "FeatureSpec":
        times = config.reads_times(sizes)
        catalogue = config.reads_catalogue(sizes)
        weightings = ("all", "recent", "last") if times else ("all",)
        repeats = config.reads_repeats(sizes)
        anonymous = repeats and sizes.anonymous
        wanted = {
            "transitions": weightings[1:] if config.transitions else (),
            "cooccurrence": weightings[:2] if config.cooccurrence else (),
            "likeness": weightings[:2] if catalogue else (),  # content similarity, by its stored name
            "successors": weightings[1:] if config.transitions and anonymous else (),
            "predecessors": weightings[1:] if config.transitions and anonymous else (),
            "votes": ("recent" if times else "all",) if repeats else (),  # of the nearest sessions; no table
        }
        scores = tuple((table, weighting) for table, own in wanted.items() for weighting in own)
        columns = min(sizes.catalogue_columns, _MOST_COLUMNS) if catalogue else 0
        profiles = config.reads_profiles(sizes)
        return cls(
            weightings, scores, columns, times, config.ratings, config.baskets, repeats, anonymous, profiles
        )

    @property
    def starts_from_counts(self) -> bool:
        """Whether the re-ranker corrects the count network's score, and not that of the vectors."""
        return self.repeats and not self.anonymous

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(table for table, _ in self.scores if table != "votes"))

    @property
    def habit_width(self) -> int:
        """The features of habits come with the two scores that the counts give."""
        return HABIT_FEATURES + 2 if self.repeats else 0

    @property
    def item_width(self) -> int:
        return 2 + 2 * self.ratings + 2 * self.columns + 9 * self.times

    @property
    def width(self) -> int:
        """The number of a candidate's features, beside the scores of the vectors' parts."""
        of_items = self.item_width
        of_users = 3 if self.times else 1
        of_graph = 4 if "cooccurrence" in self.tables else 0
        of_columns = self.columns * len(self.weightings)
        return (
            self.habit_width + self.profiles + of_items + of_users + len(self.scores) + of_graph + of_columns
        )
