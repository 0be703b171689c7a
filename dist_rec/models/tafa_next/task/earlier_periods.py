"""The count network, which learns when users come back from several earlier periods of the training rows.

One validation period has few lists, and whatever was in fashion then. Counts, unlike learned vectors, can be
taken again as they stood at any time, so each earlier period gives more lists that leak nothing.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.models.tafa_next.counted_data import CountedData, Parts
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.nn.reranker import Reranker
from dist_rec.storage.storage import Location
from dist_rec.training.reranker_fit import JudgedLists, fit_reranker, users_of

if TYPE_CHECKING:
    from dist_rec.models.tafa_next.log_candidates import LogCandidates

_PERIODS = 5
_MARKS = 50  # times that cut the rows into equal parts
_PERIOD_MARKS = 6  # so a period has 12% of the rows
_STEP_MARKS = 5  # and the periods overlap a little
_ENOUGH_LISTS = 6000
_BLOCK_USERS = 256


def fit_count_network(
    network: Reranker, model: TafaNext, catalogue: Parts, data: CountedData, seed: int, folder: Location
) -> dict[str, Any]:
    """Return what metrics.json says of the fit. Every rank calls this, and the first one's network is fitted.

    The newest periods are taken, until the lists suffice. In a large log the very newest has enough.
    """
    from dist_rec.models.tafa_next.counting import count_rows  # these load Numba
    from dist_rec.models.tafa_next.log_candidates import LogCandidates

    world = data.world
    users = data.shards("users")
    pieces = users.pieces(0, users.rows)
    parts: list[JudgedLists] = []
    missing = _ENOUGH_LISTS
    for number, period in enumerate(_periods(data)):
        store = count_rows(
            catalogue, replace(data, before=period[0]), model.rating_scale, folder / str(number)
        )
        generator = LogCandidates(model, store, None)
        # The ranks take the pieces in turn, so the lists are those that one rank would make.
        for first in range(0, len(pieces), world.size):
            own: list[JudgedLists] = []
            if (place := first + world.rank) < len(pieces):
                logs = data.histories(pieces[place].read(HISTORY_COLUMNS))
                rng = np.random.default_rng([seed, number, place])
                own = _first(missing, _judged_lists(generator, data.targets, logs, period, rng))
            found = _first(missing, chain.from_iterable(world.gather_on_first(own)))
            parts += found
            missing = world.from_first(missing - sum(len(lists.lengths) for lists in found))
            if missing <= 0:
                break
        del store, generator
        if world.leads:
            (folder / str(number)).delete()
        if missing <= 0:
            break
    return world.from_first(fit_reranker(network, parts, seed, users_of(parts)) if world.leads else {})


def _first(count: int, blocks: Iterable[JudgedLists]) -> list[JudgedLists]:
    """Return the first blocks, as far as the one that has the `count`-th list."""
    taken = []
    for lists in blocks:
        taken.append(lists)
        if (count := count - len(lists.lengths)) <= 0:
            break
    return taken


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
    generator: "LogCandidates",
    targets: Targets,
    users: Histories,
    period: tuple[float, float],
    rng: np.random.Generator,
) -> Iterator[JudgedLists]:
    """Yield the lists of the users who had rows before the period, and a hit within it."""
    start, end = period
    is_later = users.times >= start
    wanted = users.items.where(targets.is_hit(users) & is_later & (users.times <= end)).union()
    earlier = users.where(~is_later)
    active = np.flatnonzero((wanted.lengths > 0) & (earlier.items.lengths > 0))
    for first in range(0, len(active), _BLOCK_USERS):
        block = active[first : first + _BLOCK_USERS]
        nothing = Ragged.empty(len(block))
        candidates = generator.by_counts(earlier.take(block), nothing, nothing, None, 0)
        yield JudgedLists.wanting(candidates, wanted.take(block), users.numbers[block]).thinned(rng)
