"""Updates that name articles which a model knows already."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from dist_rec import fit
from tests.helpers import weights

HYBRID = {"epochs": 1, "vector_dim": 8, "model": {"dim": 8, "negatives": 16, "cnn_share": 0.0}}


def scores(model, query):
    return {row["article_id"]: row["score"] for row in model.related(query, 1000).to_list()}


@pytest.mark.parametrize("name", ["tfidf", "sentence_encoder", "polar_hybrid"])
def test_a_known_article_takes_its_new_text_and_title(name, article_folder, tmp_path, request):
    rows = pq.read_table(article_folder / "articles.parquet").to_pylist()
    settings = {}
    if name != "tfidf":
        encoder = str(request.getfixturevalue("word_encoder"))
        settings = (
            HYBRID | {"encoder": encoder} if name == "polar_hybrid" else {"model": {"encoder": encoder}}
        )
    lone = rows[0] | {"article_id": "lone"}  # it has no link
    tables = {file.stem: pq.read_table(file) for file in article_folder.iterdir()} | {
        "articles": [*rows, lone]
    }
    model = fit(name, tables, out=tmp_path / "run", refit=False, device="cpu", **settings)
    assert model.update(items=rows).version == model.version

    before = scores(model, "lone")
    retitled = model.update(items=[{"article_id": "lone", "title": "Erratum"}])
    assert scores(retitled, "lone") == pytest.approx(before, abs=1e-5)
    [best] = retitled.related(rows[0]["article_id"], allow=["lone"], show=["title"]).to_list()
    assert best["title"] == "Erratum"

    farthest = min((row for row in rows[1:] if row["abstract"]), key=lambda row: before[row["article_id"]])
    rewritten = model.update(items=[farthest | {"article_id": "lone"}, farthest | {"article_id": "twin"}])
    lone_scores, twin_scores = (scores(rewritten, query) for query in ("lone", "twin"))
    others = [row["article_id"] for row in rows]
    assert np.corrcoef(*([found[one] for one in others] for found in (lone_scores, twin_scores)))[0, 1] > 0.99
    assert rewritten.update(items=[farthest | {"article_id": "lone"}]).version == rewritten.version
    if name == "tfidf":
        final = [*rows, farthest | {"article_id": "lone"}, farthest | {"article_id": "twin"}]
        anew = fit(name, tables | {"articles": final}, refit=False)
        assert sorted(weights(rewritten.path)["documents"]) == sorted(weights(anew.path)["documents"])
