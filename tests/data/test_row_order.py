"""Cells are read by several queries and then put side by side, so each query must keep the rows' order."""

import numpy as np

from dist_rec.data.read.cells import filled
from dist_rec.data.read.workspace import workspace


def test_asking_whether_cells_are_filled_keeps_the_order_on_several_threads():
    """A join loses the order only now and then, so the plan is checked too."""
    with workspace(threads=2) as work:
        work.run("CREATE TABLE cells AS SELECT range AS place, range::VARCHAR AS cell FROM range(250000)")
        sql = f"SELECT place, {filled('cell')} FROM cells"
        assert np.array_equal(work.table(sql)["place"], np.arange(250_000))
        assert "join" not in work.db.sql(sql).explain().lower()
