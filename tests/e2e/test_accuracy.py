"""Our models, briefly trained on real data, stay above a floor on held-out rows."""

import duckdb
import pytest

import dist_rec


def validation_means(name, data, out, **keys):
    metrics = dist_rec.fit(name, data, out=out, device="cpu", refit=False, **keys).metrics["valid"]
    return {metric: estimate["mean"] for metric, estimate in metrics.items()}


def test_tafa_rank_on_reviews_of_instruments(shared, tmp_path):
    found = validation_means("tafa_rank", shared / "data/reviews/instruments.parquet", tmp_path, epochs=8)
    assert found["ndcg"] > 0.15  # two seeds gave 0.159 and 0.162, and wrmf 0.129


@pytest.fixture(scope="module")
def next_toy(shared):
    """Train `tafa_next` on the 1,500 commonest toys, and give its NDCG@10 on each user's last row.

    Nothing is fitted on those rows. The re-ranker and the blend are fitted on the rows before them.
    """
    toys = duckdb.read_parquet(str(shared / "data/next/toys.parquet"))
    rows = toys.query(
        "toys",
        """SELECT user_id, item_id, timestamp FROM toys
        WHERE item_id IN (SELECT item_id FROM toys GROUP BY ALL ORDER BY count(*) DESC, item_id LIMIT 1500)
        QUALIFY count(*) OVER (PARTITION BY user_id) >= 4 ORDER BY ALL""",
    ).to_arrow_table()

    def score(**model):
        keys = {"split_by": "leave_last_out", "epochs": 4, "refit": False, "device": "cpu"}
        return dist_rec.fit("tafa_next", rows, model={"dim": 64, **model}, **keys).metrics["test"]["ndcg@10"][
            "mean"
        ]

    return score


def test_tafa_next_finds_the_next_toy(next_toy):
    assert next_toy() > 0.1  # it gave 0.110


def test_its_first_stage_does_so_only_with_its_sequence_part(next_toy):
    """The re-ranker's counted transitions would hide a broken transformer."""
    assert (
        next_toy(rerank=False) > 0.078 > next_toy(rerank=False, sequence_dim=0)
    )  # they gave 0.086 and 0.066


@pytest.mark.slow
def test_polar_hybrid_on_citeulike(shared, tmp_path):
    found = validation_means(
        "polar_hybrid",
        shared / "data/articles/citeulike",
        tmp_path,
        vectors=shared / "data/vectors/glove.6B.50d.subset.txt.gz",
        epochs=1,
        model={"dim": 64, "cnn_share": 0.03},
    )
    assert found["ndcg@3"] > 0.64  # two seeds gave 0.667 and 0.669
    assert found["one_shot_ndcg@3"] > 0.76  # and 0.788 and 0.792
