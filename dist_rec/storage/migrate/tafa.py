"""What earlier releases stored of `tafa_next` and `tafa_rank`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import block_diag, csr_array

from dist_rec.storage.tensors import Weights

# Format 2 did not record these. They must stay as they are, whatever becomes of the defaults.
_FEATURE_CONSTANTS = {
    "proposals": 25,
    "trending_items": 25,
    "cold_rows": 5,
    "recent_rows": 20,
    "row_decay": 0.6,
    "time_decay": 30 * 86_400,
    "least_time_decay": 0.3,
    "score_scale": 4,
    "hop_items": 100,
    "hop_scale": 0.1,
}
_SIGNALS = "signals."


def upgrade_next_weights(stored: Weights, expected: Mapping[str, Any]) -> Weights:
    # Format 1 held a second copy of the items' `neighbours` part, which items.parquet has too.
    upgraded = {
        name: value
        for name, value in stored.items()
        if name != "statistics.neighbour_items" and not name.startswith(_SIGNALS)
    }
    if "reranker.means" not in expected:  # format 2 held a blank re-ranker even with `rerank=false`
        return {name: value for name, value in upgraded.items() if not name.startswith("reranker.")}
    return upgraded


def upgraded_signals(weights: Weights) -> dict[str, Mapping[str, np.ndarray]]:
    """Return today's folders under `signals/`, from the weights of a model that held them there.

    Its tables were already scaled, and it has the items' features in place of their sums. An update
    therefore counts them all again.
    """
    groups: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in weights.items():
        if name.startswith(_SIGNALS):
            group, _, rest = name.removeprefix(_SIGNALS).partition(".")
            groups.setdefault(group, {})[rest] = tensor.numpy()
    if not groups:
        return {}
    features = groups.pop("facts")[""]
    constants = {name: np.array([value]) for name, value in _FEATURE_CONSTANTS.items()} | groups.pop(
        "constants", {}
    )
    items = {f"constants.{name}": value for name, value in constants.items()}
    items["features"] = features
    items["is_cold"] = np.expm1(features[:, 0]).round() < constants["cold_rows"]
    items["trending"] = np.zeros(0, np.int32)
    if "time_marks" in groups:
        items["time_marks"] = groups.pop("time_marks")[""]
        trending = np.argsort(-features[:, -1], kind="stable")[: constants["trending_items"].item()]
        items["trending"] = trending.astype(np.int32)
    parts: dict[str, Mapping[str, np.ndarray]] = {"items": items}
    if columns := [_matrix(groups.pop(name)) for name in sorted(groups) if name.startswith("column_")]:
        parts["attributes"] = _attributes(columns)
    for name, arrays in groups.items():
        parts[name] = _table(_matrix(arrays), name == "cooccurrence") if "shape" in arrays else arrays
    return parts


def _matrix(arrays: Mapping[str, np.ndarray]) -> csr_array:
    return csr_array(
        (arrays["values"], arrays["columns"], arrays["offsets"]), shape=tuple(arrays["shape"].tolist())
    )


def _cells(matrix: csr_array) -> np.ndarray:
    return np.stack([matrix.indices.astype(np.int32), matrix.data.view(np.int32)], axis=1)


def _table(matrix: csr_array, is_symmetric: bool) -> dict[str, np.ndarray]:
    count = matrix.shape[0]
    table = {
        "cells": _cells(matrix),
        "spans": np.stack([matrix.indptr[:-1], matrix.indptr[1:], *np.zeros((2, count), np.int64)], axis=1),
        "scales": np.ones(count, np.float32),
        "unit": np.ones(1, np.float32),
    }
    if is_symmetric:
        table["degrees"] = np.stack([matrix.sum(1), matrix.sum(0)], axis=1)
    return table


def _attributes(columns: list[csr_array]) -> dict[str, np.ndarray]:
    rows = np.arange(len(columns) * columns[0].shape[0])
    joined = block_diag(columns, "csr")[rows.reshape(len(columns), -1).T.ravel()]
    return {
        "cells": _cells(joined),
        "bounds": joined.indptr[rows[:: len(columns), None] + np.arange(len(columns) + 1)].astype(np.int64),
        "sharers": np.bincount(joined.indices, minlength=joined.shape[1]),
    }
