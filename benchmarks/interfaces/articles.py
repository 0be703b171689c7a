"""The features of a model of articles. Plain lists are cosines of scikit-learn's TF-IDF."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

from benchmarks.interfaces.features import BLOCK, Call, Command, top


def texts_of(articles: pd.DataFrame) -> pd.Series:
    return articles["title"].fillna("") + " " + articles["abstract"].fillna("")


class Articles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        articles = self.table("corpus/articles")
        self.index = pd.Index(articles["article_id"])
        self.ids = list(self.table("queries")["query_id"])
        # A new title alone may have no known word, which is refused.
        self.new_texts = list(texts_of(self.table("new")) + " analysis")

    def commands(self) -> list[Command]:
        export = "export run=run out=out/lists.parquet"
        return [
            Command("prepare", "prepare data=corpus out=prepared", self.prepare),
            Command(
                "train",
                "train polar_hybrid data=prepared epochs=1 refit=false model.cnn_share=0 out=run",
                self.train,
            ),
            Command("tune", "tune tfidf data=prepared trials=2 out=out/tuned", self.compare),
            Command(
                "compare",
                "compare data=prepared models=[tfidf,bm25] trials=1 seeds=1 out=out/compared",
                self.compare,
            ),
            Command("evaluate", "evaluate run=run", self.evaluate),
            Command("report", "report run=run out=out/report.html", self.report),
            Command("export", f"{export} queries=queries.parquet", self.export),
            Command("export histories, feeds", f"{export} feedback=clicks.parquet", self.feeds),
            Command("export candidates", f"{export} candidates=pairs.parquet", self.candidates),
            Command("export neighbours", f"{export} what=neighbours", self.neighbours),
            Command("export embeddings", "export run=run what=embeddings out=vectors", self.embeddings),
            Command("update", "update run=out/run items=new.parquet", self.update),
        ]

    def calls(self) -> list[Call]:
        ids = self.ids
        texts = self.new_texts
        return [
            Call(
                "recommend, related",
                lambda model, n: model.related(ids[n]),
                lambda n: self.best(self.words_of([ids[n]])),
                "POST /v1/related",
                lambda n: {"articles": ids[n]},
            ),
            Call(
                "recommend_new, feed",
                lambda model, n: model.feed(ids[n : n + 10]),
                lambda n: self.best(self.words_of(ids[n : n + 10])),
                "POST /v1/recommend",
                lambda n: {"history": ids[n : n + 10]},
            ),
            Call(
                "related_to_text",
                lambda model, n: model.related_to_text(texts[n]),
                lambda n: self.best(self.tfidf.transform([texts[n]])),
                "POST /v1/related",
                lambda n: {"text": texts[n]},
            ),
            Call(
                "rank, candidates",
                lambda model, n: model.related(ids[n], candidates=ids[n + 1 : n + 21]),
                lambda n: self.words_of(ids[n + 1 : n + 21]) @ self.words_of([ids[n]]).T,
                "POST /v1/related",
                lambda n: {"articles": ids[n], "candidates": ids[n + 1 : n + 21]},
            ),
            Call(
                "similar",
                lambda model, n: model.similar_articles(ids[n]),
                lambda n: top(self.vectors @ self.vectors[self.index.get_loc(ids[n])], 10),
                "POST /v1/similar",
                lambda n: {"articles": ids[n]},
            ),
            Call(
                "explain",
                lambda model, n: model.explain(ids[n], ids[n + 1]),
                lambda n: self.words_of([ids[n]]).multiply(self.words_of([ids[n + 1]])),
                "POST /v1/explain",
                lambda n: {"query": ids[n], "article": ids[n + 1]},
            ),
        ]

    def first_call(self) -> str:
        return f"related({self.ids[0]!r})"

    def table(self, name: str) -> pd.DataFrame:
        return pd.read_parquet(self.folder / f"{name}.parquet")

    def warm_up(self) -> None:
        """Make what plain code would read from its saved model."""
        self.tfidf = TfidfVectorizer(dtype=np.float32)
        self.words = self.tfidf.fit_transform(texts_of(self.table("corpus/articles")))
        self.postings = self.words.T.tocsr()
        self.vectors = np.stack(self.table("vectors/articles")["vector"])

    def words_of(self, ids: list[str]) -> sparse.csr_matrix:
        return self.words[[self.index.get_loc(article) for article in ids]]

    def best(self, queries: sparse.csr_matrix) -> list[str]:
        return list(self.index[top((queries @ self.postings).toarray().sum(0), 10)])

    def cosines(self, words: sparse.csr_matrix, pairs: pd.DataFrame) -> np.ndarray:
        left, right = (words[self.index.get_indexer(pairs[side])] for side in ("query_id", "article_id"))
        return np.asarray(left.multiply(right).sum(1)).ravel()

    def score(self, words: sparse.csr_matrix, split: str) -> float:
        lists = self.table(f"corpus/{split}")
        lists["score"] = self.cosines(words, lists)
        ranks = lists.groupby(["query_id", "user_id"])["score"].rank("first", ascending=False)
        return (lists["label"] / np.log2(ranks + 1)).mean()

    def write(self, lists: np.ndarray) -> None:
        pd.DataFrame({"id": self.index[lists.ravel()]}).to_parquet(self.folder / "out/plain.parquet")

    def prepare(self) -> None:
        words = CountVectorizer().fit_transform(texts_of(self.table("corpus/articles")))
        sparse.save_npz(self.folder / "out/plain.npz", words, compressed=False)
        for name in "train", "valid", "test", "feedback":
            rows = self.table(f"corpus/{name}")
            rows["article_id"] = self.index.get_indexer(rows["article_id"])
            rows.to_parquet(self.folder / "out/plain.parquet")

    def train(self) -> None:
        words = TfidfVectorizer(dtype=np.float32).fit_transform(texts_of(self.table("corpus/articles")))
        np.save(self.folder / "out/plain.npy", TruncatedSVD(256, random_state=0).fit_transform(words))
        self.score(words, "test")

    def compare(self) -> None:
        texts = texts_of(self.table("corpus/articles"))
        for is_sublinear in True, False:
            words = TfidfVectorizer(sublinear_tf=is_sublinear).fit_transform(texts)
            self.score(words, "valid")
            self.score(words, "test")

    def evaluate(self) -> None:
        self.score(self.words, "test")

    def report(self) -> None:
        words = TfidfVectorizer(sublinear_tf=True).fit_transform(texts_of(self.table("corpus/articles")))
        scores = {"model": self.score(self.words, "test"), "tfidf": self.score(words, "test")}
        pd.Series(scores).to_frame().to_html(self.folder / "out/plain.html")

    def export(self) -> None:
        self.write(top((self.words_of(self.ids) @ self.postings).toarray(), 50))

    def feeds(self) -> None:
        clicks = self.table("clicks")
        cells = pd.factorize(clicks["user_id"])[0], self.index.get_indexer(clicks["article_id"])
        users = sparse.csr_matrix(
            (np.ones(len(clicks), np.float32), cells), (cells[0].max() + 1, len(self.index))
        )
        self.write(top((users @ self.words @ self.postings).toarray(), 50))

    def candidates(self) -> None:
        pairs = self.table("pairs")
        pairs["score"] = self.cosines(self.words, pairs)
        pairs.sort_values(["query_id", "score"]).to_parquet(self.folder / "out/plain.parquet")

    def neighbours(self) -> None:
        blocks = (self.vectors[start : start + BLOCK] for start in range(0, len(self.vectors), BLOCK))
        self.write(np.concatenate([top(block @ self.vectors.T, 50) for block in blocks]))

    def embeddings(self) -> None:
        table = pd.DataFrame({"id": self.index, "vector": list(self.vectors)})
        table.to_parquet(self.folder / "out/plain.parquet")

    def update(self) -> None:
        words = sparse.vstack([self.words, self.tfidf.transform(texts_of(self.table("new")))])
        sparse.save_npz(self.folder / "out/plain.npz", words, compressed=False)
