"""What the server tells of a loaded model beside its lists. It reads what the Python API keeps to itself."""

from typing import Any

import numpy as np

from dist_rec.api.base import Recommender

_EXAMPLES = 3


def examples_of(model: Recommender) -> dict[str, list[str]]:
    """A few ids to try: the most popular items or articles, and the first users."""
    bundle = model._bundle
    counts = bundle.table("items", ["all_positives"])[0].to_numpy()
    best = np.flatnonzero(counts >= np.sort(counts)[-_EXAMPLES:][0])
    items = bundle.ids("items").take(best[np.argsort(-counts[best], kind="stable")[:_EXAMPLES]]).to_pylist()
    if bundle.kind == "articles":
        return {"articles": items}
    users = bundle.shards("users")
    return {"users": users.take(np.arange(min(_EXAMPLES, users.rows)))["user_id"].to_pylist(), "items": items}


def description(model: Recommender) -> dict[str, Any]:
    kind = "articles" if model._bundle.kind == "articles" else "items"
    return {
        "name": model.name,
        "kind": kind,
        "columns": model._bundle.catalogue.kinds,
        "examples": examples_of(model),
    }
