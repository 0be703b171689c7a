"""The count network, which learns when users come back from several earlier periods of the training rows.

One validation period has few lists, and whatever was in fashion then. Counts, unlike learned vectors, can be
taken again as they stood at any time, so each earlier period gives more lists that leak nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.models.tafa_next.counted_data import CountedData, Parts
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.nn.reranker import Reranker
from dist_rec.storage.storage import Location
from dist_rec.training.reranker_fit import JudgedLists, fit_reranker, users_of

_PERIODS = 5
_MARKS = 50  # times that cut the rows into equal parts
_PERIOD_MARKS = 6  # so a period has 12% of the rows
_STEP_MARKS = 5  # and the periods overlap a little
_ENOUGH_LISTS = 6000
_BLOCK_USERS = 256


def fit_count_network(
    network: Reranker, model: TafaNext, catalogue: Parts, data: CountedData, seed: int, folder: Location
) -> dict[str, Any]:
    """Return what metrics.json says of the fit. The newest periods are taken, until the lists suffice."""
    from dist_rec.models.tafa_next.counting import count_rows  # it loads Numba

    world = data.world
    everyone = CountedData.viewing(data, data.spec)
    rng = np.random.default_rng(seed)
    parts: list[JudgedLists] = []
    count = 0
    for number, (start, end) in enumerate(_periods(data)):
        store = count_rows(catalogue, replace(data, before=start), model.rating_scale, folder / str(number))
        for lists in _judged_lists(model, store, everyone, start, end, rng) if world.leads else ():
            parts.append(lists)
            if (count := count + len(lists.lengths)) >= _ENOUGH_LISTS:
                break
        if world.any(count >= _ENOUGH_LISTS):
            break
    return world.from_first(fit_reranker(network, parts, seed, users_of(parts)) if world.leads else {})


def _periods(data: CountedData) -> list[tuple[float, float]]:
    """Return the first and last time of each period, the newest first. Some positives precede each."""
    timeline = data.timeline()
    marks = timeline.clock.marks(_MARKS)
    first = timeline.first_like
    periods: dict[float, float] = {}
    for end in range(_MARKS - 1, _MARKS - 1 - _PERIODS * _STEP_MARKS, -_STEP_MARKS):
        start = marks[end - _PERIOD_MARKS]
        if first < start < math.inf:
            periods.setdefault(start, marks[end])
    return list(periods.items())


def _judged_lists(
    model: TafaNext,
    store: FeatureStore,
    data: CountedData,
    start: float,
    end: float,
    rng: np.random.Generator,
) -> Iterator[JudgedLists]:
    """Yield the lists of the users who had rows before the period, and a hit within it."""
    from dist_rec.models.tafa_next.log_candidates import LogCandidates  # it loads Numba

    generator = LogCandidates(model, store, None)
    for users in data.all_histories():
        is_later = users.times >= start
        wanted = users.items.where(data.targets.is_hit(users) & is_later & (users.times <= end)).union()
        earlier = users.where(~is_later)
        active = np.flatnonzero((wanted.lengths > 0) & (earlier.items.lengths > 0))
        for first in range(0, len(active), _BLOCK_USERS):
            block = active[first : first + _BLOCK_USERS]
            nothing = Ragged.empty(len(block))
            candidates = generator.by_counts(earlier.take(block), nothing, nothing, None, 0)
            yield JudgedLists.wanting(candidates, wanted.take(block), users.numbers[block]).thinned(rng)
