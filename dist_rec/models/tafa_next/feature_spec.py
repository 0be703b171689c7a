"""Which signals the re-ranker of a `tafa_next` has. That follows from its config and the data's sizes."""

from dataclasses import dataclass

from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.item_features import fact_count

_MOST_COLUMNS = 8  # of the catalogue that are told apart; further ones join them


@dataclass(frozen=True)
class Plan:
    """A view weighs a user's rows: all alike, the recent more, or the last alone."""

    views: tuple[str, ...]
    scores: tuple[tuple[str, str], ...]  # a table, and the view that is multiplied by it
    columns: int  # of the catalogue
    times: bool
    ratings: bool

    @classmethod
    def of(cls, config: TafaNextConfig, sizes: Sizes) -> "Plan":
        times, catalogue = config.reads_times(sizes), config.reads_catalogue(sizes)
        views = ("all", "recent", "last") if times else ("all",)
        wanted = {
            "transitions": views[1:] if config.transitions else (),
            "cooccurrence": views[:2] if config.cooccurrence else (),
            "likeness": views[:2] if catalogue else (),
        }
        scores = tuple((table, view) for table, own in wanted.items() for view in own)
        columns = min(sizes.catalogue_columns, _MOST_COLUMNS) if catalogue else 0
        return cls(views, scores, columns, times, config.ratings)

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(table for table, _ in self.scores))

    @property
    def width(self) -> int:
        """The features of a candidate."""
        of_items = fact_count(self.times, self.ratings, self.columns)
        of_users = 1 + 2 * self.times
        of_graph = 4 * ("cooccurrence" in self.tables)
        return len(self.scores) + of_graph + self.columns * len(self.views) + of_items + of_users
