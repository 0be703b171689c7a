"""Which rows a model is fitted on, and which rows a query reads. The two are separate."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from dist_rec.data.interactions.histories import HISTORY_COLUMNS, SPLITS, Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.data.prepared import Prepared


@dataclass(frozen=True)
class QueryRows:
    """For each use of a user's query, the last split whose rows it reads."""

    served: str
    valid: str
    test: str

    def last_split(self, scored: str | None) -> str:
        """`scored` is the split that the lists will be scored on, or None for lists that are served."""
        return {None: self.served, "valid": self.valid, "test": self.test}[scored]


@dataclass(frozen=True)
class TrainingData(Prepared):
    """Prepared data as a model sees it while it is fitted: the rows of the splits up to `last_split`."""

    last_split: str = "train"
    targets: Targets = field(default_factory=Targets)  # what the model is to predict, and is scored on

    @classmethod
    def of(cls, data: Prepared, refit: bool = False, targets: Targets | None = None) -> "TrainingData":
        return cls(data.folder, data.manifest, "test" if refit else "train", targets or Targets())

    def with_whole_catalogue(self) -> "TrainingData":
        """The same data, in which the catalogue's items without rows are items like the others."""
        sizes = {"items": self.sizes.items + self.sizes.items_without_rows, "items_without_rows": 0}
        return replace(self, manifest=self.manifest | {"sizes": self.manifest["sizes"] | sizes})

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        table = super().table(name, columns)
        if name != "items" or len(table) == self.sizes.items:
            return table
        ids = super().table("catalogue", ["item_id"])[0][len(table) :]
        added = [ids if column == "item_id" else np.zeros(len(ids), int) for column in table.column_names]
        return pa.concat_tables([table, pa.table(added, table.column_names).cast(table.schema)])

    @property
    def is_refit(self) -> bool:
        """Whether it shows every row, so that none is held out."""
        return self.last_split == "test"

    @property
    def splits(self) -> list[str]:
        return [split for split, code in SPLITS.items() if code <= SPLITS[self.last_split]]

    @property
    def query_rows(self) -> QueryRows:
        """A served user is read with all their rows.

        When the test rows are the latest, a test query reads the validation rows too, as in the
        published next-item tables. Under a random split it reads the training rows alone.
        """
        return QueryRows(served="test", valid="train", test="valid" if self.test_rows_are_later else "train")

    @property
    def user_count(self) -> int:
        """The users who have a row here."""
        return self.sizes.all_users if self.is_refit else self.sizes.users

    @property
    def user_span(self) -> int:
        """The first users of the table, as far as the last who has a row here.

        It is `user_count` until rows are added. New users then follow some who have only held-out rows.
        """
        return self.sizes.all_users if self.is_refit else self.manifest["user_span"]

    def item_counts(self, recent: bool = False) -> np.ndarray:
        """Each item's positives among these rows, or among the newest of them."""
        column = ("all_" if self.is_refit else "train_") + ("recent" if recent else "positives")
        return self.table("items", [column])[column].to_numpy()

    def item_weights(self, recent: bool = False) -> np.ndarray:
        """`item_counts`, with each positive counted by its weight over the mean weight."""
        if self.kind != "reviews":
            return self.item_counts(recent).astype(np.float64)
        column = ("all_" if self.is_refit else "train_") + ("recent_weight" if recent else "weight")
        return self.table("items", [column])[column].to_numpy().astype(np.float64) / self.sizes.mean_weight

    def histories(self, users: pa.Table) -> Histories:
        """A block of the `users` table, without the rows that are held out."""
        return Histories.from_table(users).through(self.last_split)

    def all_histories(self, *extra_columns: str) -> Iterator[Histories]:
        return map(self.histories, self.shards("users").read([*HISTORY_COLUMNS, *extra_columns]))

    def all_logs(self) -> Iterator[Histories]:
        """Yield `all_histories` with their repeats."""
        for users in self.shards("users").read(HISTORY_COLUMNS):
            yield Histories.from_table(users).through(self.last_split, repeats=True)
