"""What the kinds of export share: a plan made once, then parts that any worker can write."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from dist_rec.commands.export.files import write_lists
from dist_rec.commands.export.known_users import find_named_users, list_all_users
from dist_rec.config import ExportConfig
from dist_rec.core.console import first_rows, say
from dist_rec.core.devices import local_device
from dist_rec.core.errors import DistRecError, memory_advice
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.id_index import IdIndex
from dist_rec.data.read.columns import Columns
from dist_rec.data.read.files import find_inputs
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.filling import search_depth
from dist_rec.recommend.rules import ListRules, listable_items, listed_items
from dist_rec.recommend.searching import Searching
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.storage.scratch import read_scratch, write_scratch
from dist_rec.storage.steps import Resources, Steps
from dist_rec.storage.storage import Location

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader

PART_LISTS = 8192
_FEW_LISTS = 2**15  # are done too soon for it to matter who writes them
_LEAST_PART = 2048
_EVEN_PARTS = 64
_MOST_NAMED = 10  # unknown ids of one file
_PART_ROWS, _BLOCK_ROWS = 2**23, 2**21


class Job(ABC):
    """A worker keeps its copy from part to part, and with it what it has loaded."""

    inputs: ClassVar[tuple[str, ...]]  # the keys of the files that it reads
    rule_keys: ClassVar[tuple[str, ...]] = ()  # the keys of `ListOptions` that it takes
    schema: pa.Schema

    def __init__(self, bundle: Bundle, config: ExportConfig, folder: Location, suffix: str) -> None:
        self.bundle = bundle
        self.config = config
        self.folder = folder
        self.suffix = suffix
        self.result = folder / "result"
        self.opened = False
        self.items = bundle.sizes.items + bundle.sizes.items_without_rows
        k = min(config.k, max(self.items, bundle.sizes.all_users))
        self.part_lists = max(1, min(PART_LISTS, _PART_ROWS // k))
        self.block_lists = max(1, min(2048, _BLOCK_ROWS // k))
        self.searching = Searching(config.index, config.recall, config.k, torch.device("cpu"), folder)
        self.check()
        if config.given_rules:
            # The workers are sent `bundle`, so the catalogue is read through a copy that keeps it here.
            rules = ListRules.of(replace(bundle).catalogue, config)
            self.schema = rules.schema(self.schema)
            self.searching.k = search_depth(config.k, rules.quotas)
            for warning in rules.absent_values(config.unknown):
                say(f"warning: {warning}")

    def check(self) -> None:  # noqa: B027
        """Refuse keys that do not go together, and settle what follows from the others."""

    @property
    def needs_plan(self) -> bool:
        return self.searching.approximate or any(getattr(self.config, key) for key in (*self.inputs, "where"))

    @property
    @abstractmethod
    def lists(self) -> int:
        """How many there are if no file names them."""

    @abstractmethod
    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        """Turn the user's files into scratch files; return the number of lists, and counts to report."""

    @abstractmethod
    def open(self) -> None:
        """Load what `blocks` needs."""

    @abstractmethod
    def blocks(self, part: int) -> Iterator[pa.Table]: ...

    @memory_advice("reading the request and building the index", "give smaller files, or use index=ivfpq")
    def plan(self, resources: Resources) -> dict[str, Any]:
        self._use(resources)
        with self._reader(resources) as reader:
            lists, report = self.read(reader)
        if self.searching.approximate:
            self.open()
        return {"lists": lists, "report": report, "notes": reader.notes, "search": self.searching.facts}

    def cut(self, lists: int) -> None:
        """Make the parts small enough for a few workers to share evenly, even if one of them is lost."""
        if lists > _FEW_LISTS:
            self.part_lists = min(self.part_lists, max(_LEAST_PART, -(-lists // _EVEN_PARTS)))
            self.block_lists = min(self.block_lists, -(-self.part_lists // 2))  # one is written meanwhile

    def before_parts(self, steps: Steps, plan: dict[str, Any]) -> None:  # noqa: B027
        """Take any further steps that the parts need. This runs on the driver."""

    def described(self) -> dict[str, Any]:
        """What the manifest of a folder says of this kind of export, beside the counts."""
        return {}

    def part_file(self, part: int) -> Location:
        return self.result / f"part-{part:05d}.{self.suffix}"

    @memory_advice("searching", "lower k, or use index=ivfpq")
    def write(self, part: int, resources: Resources) -> dict[str, Any]:
        self.be_ready(resources)
        blocks = self.blocks(part)
        first = list(islice(blocks, 1))
        rows = write_lists(self.part_file(part), self.schema, chain(first, blocks), self.config.spreadsheet)
        return {"rows": rows, "first": first_rows(first if part == 0 else []), "search": self.searching.facts}

    def be_ready(self, resources: Resources) -> None:
        self._use(resources)
        if not self.opened:
            self.open()
            self.opened = True

    def _use(self, resources: Resources) -> None:
        torch.set_num_threads(resources.threads)
        self.searching.device = local_device(resources.device)

    @contextmanager
    def _reader(self, resources: Resources) -> Iterator["Reader"]:
        from dist_rec.data.read.tables import Reader  # an export that reads no file needs no DuckDB
        from dist_rec.data.read.workspace import workspace

        with workspace(resources.threads) as work:
            yield (reader := Reader(work, self.config, self.bundle.headers))
            reader.finish()

    def load(self, reader: "Reader", key: str, columns: Columns) -> None:
        """Read the file that a key names into the table `{key}_raw`, which is empty if it names none."""
        path = getattr(self.config, key)
        reader.load(f"{key}_raw", find_inputs(path, self.config.out) if path else [], columns)

    def name_unknown(self, reader: "Reader", key: str, column: str, given: str) -> int:
        """Name the unknown ids of the query `given`, or stop if the policy says so; return their number."""
        strangers = f"(({given}) EXCEPT ({reader.known[column]})) strangers(id) WHERE id NOT NULL"
        if not (count := reader.work.value(f"SELECT count(*) FROM {strangers}")):
            return 0
        first = reader.work.table(f"FROM {strangers} ORDER BY id LIMIT {_MOST_NAMED}")[0].to_pylist()
        problem = (
            f"{key}={getattr(self.config, key)}: {count:,} {column.removesuffix('_id')}s are unknown, "
            f"such as {', '.join(repr(name[:60]) for name in first)}"
        )
        if self.config.unknown == "fail":
            raise DistRecError(f"{problem}, and unknown=fail")
        reader.notes.append(problem)
        return count

    def read_filters(self, reader: "Reader", column: str, catalogue: Catalogue) -> dict[str, int]:
        """Create `catalogue(id, number)`, and keep which of its items `allow`, `deny` and `where` leave."""
        work, ids, numbers, report = reader.work, catalogue.ids, {}, {}
        work.append("catalogue", numbered(ids))
        reader.known[column] = "SELECT id FROM catalogue"
        for key in "allow", "deny":
            if getattr(self.config, key):
                self.load(reader, key, Columns((column,)))
                given = f"SELECT {column} FROM {key}_raw"
                numbers[key] = work.table(f"SELECT number FROM catalogue WHERE id IN ({given})")[0].to_numpy()
                report[f"ids in {key}= are unknown"] = self.name_unknown(reader, key, column, given)
        listed = listed_items(len(ids), numbers.get("allow"), numbers.get("deny"), self._listable(catalogue))
        if (allowed := ListRules.of(catalogue, self.config, listed).allowed) is not None:
            if not allowed.any():
                keys = "allow= and deny=" if listed is not None and not listed.any() else "the filters"
                raise DistRecError(f"{keys} leave none of the model's {len(ids):,} {column}s")
            write_scratch(self.folder / "allowed.arrow", pa.table({"number": np.flatnonzero(allowed)}))
            report[f"of {len(ids):,} are eligible"] = int(allowed.sum())
        return report

    def read_exclusions(self, reader: "Reader", column: str, served: str) -> dict[str, int]:
        """Create `exclusions(user_id, excluded)`, after `read_filters`. `served` is the table of lists."""
        users = " UNION ".join(filter(None, [f"SELECT user_id FROM {served}", reader.known.get("user_id")]))
        reader.known["user_id"] = users
        self.load(reader, "exclude", Columns(("user_id", column)))
        if self.config.exclude:
            self.name_unknown(reader, "exclude", column, f"SELECT {column} FROM exclude_raw")
            if self.bundle.kind == "reviews":  # a model of articles knows no users
                self.name_unknown(reader, "exclude", "user_id", "SELECT user_id FROM exclude_raw")
        rows = f"exclude_raw LEFT JOIN catalogue ON id = {column}"
        reader.work.run(
            f"""CREATE TABLE exclusions AS
            SELECT user_id, list(DISTINCT number) AS excluded FROM {rows}
            WHERE number NOT NULL GROUP BY user_id"""
        )
        unknown = reader.work.value(f"SELECT count({column}) - count(number) FROM {rows}")
        idle = reader.work.value(f"SELECT count(*) FROM exclude_raw ANTI JOIN {served} USING (user_id)")
        return {
            f"rows of exclude= name an unknown {column}": unknown,
            "rows of exclude= name no user who is served": idle,
        }

    def allowed(self) -> np.ndarray | None:
        """Return the numbers of the items that `read_filters` left, or None for all."""
        file = self.folder / "allowed.arrow"  # a model's removed items are left out without any key
        filtered = self.config.allow or self.config.deny or self.config.where or file.exists()
        return read_scratch(file)["number"].to_numpy().copy() if filtered else None

    def list_rules(self, catalogue: Catalogue) -> ListRules:
        """Return the rules with the mask that `read_filters` kept, so that no worker computes it again."""
        listed = listed_items(len(catalogue), self.allowed(), None, self._listable(catalogue))
        return ListRules.of(catalogue, replace(self.config, where={}), listed)

    def _listable(self, catalogue: Catalogue) -> Mask:
        is_of_users = catalogue.table.column_names[0] == "user_id"
        return None if is_of_users else listable_items(self.bundle, catalogue.ids)

    def table_of(self, owners: list[Any], ids: pa.Array, found: Ranking, rules: ListRules) -> pa.Table:
        """`owners` are the leading columns, with an id for each list. The entries are numbers of `ids`."""
        items = found.items
        columns = [column.take(items.owners) for column in owners]
        columns += [ids.take(items.values), found.ranks.astype(np.int32), found.scores]
        return pa.table([*columns, *rules.shown_of(items.values).values()], schema=self.schema)

    def keep_requests(self, reader: "Reader", part_rows: int | None = None) -> int:
        """Hand the workspace's table `requests` on, a part at a time; return its rows."""
        work = reader.work
        rows = work.value("SELECT count(*) FROM requests")
        if part_rows is None:
            self.cut(rows)
        blocks = (
            work.blocks("requests", part_rows or self.part_lists) if rows else [work.table("FROM requests")]
        )
        for part, block in enumerate(blocks):
            write_scratch(self.folder / "requests" / f"{part}.arrow", block)
        return rows

    def requests(self, part: int) -> pa.Table:
        return read_scratch(self.folder / "requests" / f"{part}.arrow")

    def numbers(self, part: int) -> np.ndarray:
        return np.arange(
            part * self.part_lists, min((part + 1) * self.part_lists, self.lists), dtype=np.int32
        )

    def in_blocks(self, requests: pa.Table) -> Iterator[pa.Table]:
        return (
            requests.slice(start, self.block_lists) for start in range(0, len(requests), self.block_lists)
        )

    def read_users(
        self, reader: "Reader", unknown: str, without_rows: IdIndex | None = None
    ) -> dict[str, int]:
        """Create `wanted(user_id, user)`: those of `users` under the policy for unknown ones, or all.

        The users `without_rows` are known, and have no number.
        """
        work = reader.work
        ids = self.bundle.users().ids
        if self.config.users and not self.config.exclude:
            # No other user is named, so the model's index can stand in for a table of all its ids.
            reader.known["user_id"] = "SELECT user_id FROM users_raw"
            self.load(reader, "users", Columns(("user_id",)))
            find_named_users(reader, ids, without_rows, self.config.users)
        else:
            list_all_users(reader, ids, without_rows)
            if not self.config.users:
                work.run("CREATE VIEW wanted AS FROM known")
                return {}
            self.load(reader, "users", Columns(("user_id",)))
        work.run(
            """CREATE TABLE wanted AS FROM (SELECT DISTINCT user_id FROM users_raw WHERE user_id NOT NULL)
            LEFT JOIN known USING (user_id)"""
        )
        count = self.name_unknown(reader, "users", "user_id", "SELECT user_id FROM users_raw")
        if unknown == "skip":
            work.run("DELETE FROM wanted WHERE user_id NOT IN (SELECT user_id FROM known)")
        return {f"unknown users {'were skipped' if unknown == 'skip' else 'got the popular items'}": count}


def numbered(ids: pa.Array) -> pa.Table:
    return pa.table({"id": ids, "number": np.arange(len(ids), dtype=np.int32)})
