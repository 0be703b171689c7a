"""Training examples for pair scorers, drawn on the device for a whole block of lists at once."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.device_ragged import DeviceRagged, DeviceSets, random_below, with_spare
from dist_rec.core.devices import copy_to_device
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.lists import Lists
from dist_rec.data.articles.negatives import TRIES, TRIES_BY_POPULARITY


class Triples(NamedTuple):
    articles: Tensor  # [3, ...]: the queries, the better articles and the worse
    worse_labels: Tensor  # above 0 where graded labels put one positive below another


class PopularitySampler:
    """Draws articles as often as they are positives, so popularity cannot tell the two apart."""

    def __init__(self, counts: np.ndarray, device: torch.device) -> None:
        self.cumulative = copy_to_device(device, counts)[0].cumsum(0)
        self.total = int(counts.sum())

    def by_popularity(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        draws = torch.randint(self.total, shape, generator=generator, device=generator.device)
        return torch.searchsorted(self.cumulative, draws, right=True)

    def uniformly(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randint(len(self.cumulative), shape, generator=generator, device=generator.device)


class TrainingLists:
    """Judged lists, all of which hold a positive.

    Each is sorted by falling label. Its positives are then its first entries, and those below any entry
    its last, so drawing one of either is drawing a place in a range.
    """

    def __init__(self, lists: Lists, near: Ragged, device: torch.device) -> None:
        owners = lists.articles.owners
        order = np.lexsort((-lists.labels, owners))
        labels = lists.labels[order]
        begins_grade = np.ones(len(labels), bool)
        begins_grade[1:] = (np.diff(labels) != 0) | (np.diff(owners) != 0)
        grades = np.cumsum(begins_grade) - 1
        lower = lists.articles.offsets[owners + 1] - np.searchsorted(grades, grades, side="right")
        queries, self.positive_counts, self.labels, self.lower_counts = copy_to_device(
            device,
            lists.queries,
            np.bincount(owners[labels > 0], minlength=len(lists)),
            with_spare(labels),
            lower,
        )
        self.queries = queries.long()
        self.articles = DeviceRagged.of(lists.articles.with_values(lists.articles.values[order]), device)
        self.listed = DeviceSets(self.articles)
        self.near = DeviceRagged.of(near, device)

    def deal(self, steps: int, width: int, generator: torch.Generator) -> Tensor:
        """Return all list numbers in a random order, as [steps, at least `width`].

        The first few come twice to make all steps equally wide, since padding would skew the batch norms.
        """
        count = len(self.queries)
        device = self.queries.device
        if not count:
            return self.queries.view(steps, 0)
        width = max(width, math.ceil(count / steps))
        order = torch.randperm(count, generator=generator, device=device)
        return order[torch.arange(steps * width, device=device) % count].view(steps, width)

    def triples(
        self, rows: Tensor, near_share: float, sampler: PopularitySampler, generator: torch.Generator
    ) -> Triples:
        """Draw one triple from each of the numbered lists.

        The worse article is one that the list labels lower. Failing that it is drawn: in `near_share` of
        the cases from `near`, the positives of the query's positives, and otherwise by popularity.
        """
        queries = self.queries[rows]
        better = self.articles.starts[rows] + random_below(self.positive_counts[rows], generator)

        worse = self._unlisted(rows, queries, sampler, generator)
        places, has_near = self.near.places(rows, random_below(self.near.lengths[rows], generator))
        is_close = torch.rand(rows.shape, generator=generator, device=rows.device) < near_share
        worse = torch.where(has_near & is_close, self.near.values[places], worse)

        # Where the list has nothing lower, this is the place after its end.
        lower_counts = self.lower_counts[better]
        within = self.articles.lengths[rows] - lower_counts + random_below(lower_counts, generator)
        places, is_judged = self.articles.places(rows, within)
        worse = torch.where(is_judged, self.articles.values[places], worse)
        return Triples(
            torch.stack([queries, self.articles.values[better].long(), worse]), self.labels[places]
        )

    def _unlisted(
        self, rows: Tensor, queries: Tensor, sampler: PopularitySampler, generator: torch.Generator
    ) -> Tensor:
        """Every try is made for every list, since asking whether any still waits would sync."""
        drawn = sampler.by_popularity(rows.shape, generator)
        for attempt in range(1, TRIES):
            draw = sampler.by_popularity if attempt < TRIES_BY_POPULARITY else sampler.uniformly
            waiting = (drawn == queries) | self.listed.contains(rows, drawn)
            drawn = torch.where(waiting, draw(rows.shape, generator), drawn)
        return drawn
