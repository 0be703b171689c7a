"""Every way into the one loop gives the same scores."""

import numpy as np
import pytest

from dist_rec.core.ragged import Ragged
from dist_rec.evaluation.items import ITEM_METRICS, item_values
from dist_rec.evaluation.loop import score_queries, score_users
from dist_rec.evaluation.tally import Tally
from dist_rec.recommend.query import Query
from dist_rec.search.ranking import Ranking
from tests.helpers import SMALL_TAFA, task_for


@pytest.mark.parametrize("hide", ["seen", "train_positives"])
def test_users_who_stay_on_the_device_score_as_those_who_go_through_a_store(prepared, hide):
    task = task_for("tafa_base", prepared, *SMALL_TAFA, f"hide={hide}")
    assert task.evaluate("valid", quick=True) == task.evaluate("valid")


def test_a_block_of_users_scores_as_their_single_queries_do(prepared):
    task = task_for("rp3beta", prepared)
    task.model.fit(task.data, seed=0)
    engine = next(task.engines("test", quick=False))
    block = next(score_users([engine], "test", task.targets))
    queries = [Query(user) for user in range(len(block.users))]
    np.testing.assert_equal(score_queries(engine, queries, block.wanted), block.values)
    assert block.values["ndcg"].mean() > 0.1


def test_a_user_who_wants_nothing_is_not_counted():
    lists = Ranking.in_order(Ragged.from_lists([[1], [1], []]))
    tally = Tally(ITEM_METRICS)
    tally.add(item_values(lists, Ragged.from_lists([[1], [], [1]])))
    assert {found["n"] for found in tally.metrics().values()} == {2}
    assert tally.metrics()["ndcg"]["mean"] == 0.5
