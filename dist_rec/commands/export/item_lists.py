"""Each user's top items."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import pyarrow as pa

from dist_rec.commands.export.job import Job
from dist_rec.core.ragged import Ragged
from dist_rec.data.read.columns import NEW_ITEMS
from dist_rec.models.item_scoring import ItemModel
from dist_rec.recommend.items import ITEM_LISTS, ItemServer
from dist_rec.recommend.newcomers import new_items
from dist_rec.recommend.recommending import Recommending
from dist_rec.recommend.rules import ListRules
from dist_rec.storage.scratch import read_scratch, write_scratch

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader


class ItemLists(Job):
    inputs = ("users", "allow", "deny", "exclude", "new_items")
    rule_keys = ("where", "max_per", "show", "new_share", "seen")
    schema = ITEM_LISTS

    @property
    def lists(self) -> int:
        return self.bundle.sizes.all_users

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        report = self._read_new_items(reader) if self.config.new_items else {}
        report |= self.read_filters(reader, "item_id", self._server().catalogue)
        if not (self.config.users or self.config.exclude):
            return self.lists, report
        report |= self.read_users(reader, self.config.unknown or "popular")
        report |= self.read_exclusions(reader, "item_id", "wanted")
        reader.work.run(
            """CREATE TABLE requests AS SELECT user_id, wanted.user, coalesce(excluded, []) AS excluded
            FROM wanted LEFT JOIN exclusions USING (user_id) ORDER BY wanted.user NULLS LAST, user_id"""
        )
        return self.keep_requests(reader, "requests"), report

    def _read_new_items(self, reader: "Reader") -> dict[str, int]:
        reader.work.append("known_items", pa.table({"id": self.bundle.catalogue.ids}))
        reader.known["item_id"] = "SELECT id FROM known_items"
        self.load(reader, "new_items", NEW_ITEMS)
        rows = reader.work.table("FROM new_items_raw WHERE item_id NOT NULL")
        model = cast(ItemModel, self.bundle.model(self.searching.device))
        items, report = new_items(self.bundle, model, rows, str(self.config.new_items))
        write_scratch(self.folder / "new_items.arrow", items)
        return report

    def _server(self) -> ItemServer:
        new = read_scratch(self.folder / "new_items.arrow") if self.config.new_items else None
        return ItemServer(self.bundle, self.searching, self.config.popularity, new, self.config.split)

    def open(self) -> None:
        self.server = self._server()
        self.rules = ListRules.of(self.server.catalogue, self.config)
        self.recommending = Recommending(self.server, self.allowed())

    def blocks(self, part: int) -> Iterator[pa.Table]:
        recommending, rules, k = self.recommending, self.rules, self.config.k
        if self.config.users or self.config.exclude:
            for requests in self.in_blocks(self.requests(part)):
                yield recommending.serve(requests, rules, k)
        else:
            for users in self.in_blocks(self.server.users.take(self.numbers(part))):
                found = recommending.for_users(users, rules, k, Ragged.empty(len(users)))
                yield recommending.listed(users["user_id"], found, rules)
