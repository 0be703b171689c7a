"""Our models, briefly trained on real data, stay above a floor on its validation rows."""

import pytest

import dist_rec


def validation_means(name, data, out, **keys):
    metrics = dist_rec.fit(name, data, out=out, device="cpu", **keys).metrics["valid"]
    return {metric: estimate["mean"] for metric, estimate in metrics.items()}


@pytest.mark.parametrize("name", ["tafa_rank", "tafa_next"])
def test_an_item_model_on_reviews_of_instruments(shared, tmp_path, name):
    found = validation_means(name, shared / "data/reviews/instruments.parquet", tmp_path, epochs=8)
    assert found["ndcg"] > 0.15  # two seeds gave 0.159 and 0.162, and wrmf 0.129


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
