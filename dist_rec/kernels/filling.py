"""The loop that fills lists place by place, for `recommend/filling.py`."""

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit


def fill_places(
    lists: tuple[Array, Array],
    candidates: tuple[Array, Array, Array, Array],
    quotas: tuple[Array, Array, Array],
    share: tuple[Array, int, int],
) -> Array:
    """Write into the lists' empty places; return which lists ran into the end of a search that was cut off.

    The candidates are each list's best items, and after all those each list's best new items.
    """
    items, scores = lists
    found, starts, found_scores, was_cut = candidates
    groups, group_starts, most = quotas
    is_new, new_places, k = share
    room = most.copy()
    is_listed = np.zeros(len(is_new), np.bool_)
    unfinished = np.zeros(len(items), np.bool_)

    def first_with_room(at: int, end: int) -> int:
        while at < end:
            fits = not is_listed[found[at]]
            for cell in range(group_starts[found[at]], group_starts[found[at] + 1]):
                fits = fits and room[groups[cell]] > 0
            if fits:
                break
            at += 1
        return at

    def count(item: int, step: int) -> None:
        is_listed[item] = step > 0
        for cell in range(group_starts[item], group_starts[item + 1]):
            room[groups[cell]] -= step

    for row in range(len(items)):
        new_row = len(items) + row
        new_items = 0
        best, best_end = starts[row : row + 2]
        new, new_end = starts[new_row : new_row + 2]
        for place in range(items.shape[1]):
            if items[row, place] < 0:
                best = first_with_room(best, best_end)
                wants_new = best == best_end or new_items < (place + 1) * new_places // k
                if wants_new:
                    new = first_with_room(new, new_end)
                if (best == best_end and was_cut[row]) or (wants_new and new == new_end and was_cut[new_row]):
                    unfinished[row] = True
                    break
                if best == best_end and new == new_end:
                    break
                items[row, place] = found[new if wants_new and new < new_end else best]
                # A later search in two stages may find a better item than an earlier one did.
                score = found_scores[best if best < best_end else new]
                scores[row, place] = min(score, scores[row, place - 1] if place else np.inf)
            count(items[row, place], 1)
            new_items += int(is_new[items[row, place]])
        for item in items[row]:
            if item >= 0:
                count(item, -1)
    return unfinished


compiled_fill_places = njit(nogil=True, cache=True)(fill_places)
