"""What earlier releases stored of the models of articles."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch.nn.functional as F

from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.storage.shards import Shards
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


def stored_articles(shards: Shards) -> dict[str, np.ndarray]:
    """Formats 1 and 2 kept the articles' word ids and vectors in Parquet."""
    table = pa.concat_tables(shards.read())
    corpus = Ragged.from_arrow(table["tokens"])
    arrays = {"tokens": corpus.values.copy(), "offsets": corpus.offsets}
    if "vector" in table.column_names:
        vectors = one_chunk(table["vector"]).flatten().to_numpy()
        arrays["vectors"] = vectors.reshape(len(table), -1).astype(np.float32)
    return arrays
