"""A cohort is the users who share a value of a profile column. A model knows cohorts, and no profiles."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.catalogue.categories import category_key
from dist_rec.data.catalogue.table import Catalogue

FEWEST_USERS = 5  # a smaller cohort would point at its members
WITHOUT_ROWS = "users with a profile and no rows"  # in the report
_BINS = 10  # of equally many users, for a number or a date
_MOST_LEVELS = 20  # a column with no more distinct numbers has a cohort for each
_SCHEMA = pa.schema({"column": pa.string(), "key": pa.string(), "start": pa.float64(), "stop": pa.float64()})


class Cohorts:
    """Row n of the table is cohort n: a category's `key`, or the numbers from `start` to `stop`."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    @classmethod
    def of(cls, profiles: Catalogue) -> tuple["Cohorts", Ragged]:
        """Return the cohorts of a table of profiles, and those that each of its users is in."""
        tables = [_SCHEMA.empty_table()]
        members = Ragged.empty(len(profiles))
        for name in profiles.named("category", "list", "number", "date"):
            if profiles.kinds[name] in ("number", "date"):
                described, found = _by_number(profiles.numbers(name))
            else:
                described, found = _by_category(*profiles.groups(name))
            is_large = np.bincount(found.values, minlength=len(described)) >= FEWEST_USERS
            numbers = sum(map(len, tables)) + is_large.cumsum() - 1
            members = members.union(found.with_values(numbers[found.values]).where(is_large[found.values]))
            tables.append(described.append_column("column", pa.repeat(name, len(described))).filter(is_large))
        return cls(pa.concat_tables(tables, promote_options="permissive")), members

    def __len__(self) -> int:
        return len(self.table)

    @property
    def columns(self) -> np.ndarray:
        """Each cohort's column, as a number."""
        return one_chunk(self.table["column"]).dictionary_encode().indices.to_numpy().astype(np.int64)

    def of_category(self, column: str, text: str) -> int | None:
        return self._by_key.get((column, category_key(text)))

    def of_number(self, column: str, number: float) -> int | None:
        ranges = self._ranges.get(column, [])
        return next((cohort for start, stop, cohort in ranges if start <= number <= stop), None)

    @cached_property
    def _by_key(self) -> Mapping[tuple[str, str], int]:
        return {(row["column"], row["key"]): cohort for cohort, row in enumerate(self.table.to_pylist())}

    @cached_property
    def _ranges(self) -> Mapping[str, list[tuple[float, float, int]]]:
        ranges: dict[str, list[tuple[float, float, int]]] = {}
        for cohort, row in enumerate(self.table.to_pylist()):
            if row["key"] is None:
                ranges.setdefault(row["column"], []).append((row["start"], row["stop"], cohort))
        return ranges


def _by_category(groups: Ragged, distinct: pa.Array) -> tuple[pa.Table, Ragged]:
    """The spellings of a value, such as `FR` and `fr`, are one cohort."""
    texts = distinct.cast(pa.large_string()).to_pylist()
    keys, numbers = np.unique(np.array([category_key(text) for text in texts], object), return_inverse=True)
    found = groups.with_values(numbers[groups.values]).union()
    return pa.table({"key": pa.array(keys, pa.string())}), found


def _by_number(numbers: np.ndarray) -> tuple[pa.Table, Ragged]:
    is_present = ~np.isnan(numbers)
    values = numbers[is_present]
    starts = stops = distinct = np.unique(values)
    if len(distinct) > _MOST_LEVELS:
        highest = np.quantile(values, np.arange(1, _BINS) / _BINS, method="lower")
        places = np.unique(np.searchsorted(distinct, highest).clip(max=len(distinct) - 2))
        # An edge lies between two users' values, so that it is nobody's own.
        edges = (distinct[places] + distinct[places + 1]) / 2
        starts = np.concatenate([[-np.inf], edges])
        stops = np.concatenate([edges, [np.inf]])
    found = Ragged.from_lengths(np.searchsorted(stops, values), is_present.astype(np.int64))
    return pa.table({"start": starts, "stop": stops}), found
