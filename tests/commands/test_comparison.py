"""The statistics of `compare`."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from dist_rec.core.ragged import Ragged
from dist_rec.evaluation.comparison import Record, holm, paired_p
from dist_rec.search.ranking import Ranking


@pytest.mark.parametrize("seed", range(5))
def test_the_paired_test_equals_scipys(seed):
    one, other = np.random.default_rng(seed).random((2, 5 + 20 * seed))
    assert paired_p(one, other) == pytest.approx(ttest_rel(one, other).pvalue)
    assert paired_p(one, one) == 1


def test_holms_correction():
    assert holm([0.04, 0.01, 0.03, 0.6, 0.5]) == pytest.approx([0.12, 0.05, 0.12, 1, 1])
    assert holm([]) == []


def test_lists_are_described_by_their_top_ten():
    record = Record(["ndcg"])
    for lists in [[1]], [[*range(12)], [1]]:
        items = Ragged.from_lists(lists)
        record.saw(Ranking(items, np.zeros(len(items.values))))
    popularity = np.array([0, 7, *[0] * 10, 5, 0, 0, 0, 0, 0, 0, 0])
    novelty = (3 * np.log2(32 / 8) + 9 * np.log2(32)) / 12
    assert record.described(popularity) == pytest.approx(
        {"coverage": 0.5, "novelty": novelty, "popularity": 21 / 12}
    )
