"""The few lines in which `prepare` shows what it made of a log."""

from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.core.console import aligned, first_rows
from dist_rec.data.interactions.histories import SPLITS
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.time_units import UNIX_1973

_SAMPLE_ROWS = 3
_DROPPED = "dropped: "
_COUNTED = "users", "items", "baskets", "sessions", "positives"
# Counts that matter too little to show. The manifest has them.
_MINOR = (
    "rows split by",
    "users with",
    "users who",
    "items without a training",
    "items that the catalogue lacks",
    "training reviews",
)
_REPEATS = "repeats among the next positives, in percent"
# Each list of the `users` table that the sample shows, with the column that it comes from.
_SHOWN = {"times": "timestamp", "events": "event", "ratings": "rating", "quantities": "quantity"}


def counts(data: Prepared) -> list[str]:
    """Return lines on what was kept and dropped, and on how it was split."""
    report = {label: count for label, count in data.manifest["report"].items() if count}
    # As in the TAFA paper's table 1, every row counts.
    density = report.get("rows kept", 0) / max(1, report.get("users", 0) * report.get("items", 0))
    kept = f"rows read {report.pop('rows read', 0):,}, rows kept {report.pop('rows kept', 0):,}"
    dropped = [label for label in report if label.startswith(_DROPPED)]
    causes = ", ".join(f"{label.removeprefix(_DROPPED)} {report.pop(label):,}" for label in dropped)
    sizes = [f"{label} {report.pop(label):,}" for label in _COUNTED if label in report]
    sizes.append(f"density {density:.2e}")
    if _REPEATS in report:
        sizes.append(f"repeats {report.pop(_REPEATS)}%")
    splits = ", ".join(f"{name} {report.pop(f'{name} rows', 0):,}" for name in SPLITS)
    others = [f"{label} {count:,}" for label, count in report.items() if not label.startswith(_MINOR)]
    lines = [
        f"{kept}; {_DROPPED}{causes}" if causes else kept,
        f"{', '.join(sizes)}; rows split by {data.split_method}: {splits}",
        "; ".join(others),
    ]
    return [f"  {line}" for line in lines if line]


def sample_rows(data: Prepared) -> str:
    """Return a table of three users' last rows. It is stored nowhere, so it cannot outlive an erasure."""
    lists = [name for name, column in _SHOWN.items() if column in data.manifest["headers"]]
    block = next(data.shards("users").read(["user_id", "items", "liked", "own_weights", *lists]))
    item_ids = data.table("items", ["item_id"])[0]
    rows = []
    for user in block.slice(0, _SAMPLE_ROWS).to_pylist():
        row = {"user_id": user["user_id"], "item_id": item_ids[user["items"][-1]].as_py()}
        row |= {_SHOWN[name]: _shown(name, user[name][-1], data) for name in lists}
        verdict = "like" if user["liked"][-1] else "dislike"
        if (user.get("quantities", [1])[-1] or 1) < 0:
            verdict = "return"
        rows.append(row | {"read as": f"{verdict} of weight {user['own_weights'][-1]:g}"})
    table = pa.Table.from_pylist(rows)
    return aligned([["", *cells] for cells in [table.column_names, *first_rows([table])]])


def _shown(name: str, value: Any, data: Prepared) -> str:
    if value is None:
        return ""
    if name == "events":
        return data.manifest["events"][value]["name"]
    return shown_time(value) if name == "times" else f"{value:g}"


def shown_time(seconds: float) -> str:
    if 0 <= seconds < UNIX_1973:  # such times only give an order
        return f"{seconds:.15g}"
    return str(np.datetime64(int(np.clip(seconds, -1e15, 1e15)), "s")).replace("T", " ")
