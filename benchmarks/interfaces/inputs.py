"""The files that each input's commands read, cut from the real data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

_NEW_ARTICLES = 100
_QUERIES = 500


def _write_log(name: str, data: Path, folder: Path) -> None:
    """The newest rows of every fiftieth user are kept back for the update."""
    rows = pd.read_parquet(data / name)
    users = rows["user_id"].unique()
    is_newest = rows["timestamp"] == rows.groupby("user_id")["timestamp"].transform("max")
    is_new = is_newest & rows["user_id"].isin(users[::50])
    rows[~is_new].to_parquet(folder / "rows.parquet", index=False)
    rows[is_new].drop(columns="split").to_parquet(folder / "new.parquet", index=False)
    histories = rows[rows["user_id"].isin(users[:_QUERIES])]
    histories.drop(columns="split").to_parquet(folder / "histories.parquet", index=False)


def _write_corpus(name: str, size: int | None, data: Path, folder: Path) -> None:
    """Of the first `size` articles, the last are kept back for the update."""
    articles = pd.read_parquet(data / name / "articles.parquet")[:size]
    articles[-_NEW_ARTICLES:].to_parquet(folder / "new.parquet", index=False)
    articles = articles[:-_NEW_ARTICLES]
    corpus = folder / "corpus"
    corpus.mkdir(exist_ok=True)
    articles.to_parquet(corpus / "articles.parquet", index=False)
    tables = {}
    for table in "train", "valid", "test", "feedback":
        rows = pd.read_parquet(data / name / f"{table}.parquet")
        is_known = rows.filter(["query_id", "article_id"]).isin(set(articles["article_id"])).all(axis=1)
        tables[table] = rows[is_known]
        tables[table].to_parquet(corpus / f"{table}.parquet", index=False)
    queries = articles["article_id"].sample(_QUERIES, random_state=0)
    queries.to_frame("query_id").to_parquet(folder / "queries.parquet", index=False)
    tables["test"][["query_id", "article_id"]].to_parquet(folder / "pairs.parquet", index=False)
    feedback = tables["feedback"]
    is_chosen = feedback["user_id"].isin(feedback["user_id"].unique()[:_QUERIES])
    feedback[is_chosen].to_parquet(folder / "clicks.parquet", index=False)


Writer = Callable[[Path, Path], None]  # from the folder of real data to that of the input
LOGS: dict[str, Writer] = {
    "instruments": partial(_write_log, "reviews/instruments.parquet"),
    "tafeng": partial(_write_log, "shop/tafeng.parquet"),
}
CORPORA: dict[str, Writer] = {
    "citeulike_3k": partial(_write_corpus, "articles/citeulike", 3000),
    "citeulike": partial(_write_corpus, "articles/citeulike", None),
}
