"""What is bought with each item."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from dist_rec.commands.export.job import Job
from dist_rec.core.errors import DistRecError
from dist_rec.models.basket_model import require_baskets
from dist_rec.recommend.carts import together_lists
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.neighbours import neighbour_lists

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader


class TogetherLists(Job):
    inputs = ("allow", "deny")
    rule_keys = ("where", "max_per", "show", "new_share")
    schema = neighbour_lists("items")

    def check(self) -> None:
        if self.bundle.kind != "reviews":
            raise DistRecError("what=together is for a model of items, and this one is for articles")
        require_baskets(self.bundle)

    @property
    def lists(self) -> int:
        return self.items

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        return self.lists, self.read_filters(reader, "item_id", self.bundle.catalogue)

    def open(self) -> None:
        self.saved = SavedItems(self.bundle, self.searching)
        self.rules = self.list_rules(self.saved.catalogue)

    def blocks(self, part: int) -> Iterator[pa.Table]:
        ids = self.saved.ids
        for block in self.in_blocks(pa.table({"item": self.numbers(part)})):
            numbers = block["item"].to_numpy()
            found = together_lists(self.saved, numbers, self.config.k, self.rules)
            yield self.table_of([ids.take(numbers)], ids, found, self.rules)
