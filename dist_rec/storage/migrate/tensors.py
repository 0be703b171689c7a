"""A model's weights, and the state of its optimiser, as today's classes take them."""

from collections.abc import Callable, Mapping
from typing import Any

from dist_rec.storage.migrate import polar, tafa
from dist_rec.storage.tensors import Weights

# Each takes what a saved model or a checkpoint holds, and the `state_dict` of the model that is to load it.
_WEIGHT_UPGRADES: dict[str, Callable[[Weights, Mapping[str, Any]], Weights]] = {
    "polar_hybrid": polar.upgrade_hybrid_weights,
    "tafa_next": tafa.upgrade_next_weights,
    "tafa_rank": tafa.upgrade_next_weights,
}


def upgrade_weights(name: str, stored: Weights, expected: Mapping[str, Any]) -> Weights:
    """Return the weights of the model `name`. Only a saved model has `statistics.*` among them."""
    if stored and name in _WEIGHT_UPGRADES:
        return _WEIGHT_UPGRADES[name](stored, expected)
    return stored


def upgrade_moments(stored: Weights, sparse_tables: Mapping[str, Any]) -> Weights:
    """Format 1 kept a second moment for each weight of a sparse table, where there is now one for a row."""
    keys = [f"{name}.square" for name in sparse_tables]
    return stored | {key: stored[key].mean(1) for key in keys if key in stored and stored[key].dim() == 2}


def upgrade_average(stored: Weights, sparse_tables: Mapping[str, Any]) -> Weights:
    """Format 1 kept a sparse table's average itself, where there is now its offset from the live weight."""
    offsets = {
        f"{name}.offset": stored[name] - table.weight.detach().cpu()
        for name, table in sparse_tables.items()
        if name in stored
    }
    return {key: value for key, value in stored.items() if key not in sparse_tables} | offsets
