"""A block of queries, each with its judged or candidate articles and its user's support set."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dist_rec.core.ragged import Ragged


@dataclass(frozen=True)
class Lists:
    """`labels` runs parallel to `articles.values`, and `support_labels` to `support.values`."""

    queries: np.ndarray
    articles: Ragged
    labels: np.ndarray
    support: Ragged
    support_labels: np.ndarray

    @classmethod
    def from_table(cls, table: pa.Table) -> "Lists":
        articles, labels, support, support_labels = (
            Ragged.from_arrow(table[name]) for name in ("articles", "labels", "support", "support_labels")
        )
        return cls(table["query"].to_numpy(), articles, labels.values, support, support_labels.values)

    def __len__(self) -> int:
        return len(self.queries)

    def take(self, rows: np.ndarray) -> "Lists":
        labels = self.articles.with_values(self.labels).take(rows).values
        support_labels = self.support.with_values(self.support_labels).take(rows).values
        return Lists(
            self.queries[rows], self.articles.take(rows), labels, self.support.take(rows), support_labels
        )

    def with_articles(self, articles: Ragged) -> "Lists":
        """Other articles in each list. Those that it did not hold are labelled 0."""
        labels = np.append(self.labels, np.float32(0))[self.articles.find(articles.owners, articles.values)]
        return replace(self, articles=articles, labels=labels)

    def with_support(self, keep: np.ndarray | bool) -> "Lists":
        keep = np.broadcast_to(keep, self.support_labels.shape)
        return replace(self, support=self.support.where(keep), support_labels=self.support_labels[keep])

    def support_weights(self, dislike: float) -> np.ndarray:
        """Each support article's label over the size of its set. A label of 0 counts as -`dislike`."""
        labels = np.where(self.support_labels == 0, -dislike, self.support_labels)
        return (labels / self.support.lengths[self.support.owners]).astype(np.float32)

    def without_answers(self) -> "Lists":
        """A user's feedback may hold the very articles that are judged. Those leave the support set."""
        owners, support = self.support.owners, self.support.values
        return self.with_support((support != self.queries[owners]) & ~self.articles.contains(owners, support))

    def divided(self) -> tuple["Lists", np.ndarray]:
        """A random third of each list becomes its support set. Also returns which articles stayed.

        Graded labels are scaled to at most 1 there. A list divides the same way in any block.
        """
        moved = np.zeros(len(self.labels), bool)
        scaled = self.labels.clip(min=0)
        for query, start, stop in zip(
            self.queries, self.articles.offsets, self.articles.offsets[1:], strict=False
        ):
            order = np.random.default_rng([query, *self.articles.values[start:stop]]).permutation(
                stop - start
            )
            moved[start + order[: (stop - start + 1) // 3]] = True
            scaled[start:stop] /= scaled[start:stop].max(initial=0) or 1
        kept = ~moved
        lists = Lists(
            self.queries,
            self.articles.where(kept),
            self.labels[kept],
            self.articles.where(moved),
            scaled[moved],
        )
        return lists, kept
