"""A saved model's profiles: from the values of a request, or the id of a user without rows, to cohorts."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.errors import DistRecError, nearest
from dist_rec.core.ragged import Ragged
from dist_rec.data.catalogue.table import plain_name
from dist_rec.data.id_index import IdIndex
from dist_rec.data.profiles.cohorts import WITHOUT_ROWS, Cohorts
from dist_rec.data.profiles.lifts import ProfileLifts
from dist_rec.data.read.columns import BLANKS
from dist_rec.data.read.headers import listed
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.conditions import as_text, as_values, span_of


class SavedProfiles:
    """A model that was trained without profiles has no `kinds`, and no user without rows."""

    def __init__(self, bundle: Bundle, scored: bool = False) -> None:
        self._bundle = bundle
        self._scored = scored
        self.kinds = bundle.data.get("profiles", {})
        self._by_plain_name = {plain_name(name): name for name in self.kinds}
        self.index: IdIndex | None = None  # of the users who have a profile and no row
        self._members = Ragged.empty(0)
        if self.kinds:
            arrays = bundle.stored("profiles")
            self.index = IdIndex(arrays)
            self._members = Ragged(arrays["cohorts"], arrays["offsets"])

    @cached_property
    def ids(self) -> pa.Array:
        """Those of the `index`."""
        return self.index.texts.cast(pa.string()) if self.index else pa.array([], pa.string())

    @staticmethod
    def count_without_rows(bundle: Bundle) -> int:
        return bundle.data["report"].get(WITHOUT_ROWS, 0)

    @cached_property
    def lifts(self) -> ProfileLifts:
        return ProfileLifts(self._bundle.stored("scored_lifts" if self._scored else "lifts"))

    @cached_property
    def _cohorts(self) -> Cohorts:
        return Cohorts(self._bundle.table("cohorts"))

    def of_user(self, place: int) -> np.ndarray | None:
        """Return the cohorts of one of the `ids`, or None if they are in none."""
        return cohorts if len(cohorts := self._members[place]) else None

    def of_ids(self, ids: pa.ChunkedArray) -> list[np.ndarray | None]:
        """Return `of_user` for each of these users who has no row, and None for any other."""
        places = pc.index_in(ids, self.ids.cast(ids.type)).to_pylist()
        return [None if place is None else self.of_user(place) for place in places]

    def of_values(self, profile: Mapping[str, Any]) -> np.ndarray | None:
        """Return the cohorts of a request's profile, or None if it has no value that the model knows."""
        if not hasattr(profile, "items") or hasattr(profile, "columns"):
            raise DistRecError('profile must map columns to values, such as {"country": "FR"}')
        found = set()
        for name, given in profile.items():
            column = self._column(str(name))
            if self.kinds[column] != "text" and not _is_missing(given):
                values = [given] if isinstance(given, Mapping) else as_values(f"profile.{column}", given)
                found |= {self._cohort(column, value) for value in values if not _is_missing(value)}
        cohorts = [cohort for cohort in found if cohort is not None]
        return np.sort(cohorts) if cohorts else None

    def _column(self, name: str) -> str:
        if not self.kinds:
            raise DistRecError(
                "profile needs a model that was trained with profiles=FILE, and this one was not"
            )
        if column := (name if name in self.kinds else self._by_plain_name.get(plain_name(name))):
            return column
        read = [column for column, kind in self.kinds.items() if kind != "text"]
        raise DistRecError(
            f"profile: the profiles have no column {name[:100]!r}; the nearest is "
            f"{nearest(name[:100], self.kinds)!r}, and the model reads {listed(read)}"
        )

    def _cohort(self, column: str, value: Any) -> int | None:
        key = f"profile.{column}"
        if (kind := self.kinds[column]) not in ("number", "date"):
            return self._cohorts.of_category(column, as_text(key, value))
        if isinstance(value, str) and value.strip().casefold() in BLANKS:
            return None
        return self._cohorts.of_number(column, span_of(key, kind, value)[0])


def _is_missing(value: Any) -> bool:
    """Whether it is None, or what pandas or NumPy put in an empty cell."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return value is None or bool(is_nan) or type(value).__name__ in ("NAType", "NaTType")
