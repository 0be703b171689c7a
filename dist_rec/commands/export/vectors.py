"""The exports that are about the vectors themselves: nearest neighbours, and the embeddings."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from dist_rec.commands.export.job import Job
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.prepared import vector_column
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.neighbours import Neighbours, catalogue_of, neighbour_lists
from dist_rec.recommend.searching import own_rows, write_index
from dist_rec.search.faiss_index import faiss_library
from dist_rec.storage.steps import Resources
from dist_rec.storage.storage import Location

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader


class NeighbourLists(Job):
    inputs = ("users", "allow", "deny")
    rule_keys = ("where", "max_per", "show", "new_share")

    def check(self) -> None:
        kinds = ("items", "users") if self.bundle.kind == "reviews" else ("articles",)
        self.of = self.config.of or kinds[0]
        if self.of not in kinds:
            raise DistRecError(f"of={self.of}: this model has vectors of {' and '.join(kinds)}")
        if self.config.users and self.of != "users":
            raise DistRecError("users= goes with of=users")
        if self.config.unknown == "popular":
            raise DistRecError("unknown=popular is for users' items; an unknown user has no neighbours")
        for key in self.config.given_rules:
            if self.of == "users" or (self.of, key) == ("articles", "new_share"):
                raise DistRecError(f"{key} does not go with the neighbours of {self.of}")
        self.bundle.require_vectors()
        self.schema = neighbour_lists(self.of)

    @property
    def lists(self) -> int:
        return self.bundle.sizes.all_users if self.of == "users" else self.items

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        report = self.read_filters(reader, self.schema.names[0], catalogue_of(self.bundle, self.of))
        if not self.config.users:
            return self.lists, report
        report |= self.read_users(reader, self.config.unknown or "skip")
        reader.work.run("CREATE TABLE requests AS FROM wanted ORDER BY wanted.user")
        return self.keep_requests(reader), report

    def open(self) -> None:
        self.neighbours = Neighbours(self.bundle, self.of, self.searching)
        self.searching = self.neighbours.searching
        self.rules = self.list_rules(self.neighbours.catalogue)

    def blocks(self, part: int) -> Iterator[pa.Table]:
        wanted = self.requests(part) if self.config.users else pa.table({"user": self.numbers(part)})
        for block in self.in_blocks(wanted):
            numbers = block["user"].to_numpy()
            found = self.neighbours.rank(numbers, self.rules, self.config.k)
            ids = self.neighbours.catalogue.ids
            yield self.table_of([ids.take(numbers)], ids, found, self.rules)


class Embeddings(Job):
    """The items with their FAISS index, then the users in parts."""

    inputs = ("allow", "deny")
    needs_plan = True

    def check(self) -> None:
        self.bundle.require_vectors()
        self.of = "items" if self.bundle.kind == "reviews" else "articles"
        self.schema = pa.schema({"user_id": pa.string()})

    @property
    def lists(self) -> int:
        return self.bundle.sizes.all_users

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        column, ids = f"{self.of.removesuffix('s')}_id", self.bundle.ids("items")
        report, allowed = (
            self.read_filters(reader, column, Catalogue(pa.table({column: ids}))),
            self.allowed(),
        )
        items = (
            SavedItems(self.bundle, self.searching, self.config.popularity) if self.of == "items" else None
        )
        vectors = items.reweighted(items.vectors) if items else self.bundle.vectors("articles")
        if allowed is not None:  # the file of the index holds only the items that are exported
            ids = ids.take(allowed)
            vectors = vectors[allowed]
        if self.searching.approximate:
            self.searching.open(vectors, lambda: _sample(items, allowed) if items else own_rows(vectors))
        (self.result / f"{self.of}.parquet").write_table(
            pa.table({column: ids, "vector": vector_column(vectors)}), 2**14
        )
        self._write_index(vectors)
        return self.lists, report | {f"{self.of} and their index": len(ids)}

    def described(self) -> dict[str, Any]:
        if self.of == "articles":
            return {}
        layout = self.bundle.vector_layout
        parts = [
            {"name": name, "start": layout.columns(name).start, "width": width, "bias": name in layout.biases}
            for name, width in layout.widths.items()
        ]
        return {"vector_parts": parts}

    def _write_index(self, vectors: np.ndarray) -> None:
        """Searched as it is, the file must have the recall that was measured."""
        faiss, settings = faiss_library(), self.searching.facts.get("settings", {})
        if settings and "rescored_multiple" not in settings:
            (self.folder / "index.faiss").copy_to(self.result / "index.faiss")
            return
        (index := faiss.IndexFlatIP(vectors.shape[1])).add(vectors)
        if settings:
            with (self.folder / "index.faiss").on_disk() as path:
                index = faiss.IndexRefine(faiss.read_index(path), index)
            index.k_factor = settings["rescored_multiple"]
        write_index(self.result / "index.faiss", index)

    def open(self) -> None:
        """No index is searched for the users' vectors."""

    def part_file(self, part: int) -> Location:
        return self.result / "users" / f"part-{part:05d}.parquet"

    def blocks(self, part: int) -> Iterator[pa.Table]:
        numbers = self.numbers(part)
        vectors = vector_column(self.bundle.user_vectors(numbers))
        yield self.bundle.users().take(numbers, ["user_id"]).append_column("vector", vectors)

    def write(self, part: int, resources: Resources) -> dict[str, Any]:
        [users] = self.blocks(part)
        self.part_file(part).write_table(users)
        return {"rows": len(users), "first": [], "search": {}}


def _sample(items: SavedItems, allowed: np.ndarray | None) -> tuple[np.ndarray, Ragged]:
    """Return typical queries, with their seen items as places among the `allowed` ones."""
    queries, seen = items.sample(are_reweighted=False)  # the items have the weight
    if allowed is None:
        return queries, seen
    seen = seen.where(np.isin(seen.values, allowed))
    return queries, seen.with_values(np.searchsorted(allowed, seen.values))
