"""The steps of skip-gram with negative sampling. The random numbers and the sigmoid's table are gensim's."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from dist_rec.kernels import simd
from dist_rec.kernels.compiled import FAST_MATH, njit

NEGATIVES = 3
WIDTH = 32  # it must divide that of the vectors
_TARGETS = NEGATIVES + 1
_LIMIT = 6  # a pair whose logit is beyond this is skipped
_CELLS = 1000
_CELLS_PER_UNIT = _CELLS // _LIMIT // 2
_SIGMOID = (1 / (1 + np.exp(_LIMIT * (1 - 2 * np.arange(_CELLS) / _CELLS)))).astype(np.float32)
_BUCKET_BITS = 15


class Noise(NamedTuple):
    """The distribution of the negatives."""

    cumulative: Array
    firsts: Array  # the first word of each bucket of draws, which spares a binary search

    @classmethod
    def of(cls, cumulative: Array) -> "Noise":
        firsts = cumulative.searchsorted(np.arange(0, int(cumulative[-1]), 2**_BUCKET_BITS))
        return cls(cumulative, firsts.astype(np.uint32))


@njit(inline="always")
def _advanced(state: int) -> int:
    return (state * 25214903917 + 11) & (2**48 - 1)


@njit(nogil=True, cache=True)
def draw_numbers(state: int, numbers: Array) -> int:
    """Fill the array with random numbers below 2**32, and return the generator's next state."""
    for place in range(len(numbers)):
        numbers[place] = state >> 16
        state = _advanced(state)
    return state


@njit(inline="always")
def _product(left: Array, row: int, right: Array, other_row: int) -> np.float32:
    sums = simd.zeros(WIDTH)
    for axis in range(0, left.shape[1], WIDTH):
        sums = sums + simd.load(left, row, axis, WIDTH) * simd.load(right, other_row, axis, WIDTH)
    return simd.total(sums)


@njit(nogil=True, includes=[simd.__file__], **FAST_MATH)
def train_windows(
    words: Array,
    starts: Array,
    stops: Array,
    inputs: Array,
    outputs: Array,
    cumulative: Array,
    firsts: Array,
    rate: float,
    state: int,
) -> None:
    """Each of the `words` is predicted from each other one between its start and its stop."""
    targets = np.empty((len(words), _TARGETS), np.uint32)  # of each pair of a window: the centre comes first
    logits = np.empty(_TARGETS, np.float32)
    steps = np.empty(_TARGETS, np.float32)
    for centre in range(len(words)):
        pairs = stops[centre] - starts[centre] - 1
        # A window's negatives are drawn together, so that no step waits for a draw or for memory.
        for pair in range(pairs):
            targets[pair, 0] = words[centre]
            for number in range(1, _TARGETS):
                draw = np.uint32(state >> 16) % cumulative[-1]
                state = _advanced(state)
                word = np.uint64(firsts[np.uint32(draw >> _BUCKET_BITS)])
                while cumulative[word] < draw:
                    word += np.uint64(1)
                targets[pair, number] = word
                for axis in range(0, outputs.shape[1], simd.LANES):
                    simd.prefetch(outputs, word, axis)
        for pair in range(pairs):
            place = starts[centre] + pair
            context = words[place + (place >= centre)]
            for number in range(_TARGETS):
                logits[number] = _product(inputs, context, outputs, targets[pair, number])
            for number in range(_TARGETS):
                logit = logits[number]
                for earlier in range(1, number):
                    if targets[pair, earlier] == targets[pair, number]:  # that step has moved its vector
                        logit += steps[earlier] * _product(inputs, context, inputs, context)
                steps[number] = 0
                if abs(logit) < _LIMIT and (number == 0 or targets[pair, number] != words[centre]):
                    chance = _SIGMOID[np.uint32((logit + np.float32(_LIMIT)) * np.float32(_CELLS_PER_UNIT))]
                    steps[number] = (np.float32(number == 0) - chance) * np.float32(rate)
            for axis in range(0, inputs.shape[1], WIDTH):
                given = simd.load(inputs, context, axis, WIDTH)
                gradient = simd.zeros(WIDTH)
                for number in range(_TARGETS):
                    output = simd.load(outputs, targets[pair, number], axis, WIDTH)
                    gradient = gradient + steps[number] * output
                    simd.store(outputs, targets[pair, number], axis, output + steps[number] * given)
                simd.store(inputs, context, axis, given + gradient)
