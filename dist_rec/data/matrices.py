"""Whole-data views for models that are fitted in one piece. They are sparse, and held by one process."""

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.data.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.data.ragged import Ragged
from dist_rec.data.shards import Shards
from dist_rec.data.views import TrainingData

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # the offsets, columns and values of a sparse matrix


def rows_of(matrix: csr_array) -> Rows:
    """For a compiled kernel, and always of the same types, so that it is compiled once."""
    parts = zip((matrix.indptr, matrix.indices, matrix.data), (np.int64, np.int32, np.float32), strict=True)
    offsets, columns, values = (np.require(part, dtype, ("C", "W")) for part, dtype in parts)
    return offsets, columns, values


def counts_matrix(lists: Ragged, width: int, weights: np.ndarray | None = None) -> csr_array:
    """A row for each list, counting how often it holds each value, or adding up the values' `weights`."""
    cells = (
        np.ones(len(lists.values), np.float32) if weights is None else weights.astype(np.float32),
        lists.values.astype(np.int32),
        lists.offsets.astype(np.int32),
    )
    counts = csr_array(cells, shape=(len(lists), width))
    counts.sum_duplicates()
    return counts


def unit_rows(matrix: csr_array) -> csr_array:
    norms = np.sqrt(matrix.power(2).sum(1))
    return scaled_rows(matrix, 1 / np.maximum(norms, 1e-12))


def scaled_rows(matrix: csr_array, factors: np.ndarray) -> csr_array:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr)).astype(np.float32)
    return csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def relative_weights(users: Histories, sizes: Sizes) -> np.ndarray:
    """The rows' weights over the training positives' mean, so that their unit changes no model."""
    return users.weights / np.float32(sizes.mean_weight)


def weighted_positives(users: Histories, sizes: Sizes) -> csr_array:
    """Users x items, holding the `relative_weights` of the positives."""
    return counts_matrix(users.positives, sizes.items, relative_weights(users, sizes)[users.liked])


def positives_matrix(data: TrainingData) -> csr_array:
    """`weighted_positives` of the users that the model may see."""
    sizes = data.sizes
    blocks = [weighted_positives(users, sizes) for users in data.all_histories()]
    return vstack(blocks, format="csr")[: data.user_span]


def item_word_counts(data: TrainingData) -> csr_array:
    """Items x words, over each item's reviews."""
    counts = csr_array((data.sizes.items, data.sizes.words + 1), dtype=np.float32)
    for users in data.all_histories("tokens"):
        assert users.tokens is not None
        cells = users.items.values[users.tokens.owners], users.tokens.values
        counts += csr_array((np.ones(len(cells[0]), np.float32), cells), shape=counts.shape)
    return counts


def item_documents(data: TrainingData, words: int) -> Ragged:
    """Each item's reviews joined and cut to `words`. Users are in hash order, so the reviews are a sample."""
    documents = Ragged.from_lengths(np.zeros(0, np.int32), np.zeros(data.sizes.items, int))
    for users in data.all_histories("tokens"):
        assert users.tokens is not None
        owners = np.concatenate([documents.owners, users.items.values[users.tokens.owners]])
        values = np.concatenate([documents.values, users.tokens.values])[np.argsort(owners, kind="stable")]
        joined = Ragged.from_lengths(values, np.bincount(owners, minlength=len(documents)))
        documents = joined.take(np.arange(len(joined)), first=words)
    return documents


def read_corpus(shards: Shards) -> Ragged:
    """Every article's word ids."""
    blocks = [Ragged.from_arrow(table["tokens"]) for table in shards.read(["tokens"])]
    values, lengths = (np.concatenate([getattr(b, part) for b in blocks]) for part in ("values", "lengths"))
    return Ragged.from_lengths(values, lengths)


def strongest(matrix: csr_array, count: int) -> csr_array:
    """Keep each row's `count` largest entries."""
    offsets = matrix.indptr.astype(np.int64)
    cells = np.flatnonzero(matrix.data >= np.repeat(_least_kept(matrix, count), np.diff(offsets)))
    places = Ragged(cells, np.searchsorted(cells, offsets))
    order = places.with_values(cells[np.lexsort((matrix.indices[cells], -matrix.data[cells], places.owners))])
    kept = order.take(np.arange(len(order)), first=count)
    return csr_array(
        (matrix.data[kept.values], matrix.indices[kept.values], kept.offsets), shape=matrix.shape
    )


def _least_kept(matrix: csr_array, count: int) -> np.ndarray:
    """Each row's `count`-th largest entry. Finding that is many times faster than sorting the row."""
    least, offsets = np.full(matrix.shape[0], -np.inf, matrix.dtype), matrix.indptr.tolist()
    for row in np.flatnonzero(np.diff(matrix.indptr) > count).tolist():
        least[row] = np.partition(matrix.data[offsets[row] : offsets[row + 1]], -count)[-count]
    return least


def grown(matrix: csr_array, rows: int, columns: int | None = None) -> csr_array:
    """With empty rows and columns added."""
    offsets = np.pad(matrix.indptr, (0, rows - matrix.shape[0]), mode="edge")
    return csr_array((matrix.data, matrix.indices, offsets), shape=(rows, columns or matrix.shape[1]))
