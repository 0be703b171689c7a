"""When the articles came out, by a column of their catalogue."""

import re

import numpy as np

from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.table import Catalogue, plain_name

_OF_PUBLICATION = re.compile("^(pub|creat|submit|issued|releas|date$|year$)")


def date_column(catalogue: Catalogue) -> str | None:
    """A column of dates or years. One that is named for publication comes first, and dates before years."""
    years = [name for name in catalogue.named("number") if "year" in plain_name(name)]
    columns = catalogue.named("date") + years
    return min(columns, key=lambda name: not _OF_PUBLICATION.match(plain_name(name)), default=None)


def publication_dates(catalogue: Catalogue) -> np.ndarray:
    """In the column's own unit. NaN where an article has none, and for all if there is no such column."""
    column = date_column(catalogue)
    return np.full(len(catalogue), np.nan) if column is None else catalogue.numbers(column)


def dates_by(catalogue: Catalogue, older_by: str | None) -> np.ndarray | None:
    """The column that the key `older_by` names."""
    if older_by is None:
        return None
    column = catalogue.find(str(older_by), "older_by")
    if (kind := catalogue.kinds[column]) not in ("date", "number"):
        raise DistRecError(f"older_by={older_by}: that column holds {kind}, not dates or numbers")
    return catalogue.numbers(column)


def ages(dates: np.ndarray) -> np.ndarray:
    """Each date's distance from the latest, in standard deviations of them all. A missing one is typical."""
    known = dates[~np.isnan(dates)]
    if not len(known) or not known.std():
        return np.zeros(len(dates), np.float32)
    return ((known.max() - np.nan_to_num(dates, nan=np.median(known))) / known.std()).astype(np.float32)
