"""Training examples for the embedding: a query, perhaps with a support set, and candidates to choose from."""

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.device_ragged import DeviceRagged, DeviceSets, with_spare
from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import unit_rows
from dist_rec.data.articles.lists import Lists
from dist_rec.models.polar_hybrid.embedding import Bags
from dist_rec.nn.word_vectors import word_weights
from dist_rec.parallel.row_blocks import rows_in, shared_blocks
from dist_rec.storage.spilling import joined
from dist_rec.training.triples import TrainingLists, Triples

MOST_SUPPORT = 3
_CAPACITY_STEPS = 16  # the room for a step's words is rounded up, so that most epochs have the same


class EpisodeLists(TrainingLists):
    def __init__(self, lists: Lists, near: Ragged, device: torch.device) -> None:
        super().__init__(lists, near, device)
        positives = lists.articles.where(lists.labels > 0)
        liked = lists.support.where(lists.support_labels > 0)
        self.known = DeviceSets(DeviceRagged.of(positives.union(liked), device))
        # Support sets are drawn from the user's feedback, or else from the list itself.
        own = (lists.support.lengths == 0)[lists.articles.owners]
        owners = np.concatenate([lists.support.owners, lists.articles.owners[own]])
        values = np.concatenate([lists.support.values, lists.articles.values[own]])
        labels = np.concatenate([lists.support_labels, lists.labels[own].clip(max=1)])
        order = np.argsort(owners, kind="stable")
        values_on_device, self.pool_labels, lengths = copy_to_device(
            device,
            with_spare(values[order]),
            with_spare(labels[order]),
            np.bincount(owners, minlength=len(lists)),
        )
        self.pool = DeviceRagged.from_lengths(values_on_device, lengths)

    def support(
        self, rows: Tensor, triples: Triples, share: float, dislike: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Give `share` of the queries up to three articles, of which none is the query or its answer.

        It returns the articles and their weights as [*rows, 3]. A place that is not used has the weight 0.
        """
        device = rows.device
        owners = self.pool.owners
        noise = torch.randint(2**32, owners.shape, generator=generator, device=device)
        shuffled = ((owners << 32) + noise).argsort(stable=True)
        shuffled = torch.cat([shuffled, shuffled.new_full((1,), len(shuffled))])
        # Two more than are needed, since the query and its answer may be among them.
        places, real = self.pool.places(rows[..., None], torch.arange(MOST_SUPPORT + 2, device=device))
        articles = self.pool.values[shuffled[places]].long()
        labels = self.pool_labels[shuffled[places]]
        eligible = real & (articles != triples.articles[:2, ..., None]).all(0)

        wanted = torch.randint(1, MOST_SUPPORT + 1, rows.shape, generator=generator, device=device)
        wanted *= torch.rand(rows.shape, generator=generator, device=device) < share
        chosen = eligible & (eligible.cumsum(-1) <= wanted[..., None])
        weights = labels.masked_fill(labels == 0, -dislike) * chosen / chosen.sum(-1, True).clamp(min=1)
        first = (~chosen).byte().argsort(dim=-1, stable=True)[..., :MOST_SUPPORT]
        return articles.gather(-1, first), weights.gather(-1, first)

    def masked(self, rows: Tensor, candidates: Tensor, worse_labels: Tensor) -> Tensor:
        """Mark each query's candidates that are neither its answer nor known to be worse than that."""
        masked = self.known.contains(rows[:, None], candidates) | (candidates == self.queries[rows, None])
        masked.diagonal(len(rows)).logical_and_(worse_labels == 0)  # a lower grade is a fair rival
        masked.diagonal().fill_(False)
        return masked


class CatalogueBags:
    """Every article's distinct words, with their weights."""

    def __init__(self, corpus: Ragged, rarity: np.ndarray, device: torch.device) -> None:
        def bags(rows: slice) -> list[np.ndarray]:
            matrix = unit_rows(word_weights(rows_in(corpus, rows), rarity))
            cells = [matrix.indices, matrix.data]
            return [*(map(with_spare, cells) if rows.stop == len(corpus) else cells), np.diff(matrix.indptr)]

        arrays = joined(shared_blocks(len(corpus), bags))
        words, self.weights, lengths = (torch.from_numpy(array).to(device) for array in arrays)
        self.words = DeviceRagged.from_lengths(words, lengths)

    def capacity(self, steps: Tensor) -> int:
        """Return the room for the words of any row of article numbers. This syncs."""
        needed = int(self.words.lengths[steps].sum(1).max())
        unit = max(1, 2 ** needed.bit_length() // _CAPACITY_STEPS)
        return -(-needed // unit) * unit

    def of(self, articles: Tensor, capacity: int) -> Bags:
        """Bags of `capacity` words in all. The padding is spread over them: a GPU sums a bag in sequence."""
        lengths = self.words.lengths[articles]
        device = articles.device
        padding = (capacity - lengths.sum() + torch.arange(len(articles), device=device)) // len(articles)
        widths = lengths + padding
        starts = widths.cumsum(0) - widths
        owners = torch.repeat_interleave(widths, output_size=capacity)
        places, _ = self.words.places(
            articles[owners], torch.arange(capacity, device=device) - starts[owners]
        )
        return Bags(articles, self.words.values[places].long(), starts, self.weights[places])
