"""How alike items are by the catalogue alone."""

import numpy as np
from scipy.sparse import csr_array, hstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix, unit_rows
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.prepared import Prepared
from dist_rec.data.text.tokens import tokenize_column
from dist_rec.data.text.vocabulary import MAX_TOKENS

_BINS = 10  # of equally many items, for a number or a date


def catalogue_features(catalogue: Catalogue) -> csr_array:
    """A unit row for each item, whose products are cosines. Each column of the catalogue counts equally."""
    return joined_features([csr_array((len(catalogue), 0), dtype=np.float32), *features_by_column(catalogue)])


def joined_features(columns: list[csr_array]) -> csr_array:
    return unit_rows(hstack(columns, format="csr"))


def learned_features(data: Prepared) -> list[csr_array]:
    """`features_by_column`, followed by the entries' centred sentence vectors if the data has them."""
    columns, sentences = features_by_column(data.catalogue()), data.catalogue_sentences()
    if sentences is not None:
        is_written = sentences.any(1, keepdims=True)
        centre = sentences.sum(0) / max(1, is_written.sum())
        columns.append(unit_rows(csr_array((sentences - centre) * is_written, dtype=np.float32)))
    return columns


def features_by_column(catalogue: Catalogue) -> list[csr_array]:
    """For each column, a unit row for each item.

    A text is its TF-IDF, a category or list its values, and a number or date its decile. A missing value
    is like no other.
    """
    columns = []
    for name, kind in catalogue.kinds.items():
        if kind == "text":
            tokens, words = tokenize_column(catalogue.column(name))
            counts = counts_matrix(tokens.first(MAX_TOKENS), len(words))
        elif kind in ("number", "date"):
            counts = counts_matrix(_bins(catalogue.numbers(name)), _BINS)
        else:
            groups, distinct = catalogue.groups(name)
            counts = counts_matrix(groups, len(distinct))
        columns.append(unit_rows(_tf_idf(counts)))
    return columns


def _bins(numbers: np.ndarray) -> Ragged:
    present = ~np.isnan(numbers)
    values = numbers[present]
    below = np.searchsorted(np.sort(values), values)
    return Ragged.from_lengths(below * _BINS // max(1, len(values)), present.astype(np.int64))


def _tf_idf(counts: csr_array) -> csr_array:
    having = np.bincount(counts.indices, minlength=counts.shape[1])
    rarity = np.log((1 + counts.shape[0]) / (1 + having))
    counts.data = ((1 + np.log(counts.data)) * rarity[counts.indices]).astype(np.float32)
    return counts
