"""How alike items are by the catalogue alone."""

import numpy as np
import pyarrow as pa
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
    columns = features_by_column(data.catalogue())
    sentences = data.catalogue_sentences()
    if sentences is not None:
        columns.append(unit_rows(centred(sentences, centre_of(sentences))))
    return columns


def centre_of(sentences: np.ndarray) -> np.ndarray:
    return sentences.sum(0) / max(1, sentences.any(1).sum())


def centred(sentences: np.ndarray, centre: np.ndarray) -> csr_array:
    """An entry without any text stays empty."""
    return csr_array((sentences - centre) * sentences.any(1, keepdims=True), dtype=np.float32)


def features_by_column(catalogue: Catalogue) -> list[csr_array]:
    """For each column, a unit row for each item.

    A text is its TF-IDF, a category or list its values, and a number or date its decile. A missing value
    is like no other.
    """
    columns = []
    for name in catalogue.kinds:
        counts = value_counts(catalogue, name, bin_edges(catalogue, name))[0]
        having = np.bincount(counts.indices, minlength=counts.shape[1])
        columns.append(unit_rows(tf_idf(counts, rarity_of(having, len(catalogue)))))
    return columns


def bin_edges(catalogue: Catalogue, name: str) -> np.ndarray:
    """Return the highest number in each bin but the last. A column without numbers gets zeros."""
    numbers = catalogue.numbers(name) if name in catalogue.named("number", "date") else np.zeros(0)
    numbers = np.sort(numbers[~np.isnan(numbers)])
    if not len(numbers):
        return np.zeros(_BINS - 1)
    return numbers[(np.arange(1, _BINS) * len(numbers) - 1) // _BINS]


def value_counts(catalogue: Catalogue, name: str, edges: np.ndarray) -> tuple[csr_array, pa.Array]:
    """Return how often each item has each word, value or bin of a column, and what those are."""
    if catalogue.kinds[name] == "text":
        tokens, distinct = tokenize_column(catalogue.column(name))
        lists = tokens.first(MAX_TOKENS)
    elif name in catalogue.named("number", "date"):
        numbers = catalogue.numbers(name)
        is_present = ~np.isnan(numbers)
        lists = Ragged.from_lengths(edges.searchsorted(numbers[is_present]), is_present.astype(np.int64))
        distinct = pa.array(range(_BINS))
    else:
        lists, distinct = catalogue.groups(name)
    return counts_matrix(lists, len(distinct)), distinct


def rarity_of(having: np.ndarray, items: int) -> np.ndarray:
    return np.log((1 + items) / (1 + having))


def tf_idf(counts: csr_array, rarity: np.ndarray) -> csr_array:
    values = ((1 + np.log(counts.data)) * rarity[counts.indices]).astype(np.float32)
    return csr_array((values, counts.indices, counts.indptr), shape=counts.shape)
