"""Removing the rows of some users and items from the table `kept`."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from dist_rec.config import DataOptions
from dist_rec.data.erasures import Erasures
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import Workspace
from dist_rec.io.storage import Location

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


def remove_rows(
    work: Workspace,
    earlier: Prepared,
    reading: DataOptions | None,
    users: Sequence[Location],
    items: Sequence[Location],
    notes: list[str],
) -> dict[str, int]:
    options = reading or DataOptions(**earlier.manifest["options"])
    named = {column: header for column, header in options.columns.items() if not isinstance(header, int)}
    reader = Reader(work, replace(options, columns=named), earlier.manifest.get("headers"))
    report: dict[str, int] = {}
    for of, files in ("user", users), ("item", items):
        if files:
            reader.known[f"{of}_id"] = f"SELECT {of}_id FROM kept"
            reader.load(f"remove_{of}s_raw", files, Columns((f"{of}_id",)))
            given = f"SELECT DISTINCT {of}_id FROM remove_{of}s_raw WHERE {of}_id NOT NULL"
            unknown = work.value(f"SELECT count(*) FROM ({given} EXCEPT SELECT {of}_id FROM kept)")
            if unknown:
                notes.append(f"warning: {unknown:,} of the {of}s to remove have no row")
            removed = work.value(f"DELETE FROM kept WHERE {of}_id IN ({given})")
            report[REMOVED_ROWS] = report.get(REMOVED_ROWS, 0) + removed
    notes += reader.notes
    return report
