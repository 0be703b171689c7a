"""Sequences of unequal length, laid out step by step with no padding.

Sequences are sorted longest first; the cells of step 0 come first, then those of step 1, and so on.
It is all worked out on the host, so that a training step never waits for the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.ragged import Ragged, offsets_of, spans


class Packed(NamedTuple):
    widths: list[int]  # the sequences still running at each step
    distinct: Tensor  # the values that occur
    values: Tensor  # each cell's value, as a place in `distinct`
    columns: Tensor  # each cell's sequence, counted longest first
    grid: Tensor  # each cell's place in a flat [steps, sequences] grid
    mirror: Tensor  # the permutation of the cells that reverses every sequence
    by_sequence: Tensor  # the cells, one sequence after another
    starts: Tensor  # where each sequence begins in `by_sequence`
    order: Tensor  # the sequences as they were given, longest first

    def softmax(self, scores: Tensor) -> Tensor:
        """Of a score for each cell, within each sequence."""
        steps, sequences = len(self.widths), self.widths[0]
        grid = scores.new_full((steps * sequences,), -torch.inf).index_copy(0, self.grid, scores)
        return grid.view(steps, sequences).softmax(0).flatten().index_select(0, self.grid)


def pack(sequences: Ragged) -> Packed:
    """Lay out sequences, of which there is at least one and none is empty."""
    order = np.argsort(-sequences.lengths, kind="stable")
    lengths = sequences.lengths[order]
    widths = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
    steps, columns = np.repeat(np.arange(len(widths)), widths), spans(np.zeros_like(widths), widths)
    distinct, values = _renumbered(sequences.values[sequences.offsets[order][columns] + steps])
    mirror = offsets_of(widths)[lengths[columns] - 1 - steps] + columns
    by_sequence = np.empty_like(columns)
    by_sequence[offsets_of(lengths)[columns] + steps] = np.arange(len(columns))
    arrays = (
        distinct,
        values,
        columns,
        steps * len(lengths) + columns,
        mirror,
        by_sequence,
        offsets_of(lengths)[:-1],
        order,
    )
    return Packed(
        widths.tolist(), *(torch.from_numpy(array.astype(np.int64, copy=False)) for array in arrays)
    )


def _renumbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, for numbers of a table's rows. Marking them is faster than sorting."""
    occurs = np.zeros(values.max() + 1, bool)
    occurs[values] = True
    distinct, places = np.flatnonzero(occurs), np.empty(len(occurs), np.int64)
    places[distinct] = np.arange(len(distinct))
    return distinct, places[values]
