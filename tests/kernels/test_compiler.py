"""Our way through Numba's compiler gives what its own does, for less work."""

import gc

import numpy as np
import pytest

from dist_rec.kernels.compiled import njit

numba = pytest.importorskip("numba")


def sums_with(decorate):
    @decorate()
    def shifted(values, shift):
        if shift > 100:
            raise IndexError("too far")
        result = np.zeros(len(values), np.float32)
        for place in range(len(values)):
            result[place] = max(values[place], 0) + shift
        return result

    @decorate()
    def sums(values, shift):
        return shifted(values, 1)[0] + shifted(values, 2)[1] + shifted(values, shift)[2]

    return shifted, sums


def test_a_callee_is_compiled_once_without_machine_code_and_gives_what_numbas_own_way_does():
    values = np.random.default_rng(0).normal(size=40).astype(np.float32)
    shifted, sums = sums_with(njit)
    found = sums(values, 3)
    [compiled] = shifted._callee.overloads.values()
    assert not shifted.signatures and not list(compiled.library.get_defined_functions())
    assert gc.isenabled()
    with pytest.raises(IndexError, match="too far"):
        sums(values, 101)

    # Numba's own decorator now meets the `np.zeros` and the `max` that ours has left behind.
    plain_shifted, plain_sums = sums_with(numba.njit)
    assert found == plain_sums(values, 3)
    np.testing.assert_array_equal(shifted(values, 3), plain_shifted(values, 3))
