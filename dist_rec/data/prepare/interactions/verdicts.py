"""Which ratings are likes. The range of the ratings shows their scale, or that the user must name it."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import FIVE_STAR_THRESHOLD, DataOptions
from dist_rec.data.histories import TRAIN
from dist_rec.data.read.headers import Misfit


class Scale(NamedTuple):
    """What is known of some ratings."""

    lowest: float
    highest: float
    whole: bool  # whether all are whole numbers
    highest_trained: float | None  # among the rows that the input does not hold out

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
        whole = pc.all(pc.equal(ratings, pc.floor(ratings)))
        return cls(pc.min(ratings).as_py(), pc.max(ratings).as_py(), whole.as_py(), pc.max(trained).as_py())

    @classmethod
    def covering(cls, scales: Iterable["Scale"]) -> "Scale":
        lowest, highest, whole, trained = zip(*scales, strict=True)
        highest_trained = max((rating for rating in trained if rating is not None), default=None)
        return cls(min(lowest), max(highest), all(whole), highest_trained)

    def __str__(self) -> str:
        return f"from {self.lowest:g} to {self.highest:g}"

    @property
    def is_thumbs(self) -> bool:
        """1 is a like, and 0 or -1 is not. Booleans are read so."""
        return self.whole and self.lowest >= -1 and self.highest <= 1

    @property
    def is_familiar(self) -> bool:
        return self.is_thumbs or (self.lowest >= 0 and self.highest <= 5)


def threshold(scale: Scale | None, options: DataOptions) -> float:
    """A rating above this is a like."""
    if options.positive_above is not None:
        return options.positive_above
    return 0.0 if scale and scale.is_thumbs else FIVE_STAR_THRESHOLD


def check_guess(header: str, scale: Scale, overall: Scale, options: DataOptions) -> None:
    """Raise `Misfit` unless a header that may hold anything, such as `score`, holds verdicts."""
    above = threshold(overall, options)
    if options.positive_above is None and not scale.is_familiar:
        reason = f"its values run {scale}"
    elif scale.highest_trained is None or scale.highest_trained <= above:
        reason = f"its values run {scale}, and no training row's is above {above:g}"
    else:
        return
    raise Misfit(header, "rating", f"{reason}. {_readings(header, scale, options)}")


def notes(header: str, scale: Scale, options: DataOptions) -> list[str]:
    """The range and what is made of it, with a warning if that may be wrong."""
    line = f"ratings run {scale}, and those above {threshold(scale, options):g} are likes"
    if options.positive_above is not None or scale.is_familiar:
        return [line]
    return [f"warning: {line}, as if they were out of five stars. {_readings(header, scale, options)}"]


def _readings(header: str, scale: Scale, options: DataOptions) -> str:
    """The keys for each thing that the values could be."""
    advice = "For ratings on another scale, set positive_above= to the highest that is no like"
    if scale.lowest in (0, -1) and options.unrated is None:
        advice += f", and unrated={scale.lowest:g} if that means not rated"
    return f"{advice}. For counts, set columns.weight={header}. To ignore them, set columns.rating=null"
