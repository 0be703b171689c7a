"""`demo`: the generated data as the files that a user would have."""

import csv
import io
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from dist_rec.config import DemoConfig
from dist_rec.core.errors import DistRecError
from dist_rec.data.demo.reviews_and_articles import demo_articles
from dist_rec.data.demo.shop import shop_catalogue, shop_events
from dist_rec.storage.storage import resolve_output

Rows = list[dict[str, Any]]
_LAST_WEEK = "2024-12-25"  # its events are kept apart, for an update
_READERS = 3


def write_demo_files(config: DemoConfig) -> dict[str, int]:
    """Returns each file's name and number of rows."""
    folder, tables = resolve_output(config.out), _shop() | _library()
    contents = {name: _as_csv(rows) for name, rows in tables.items()}
    for name, content in contents.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            raise DistRecError(f"{folder / name} exists, and holds something else; give another out=")
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return {name: len(rows) for name, rows in tables.items()}


def _shop() -> dict[str, Rows]:
    events = [
        row | {"timestamp": f"{datetime.fromtimestamp(row['timestamp'], UTC):%Y-%m-%d %H:%M:%S}"}
        for row in shop_events().to_pylist()
    ]
    return {
        "events.csv": [row for row in events if row["timestamp"] < _LAST_WEEK],
        "new_events.csv": [row for row in events if row["timestamp"] >= _LAST_WEEK],
        "catalogue.csv": shop_catalogue().to_pylist(),
    }


def _library() -> dict[str, Rows]:
    tables, references = demo_articles(), defaultdict(list)
    for row in tables["train"].to_pylist():
        references[row["query_id"]].append(row["article_id"])
    papers = [
        row | {"references": "|".join(references[row["article_id"]])}
        for row in tables["articles"].to_pylist()
    ]
    readers = {f"author-{number:03d}": f"reader-{number}" for number in range(_READERS)}
    clicks = [
        {"user_id": readers[row["user_id"]], "article_id": row["article_id"]}
        for row in tables["feedback"].to_pylist()
        if row["user_id"] in readers
    ]
    return {"papers.csv": papers, "clicks.csv": clicks}


def _as_csv(rows: Rows) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
