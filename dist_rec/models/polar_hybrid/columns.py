"""What the re-ranker reads of the articles' other columns: their dates, authors, categories and numbers."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor

from dist_rec.core.sparse import Rows, rows_of
from dist_rec.data.articles.dates import ages, date_column, publication_dates
from dist_rec.data.catalogue.similarity import features_by_column
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.nn.stored_matrices import as_matrix, as_tensors

_MOST_COLUMNS = 8  # of each sort. Further texts, categories and lists join the first


class CatalogueFeatures:
    def __init__(self, article_ages: np.ndarray, numbers: np.ndarray, values: list[csr_array]) -> None:
        self.ages = article_ages
        self.numbers = numbers  # [articles, columns]: the share of the articles that have less
        self.values = values  # for each other column, a unit row for each article

    @classmethod
    def none(cls, articles: int) -> "CatalogueFeatures":
        return cls(np.zeros(articles, np.float32), np.zeros((articles, 0), np.float32), [])

    @classmethod
    def of(cls, catalogue: Catalogue) -> "CatalogueFeatures":
        """The title is part of the text already."""
        numeric = [name for name in catalogue.named("number", "date") if name != date_column(catalogue)]
        numbers = np.zeros((len(catalogue), min(len(numeric), _MOST_COLUMNS)), np.float32)
        for column, name in enumerate(numeric[:_MOST_COLUMNS]):
            numbers[:, column] = _shares_below(catalogue.numbers(name))
        others = [name for name in catalogue.named("text", "category", "list") if name != "title"]
        table = catalogue.table.select([catalogue.table.column_names[0], *others])
        values = features_by_column(Catalogue(table))
        joined = [
            hstack(values[n::_MOST_COLUMNS], format="csr") for n in range(min(len(values), _MOST_COLUMNS))
        ]
        return cls(ages(publication_dates(catalogue)), numbers, joined)

    @cached_property
    def step(self) -> float:
        """The usual distance from one date to the next, such as a year or a day."""
        steps = np.diff(np.unique(self.ages))
        return float(np.median(steps)) if len(steps) else 0.0

    @cached_property
    def rows(self) -> list[tuple[Rows, int]]:
        return [(rows_of(matrix), matrix.shape[1]) for matrix in self.values]

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"ages": torch.from_numpy(self.ages), "numbers": torch.from_numpy(self.numbers)}
        for number, matrix in enumerate(self.values):
            tensors |= as_tensors(f"values_{number}", matrix)
        return tensors

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> "CatalogueFeatures":
        arrays = {name: value.numpy() for name, value in tensors.items()}
        names = (f"values_{number}" for number in range(_MOST_COLUMNS))
        values = [as_matrix(arrays.__getitem__, name) for name in names if f"{name}_data" in arrays]
        return cls(arrays["ages"], arrays["numbers"], values)


def _shares_below(numbers: np.ndarray) -> np.ndarray:
    is_known = ~np.isnan(numbers)
    return np.where(is_known, np.searchsorted(np.sort(numbers), numbers) / max(1, is_known.sum()), 0.5)
