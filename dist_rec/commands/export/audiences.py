"""Each item's likeliest users. Workers score parts of the users, and then merge them by item."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from dist_rec.commands.export.item_lists import ItemLists
from dist_rec.core.errors import DistRecError, memory_advice
from dist_rec.core.ragged import Ragged
from dist_rec.recommend.audience import BLOCK_USERS, Audiences, Pairs, best_users
from dist_rec.search.ranking import Ranking
from dist_rec.storage.scratch import pick_scratch, write_scratch
from dist_rec.storage.steps import Resources, Steps
from dist_rec.storage.storage import Location

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader

_MOST_USER_PARTS = 64  # each leaves k users for every item


class AudienceLists(ItemLists):
    rule_keys = ("where", "show", "seen")
    schema = pa.schema(
        {"item_id": pa.string(), "user_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
    )
    needs_plan = True

    def check(self) -> None:
        if self.bundle.kind != "reviews":
            raise DistRecError("what=audience is for models of items; a model of articles knows no users")
        if self.config.unknown == "popular":
            raise DistRecError("unknown=popular is for users' items; an unknown user is in no audience")

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        report = self.read_filters(reader, "item_id", self.bundle.catalogue)
        report |= self.read_users(reader, self.config.unknown or "skip")
        report |= self.request_users(reader)
        self.user_blocks = max(1, -(-self.keep_requests(reader, BLOCK_USERS) // BLOCK_USERS))
        allowed = self.allowed()
        return self.items if allowed is None else len(allowed), report

    def plan(self, resources: Resources) -> dict[str, Any]:
        return super().plan(resources) | {"user_blocks": self.user_blocks}

    def before_parts(self, steps: Steps, plan: dict[str, Any]) -> None:
        self.user_blocks = plan["user_blocks"]
        self.user_parts = min(self.user_blocks, _MOST_USER_PARTS)
        steps.each("scoring the users", self._score_users, range(self.user_parts), on_device=True)

    def open(self) -> None:
        super().open()
        self.audiences = Audiences(self.saved)
        self.user_ids = self.bundle.ids("users")
        self.asked = (
            np.arange(self.items) if self.rules.allowed is None else np.flatnonzero(self.rules.allowed)
        )

    def blocks(self, part: int) -> Iterator[pa.Table]:
        places = np.arange(part * self.part_lists, min((part + 1) * self.part_lists, len(self.asked)))
        found = best_users(self._best_of_parts(places), len(places), self.config.k)
        items = self.asked[places][found.items.owners]
        columns = [self.saved.ids.take(items), self.user_ids.take(found.items.values)]
        columns += [found.ranks.astype(np.int32), found.scores, *self.rules.shown_of(items).values()]
        yield pa.table(columns, schema=self.schema)

    @memory_advice("scoring the users", "lower k, or ask for fewer items with allow=")
    def _score_users(self, part: int, resources: Resources) -> None:
        self.be_ready(resources)
        found = best_users(self._pairs(part), len(self.asked), self.config.k)
        lists = {
            "users": found.items.to_arrow(pa.int32()),
            "scores": found.items.with_values(found.scores).to_arrow(pa.float32()),
        }
        write_scratch(self._best_file(part), pa.table(lists), for_picking=True)

    def _pairs(self, part: int) -> Iterator[Pairs]:
        for block in range(part, self.user_blocks, self.user_parts):
            if len(requests := self.requests(block)):
                engine = self.engine.over(requests["user"].to_numpy())
                excluded = Ragged.from_arrow(requests["excluded"])
                rows = np.arange(len(requests))
                yield from self.audiences.pairs(engine, rows, self.asked, self.config.k, self.rules, excluded)

    def _best_of_parts(self, places: np.ndarray) -> Iterator[Pairs]:
        for part in range(self.user_parts):
            lists = pick_scratch(self._best_file(part), places)
            yield Pairs.of(
                Ranking(Ragged.from_arrow(lists["users"]), Ragged.from_arrow(lists["scores"]).values)
            )

    def _best_file(self, part: int) -> Location:
        return self.folder / "audiences" / f"{part}.arrow"
