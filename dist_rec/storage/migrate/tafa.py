"""What earlier releases stored of `tafa_next` and `tafa_rank`."""

from collections.abc import Mapping
from typing import Any

import torch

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
    "overlap_power": 0.25,
}


def upgrade_next_weights(stored: Weights, expected: Mapping[str, Any]) -> Weights:
    # Format 1 held a second copy of the items' `neighbours` part, which items.parquet has too.
    upgraded = {name: value for name, value in stored.items() if name != "statistics.neighbour_items"}
    if "reranker.means" not in expected:  # format 2 held a blank re-ranker even with `rerank=false`
        return {name: value for name, value in upgraded.items() if not name.startswith("reranker.")}
    if "signals.facts" in stored:
        for name, value in _FEATURE_CONSTANTS.items():
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            upgraded.setdefault(f"signals.constants.{name}", torch.tensor([value], dtype=dtype))
    return upgraded
