"""Which ratings are likes. The ratings show their scale, or else the user must name it."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import FIVE_STAR_THRESHOLD, DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.histories import TRAIN


class Scale(NamedTuple):
    """What is known of some ratings."""

    lowest: float
    highest: float
    whole: bool  # whether all are whole numbers
    highest_trained: float | None  # among the rows that the input does not hold out
    rows: int
    rows_above_five: int

    @classmethod
    def of(cls, rows: pa.Table) -> "Scale | None":
        """Of the rows that have a user and an item, as a line of totals has not; None if none is rated."""
        rows = rows.select(["rating", "split"]).filter(
            pc.and_(rows["user_id"].is_valid(), rows["item_id"].is_valid())
        )
        ratings = rows["rating"]
        if ratings.null_count == len(ratings):
            return None
        trained = ratings.filter(pc.equal(rows["split"].fill_null(TRAIN), TRAIN))
        return cls(
            lowest=pc.min(ratings).as_py(),
            highest=pc.max(ratings).as_py(),
            whole=pc.all(pc.equal(ratings, pc.floor(ratings))).as_py(),
            highest_trained=pc.max(trained).as_py(),
            rows=len(ratings) - ratings.null_count,
            rows_above_five=pc.sum(pc.greater(ratings, 5)).as_py(),
        )

    @classmethod
    def covering(cls, scales: Iterable["Scale"]) -> "Scale":
        lowest, highest, whole, trained, rows, above_five = zip(*scales, strict=True)
        highest_trained = max((rating for rating in trained if rating is not None), default=None)
        return cls(min(lowest), max(highest), all(whole), highest_trained, sum(rows), sum(above_five))

    def __str__(self) -> str:
        return f"from {self.lowest:g} to {self.highest:g}"

    @property
    def is_thumbs(self) -> bool:
        """1 is a like, and 0 or -1 is not. Booleans are read so."""
        return self.whole and self.lowest >= -1 and self.highest <= 1

    @property
    def usual_threshold(self) -> float | None:
        """The highest rating that is no like, if the scale is plain."""
        if self.is_thumbs:
            return 0.0
        if self.lowest >= 0 and self.highest <= 5:
            return FIVE_STAR_THRESHOLD
        # Ratings are mostly high. Counts are mostly low, and so are five stars with a stray 10.
        if self.lowest > 0 and self.highest == 10 and 2 * self.rows_above_five > self.rows:
            return 2 * FIVE_STAR_THRESHOLD
        return None


def threshold(header: str, scale: Scale, options: DataOptions) -> float:
    """A rating above this is a like."""
    above = scale.usual_threshold if options.positive_above is None else options.positive_above
    if above is None:
        raise DistRecError(
            f"the values of {header!r} run {scale}, which does not show which are likes. "
            + _readings(header, scale, options)
        )
    return above


def check_guess(header: str, scale: Scale, above: float, options: DataOptions) -> None:
    """A header such as `score` may hold anything, so it is doubted if it leaves nothing to learn from."""
    if scale.highest_trained is None or scale.highest_trained <= above:
        raise DistRecError(
            f"the values of {header!r} run {scale}, and no training row's is above {above:g}. "
            + _readings(header, scale, options)
        )


def _readings(header: str, scale: Scale, options: DataOptions) -> str:
    """The keys for each thing that the values could be."""
    advice = "For ratings, set positive_above= to the highest that is no like"
    for top in 10, 20, 100:
        if top / 2 < scale.highest <= top:
            advice += f", such as positive_above={top * FIVE_STAR_THRESHOLD / 5:g} out of {top}"
    if scale.lowest in (0, -1) and options.unrated is None:
        advice += f", and unrated={scale.lowest:g} if that means not rated"
    return f"{advice}. For counts, set columns.weight={header}. To ignore them, set columns.rating=null"
