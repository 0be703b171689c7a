"""Each user's top items."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa

from dist_rec.commands.export.job import Job
from dist_rec.core.ragged import Ragged
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.profiles import SavedProfiles
from dist_rec.recommend.query import Query
from dist_rec.search.ranking import Ranking

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader

_ITEM_LISTS = pa.schema(
    {"user_id": pa.string(), "item_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
)


class ItemLists(Job):
    inputs: ClassVar[tuple[str, ...]] = ("users", "allow", "deny", "exclude")
    rule_keys: ClassVar[tuple[str, ...]] = ("where", "max_per", "show", "new_share", "seen")
    schema = _ITEM_LISTS

    @property
    def lists(self) -> int:
        """The users who have a profile and no row come last."""
        return self.bundle.sizes.all_users + SavedProfiles.count_without_rows(self.bundle)

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        report = self.read_filters(reader, "item_id", self.bundle.catalogue)
        if not (self.config.users or self.config.exclude):
            return self.lists, report
        report |= self.read_users(reader, self.config.unknown or "popular", SavedProfiles(self.bundle).index)
        report |= self.request_users(reader)
        return self.keep_requests(reader), report

    def request_users(self, reader: "Reader") -> dict[str, int]:
        """Create `requests`: the `wanted` users in the model's order, each with their excluded items."""
        report = self.read_exclusions(reader, "item_id", "wanted")
        reader.work.run(
            """CREATE TABLE requests AS SELECT user_id, wanted.user, coalesce(excluded, []) AS excluded
            FROM wanted LEFT JOIN exclusions USING (user_id) ORDER BY wanted.user NULLS LAST, user_id"""
        )
        return report

    def open(self) -> None:
        self.saved = SavedItems(self.bundle, self.searching, self.config.popularity, self.config.split)
        self.rules = self.list_rules(self.saved.catalogue)
        self.engine = Engine.of(self.saved)

    def blocks(self, part: int) -> Iterator[pa.Table]:
        if self.config.users or self.config.exclude:
            yield from self._requested_blocks(self.requests(part))
        else:
            numbers = self.numbers(part)
            with_rows = self.bundle.sizes.all_users
            known = numbers[numbers < with_rows]
            for users in self.in_blocks(self.saved.users.take(known, ["user", "user_id"])):
                engine = self.engine.over(users["user"].to_numpy())
                hidden = engine.hidden(self.rules)
                found = engine.rank_users(np.arange(len(users)), self.config.k, hidden, self.rules)
                yield self.table_of([users["user_id"]], self.saved.ids, found, self.rules)
            ids = self.saved.profiles.ids.take(numbers[len(known) :] - with_rows)
            nothing = Ragged.empty(len(ids)).to_arrow(pa.int32())
            requests = pa.table({"user_id": ids, "user": pa.nulls(len(ids), pa.int32()), "excluded": nothing})
            yield from self._requested_blocks(requests)

    def _requested_blocks(self, requests: pa.Table) -> Iterator[pa.Table]:
        for block in self.in_blocks(requests):
            yield self.table_of([block["user_id"]], self.saved.ids, self._requested(block), self.rules)

    def _requested(self, requests: pa.Table) -> Ranking:
        """Those who have no number get a visitor's list."""
        excluded = Ragged.from_arrow(requests["excluded"])
        cohorts = self.saved.profiles.of_ids(requests["user_id"])
        queries = [
            Query(user, k=self.config.k, rules=self.rules, excluded=excluded[row], cohorts=cohorts[row])
            for row, user in enumerate(requests["user"].to_pylist())
        ]
        return self.engine.rank(queries)
