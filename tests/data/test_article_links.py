"""Where an article folder's links come from, and what `prepare` warns of."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import manifest, run, write_csv

CITED = {"a 1": ["b", "c"], "b": ["c", "elsewhere"], "c": [], "d": ["a 1"]}


def papers(cell):
    return [{"id": name, "title": "gauge theory", "references": cell(cited)} for name, cited in CITED.items()]


def links(source, out, *words):
    run("prepare", f"data={source}", f"out={out}", "vectors=none", *words)
    ids = pq.read_table(out / "items.parquet")["article_id"].to_pylist()
    rows = pq.read_table(out / "train").to_pylist()
    return {(ids[row["query"]], ids[article]) for row in rows for article in row["articles"]}


@pytest.mark.parametrize("form", ["parquet", "jsonl", json.dumps, repr, "; ".join, ",".join, "|".join])
def test_a_column_of_references_gives_the_links_however_it_is_saved(form, tmp_path):
    file = tmp_path / f"articles.{form if isinstance(form, str) else 'csv'}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(papers(list)), file)
    elif form == "jsonl":
        file.write_text("\n".join(map(json.dumps, papers(list))).replace("references", "referenced_works"))
    else:
        write_csv(file, papers(form))
    assert links(file, tmp_path / "out") == {("a 1", "b"), ("a 1", "c"), ("b", "c"), ("d", "a 1")}
    found = manifest(tmp_path / "out")
    assert found["report"]["references rows dropped: unknown article"] == 1
    assert found["catalogue"] == {"title": "text"}


def test_beside_a_train_file_references_count_only_if_they_are_named(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_csv(folder / "articles.csv", papers(json.dumps))
    write_csv(folder / "train.csv", [{"query_id": "c", "article_id": "d"}])
    assert links(folder, tmp_path / "one") == {("c", "d")}
    assert len(links(folder, tmp_path / "both", "columns.references=references")) == 5


def test_references_that_name_no_article_are_reported(tmp_path, capsys, refused):
    file = write_csv(tmp_path / "articles.csv", papers(lambda cited: "Smith (2001)"))
    run("prepare", f"data={file}", "vectors=none")
    said = capsys.readouterr().err
    assert "names none of its articles" in said and "learn from their text alone" in said
    assert "names none" in refused("prepare", f"data={file}", "columns.references=references")


def test_without_links_the_articles_that_one_user_liked_are_linked(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_csv(folder / "articles.csv", papers(lambda cited: ""))
    clicks = [("ann", "b", 1), ("ann", "c", 1), ("ann", "d", 0), ("bob", "d", 1)]
    write_csv(folder / "feedback.csv", [{"user_id": u, "article_id": a, "label": y} for u, a, y in clicks])
    assert links(folder, tmp_path / "out") in ({("b", "c")}, {("c", "b")})


def test_prepare_warns_if_it_drops_most_rows_or_uses_no_feedback(tmp_path, reviews_file, capsys):
    (folder := tmp_path / "data").mkdir()
    write_csv(folder / "articles.csv", papers(lambda cited: ""))
    write_csv(folder / "train.csv", [{"query_id": "b", "article_id": name} for name in "cxy"])
    write_csv(folder / "feedback.csv", [{"user_id": "ann", "article_id": "b"}])
    for _ in "prepared", "cached":
        run("prepare", f"data={folder}", "vectors=none")
        said = capsys.readouterr().err
        assert "2 of the 3 train rows were dropped, 2 of them for this cause: unknown article" in said
        assert "feedback.csv is not used, as it matches no query's user: the queries have no user_id" in said
    run("prepare", f"data={reviews_file}", "vectors=none", "year=2021")
    assert "of them for this cause: not of 2021" in capsys.readouterr().err
    run("prepare", f"data={reviews_file}", "vectors=none")
    assert "were dropped" not in capsys.readouterr().err


@pytest.mark.parametrize("source", ["references", "feedback"])
def test_links_that_mirror_held_out_ones_are_no_heavy_loss(tmp_path, capsys, source):
    articles = [{"id": n, "title": "gauge theory"} for n in range(60)]
    if source == "references":
        articles = [row | {"references": f"{(n + 1) % 60}|{(n - 1) % 60}"} for n, row in enumerate(articles)]
    else:
        likes = [{"user_id": user, "article_id": (user + n) % 60} for user in range(60) for n in range(4)]
        write_csv(tmp_path / "feedback.csv", likes)
    write_csv(tmp_path / "articles.csv", articles)
    run("prepare", f"data={tmp_path}", "vectors=none")
    said = capsys.readouterr().err
    assert "train rows dropped: mirror" in said and "warning" not in said
