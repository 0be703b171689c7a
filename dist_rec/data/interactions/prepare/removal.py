"""Removing the rows of erased users and items from the tables of a workspace."""

import pyarrow as pa

from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.read.workspace import Workspace

REMOVED_ROWS = "rows removed"  # in the report
ERASED_AGAIN = "dropped: of users or items that were removed"


def drop_erased(work: Workspace, erased: Erasures, table: str, label: str) -> dict[str, int]:
    """Delete the rows of the erased users and items from a table, and report their count under `label`."""
    count = 0
    for of, column in ("users", "user_id"), ("items", "item_id"):
        if erased.has(of):
            ids = work.table(f"SELECT DISTINCT {column} FROM {table}")[0]
            work.append("erased", pa.table({"id": erased.among(of, ids)}))
            count += work.value(f"DELETE FROM {table} WHERE {column} IN (FROM erased)")
            work.run("DROP TABLE erased")
    return {label: count} if count else {}
