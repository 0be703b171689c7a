"""For explanations: the features that sum over a whole history, as they are without each of some items.

One term is taken from each sum, so the history is read once. `kernels/candidates.py` is the twin.
"""

import numpy as np
from scipy.sparse import csr_array

from dist_rec.models.tafa_next.feature_store import FeatureStore


def write_sums_without(
    store: FeatureStore,
    items: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    item: int,
    features: np.ndarray,
) -> None:
    """Write the columns of `item`'s features that weigh all rows alike, for a history of distinct `items`.

    The first row of `features` is for the whole history, and each further one lacks one of the `rows`.
    """
    spec = store.spec
    constants = store.constants
    weights = weights.astype(np.float64)
    norms = np.sqrt(sums_without(np.ones(len(items)), rows).clip(min=1))
    first_affinity = features.shape[1] - spec.columns * len(spec.weightings)
    first_hop = first_affinity - 2 * ("cooccurrence" in spec.tables)

    def write_score(column: int, terms: np.ndarray) -> None:
        features[:, column] = np.arcsinh(constants.score_scale * sums_without(weights * terms, rows) / norms)

    for column, (name, weighting) in enumerate(spec.scores, first_hop - len(spec.scores)):
        if weighting != "all":
            continue
        table = store.table(name)
        matrix = table.matrix(items)
        entries = _column(matrix, item)
        write_score(column, entries)
        if name == "cooccurrence":
            near, scores = _best_without(matrix, weights, rows, constants.hop_items)
            hops = scores @ _column(table.matrix(near), item) / norms
            features[:, first_hop] = np.arcsinh(constants.hop_scale * hops)
            write_score(first_hop + 1, _signed_power(entries, 0.25))

    totals = (sums_without(np.abs(weights), rows) / norms).clip(min=1e-12)
    for column in range(spec.columns):
        wanted = store.attributes.rows(np.array([item]), column).toarray()[0]
        cosines = store.attributes.rows(items, column) @ wanted
        means = sums_without(weights * cosines, rows) / norms / totals
        features[:, first_affinity + column * len(spec.weightings)] = _signed_power(means, 0.5)


def sums_without(terms: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the sum of all the terms, and then the sum without each of the `rows`."""
    return terms.sum() - np.append(0, terms[rows])


def _best_without(
    matrix: csr_array, weights: np.ndarray, rows: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return some columns, and their weighted sums with and without each row, but only the `count` highest.

    Sums that are not above 0 do not count. Of equal ones, the lowest columns do.
    """
    sums = weights @ matrix
    terms = matrix[rows] * weights[rows, None]
    slack = np.zeros(len(sums))  # no one row changes a sum by more
    np.maximum.at(slack, terms.tocoo().col, np.abs(terms.data))
    least = np.partition(sums - slack, -count)[-count] if count < len(sums) else 0
    columns = np.flatnonzero((sums + slack >= least) & (sums + slack > 0))
    scores = np.tile(sums[columns], (len(rows) + 1, 1))
    scores[1:] -= csr_array(terms)[:, columns].toarray()
    others = np.argsort(-scores.astype(np.float32), kind="stable")[:, count:]
    np.put_along_axis(scores, others, 0, axis=1)
    return columns, scores.clip(min=0)


def _column(matrix: csr_array, column: int) -> np.ndarray:
    return matrix[:, [column]].toarray()[:, 0]


def _signed_power(values: np.ndarray, power: float) -> np.ndarray:
    return np.copysign(np.abs(values) ** power, values)
