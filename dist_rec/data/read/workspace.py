"""A scratch DuckDB database, in which tables may be larger than memory."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from dist_rec.core.errors import Interrupted, first_line
from dist_rec.storage.temporary import temporary_folder

_MEMORY_LIMIT = "1500MB"  # beyond it DuckDB spills to the scratch folder
_MOST_THREADS = 8  # each needs its share of that memory


class Workspace:
    def __init__(self, scratch: Path, threads: int) -> None:
        self.scratch = scratch
        settings: dict[str, Any] = {
            "memory_limit": _MEMORY_LIMIT,
            "temp_directory": str(scratch / "spill"),
            "threads": min(threads, _MOST_THREADS),
            "autoinstall_known_extensions": False,
            # It makes a join of a long IN, and on several threads a join loses the order of the rows.
            "disabled_optimizers": "in_clause",
        }
        self.db = duckdb.connect(config=settings)
        self.db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")

    def run(self, sql: str, *values: Any) -> None:
        self.db.execute(sql, values)

    def value(self, sql: str, *values: Any) -> Any:
        """The one value that a query gives; for a DELETE or UPDATE, the rows it touched."""
        return self.db.execute(sql, values).fetchall()[0][0]

    def table(self, sql: str, *values: Any) -> pa.Table:
        return self.db.sql(sql, params=values).to_arrow_table()

    @contextmanager
    def seeing(self, tables: Mapping[str, pa.Table]) -> Iterator[None]:
        """Within the block, SQL can read these tables by their names."""
        for name, table in tables.items():
            self.db.register(name, table)
        yield
        for name in tables:
            self.db.unregister(name)

    def append(self, name: str, rows: pa.Table) -> None:
        """Add rows to a table, which the first ones create."""
        self.db.register("appended", rows)
        self.run(f"CREATE TABLE IF NOT EXISTS {name} AS FROM appended LIMIT 0")
        self.run(f"INSERT INTO {name} FROM appended")
        self.db.unregister("appended")

    def blocks(self, table: str, rows: int) -> Iterator[pa.Table]:
        """A table in its stored order."""
        for start in range(0, self.value(f"SELECT count(*) FROM {table}"), rows):
            sql = f"FROM {table} WHERE rowid >= ? AND rowid < ? ORDER BY rowid"
            yield self.table(sql, start, start + rows).combine_chunks()


@contextmanager
def workspace(threads: int = 1) -> Iterator[Workspace]:
    with temporary_folder() as scratch:
        work = Workspace(Path(scratch), threads)
        try:
            yield work
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise Interrupted(f"out of room in {scratch} (see TMPDIR): {first_line(error)}") from error
        finally:
            work.db.close()


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def double(number: float) -> str:
    """SQL for exactly this number. Written bare, it would be read as a decimal."""
    return f"'{float(number)!r}'::DOUBLE"


def file_list(paths: Iterable[str]) -> str:
    """The first arguments of a function that reads files."""
    # Left to itself, DuckDB lets a `key=value` folder override the file's column of that name.
    return f"[{', '.join(literal(glob.escape(path)) for path in paths)}], hive_partitioning = false"
