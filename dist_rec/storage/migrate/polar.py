"""What earlier releases stored of the models of articles."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F

from dist_rec.storage.tensors import Weights


def upgrade_hybrid_weights(stored: Weights, expected: Mapping[str, Any]) -> Weights:
    # Format 1 has no `phrases`, the last part of the blend, which so gets the weight 0.
    missing = expected["blend"].shape[1] - stored["blend"].shape[1]
    upgraded = stored | {"blend": F.pad(stored["blend"], (0, missing))}
    # It kept links only without their direction. That is enough for an update to tell who has any.
    if "statistics.linked_data" in stored and "statistics.links_data" not in stored:
        for part in "data", "indices", "indptr", "shape":
            upgraded[f"statistics.links_{part}"] = stored[f"statistics.linked_{part}"].clone()
    return upgraded
