"""Lists of unequal length."""

import numpy as np
import pytest

from dist_rec.core.ragged import Ragged


@pytest.mark.parametrize(("asked", "span"), [(50, 40), (5000, 40), (5000, 10**6)])
def test_contains_agrees_with_sets_by_a_search_or_by_a_table(asked, span):
    rng = np.random.default_rng(0)
    lists = [rng.integers(0, 30, rng.integers(0, 12)) * (span // 40) for _ in range(20)]
    owners = rng.integers(0, 20, (asked, 1))
    values = np.maximum(rng.integers(-1, 40, (asked, 2)) * (span // 40), -1)
    expected = [[value in lists[owner] for value in row] for [owner], row in zip(owners, values, strict=True)]
    assert Ragged.from_arrays(lists).contains(owners, values).tolist() == expected
