"""The features of a model of items. Plain lists are products of the model's own exported vectors."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from benchmarks.interfaces.features import BLOCK, Call, Command, ndcg, top


class Items:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        rows = self.rows()
        self.users = list(rows["user_id"].unique())
        self.item_ids = list(rows["item_id"].value_counts().index[:500])

    def commands(self) -> list[Command]:
        export = "export run=run out=out/lists.parquet"
        return [
            Command("prepare", "prepare data=rows.parquet out=prepared", self.prepare),
            Command("train", "train tafa_next data=prepared epochs=1 refit=false out=run", self.train),
            Command(
                "tune",
                "tune wrmf data=prepared model.dim=32 model.weight=30 search.model.l2=[30,100] trials=2 "
                "out=out/tuned",
                self.tune,
            ),
            Command(
                "compare",
                "compare data=prepared models=[popular,wrmf] trials=1 seeds=1 out=out/compared",
                self.compare,
            ),
            Command("evaluate", "evaluate run=run", self.evaluate),
            Command("report", "report run=run out=out/report.html", self.report),
            Command("export", export, self.export),
            Command("export histories, feeds", f"{export} histories=histories.parquet", self.histories),
            Command("export audience", f"{export} what=audience", self.audiences),
            Command("export together", f"{export} what=together", self.together),
            Command("export neighbours", f"{export} what=neighbours", self.neighbours),
            Command("export embeddings", "export run=run what=embeddings out=vectors", self.embeddings),
            Command("update", "update run=out/run data=new.parquet", self.update),
        ]

    def calls(self) -> list[Call]:
        users = self.users
        ids = self.item_ids
        return [
            Call(
                "recommend, related",
                lambda model, n: model.recommend(users[n]),
                lambda n: self.best(self.user_vector(users[n])),
                "POST /v1/recommend",
                lambda n: {"user_id": users[n]},
            ),
            Call(
                "recommend_new, feed",
                lambda model, n: model.recommend_new(ids[n : n + 10]),
                lambda n: self.best(self.vectors_of(ids[n : n + 10]).mean(0)),
                "POST /v1/recommend",
                lambda n: {"history": ids[n : n + 10]},
            ),
            Call(
                "rank, candidates",
                lambda model, n: model.rank(users[n], ids[n : n + 100]),
                lambda n: np.argsort(self.vectors_of(ids[n : n + 100]) @ self.user_vector(users[n])),
                "POST /v1/rank",
                lambda n: {"user_id": users[n], "items": ids[n : n + 100]},
            ),
            Call(
                "complete",
                lambda model, n: model.complete(ids[n : n + 3], users[n]),
                lambda n: top(self.pairs[[self.places[item] for item in ids[n : n + 3]]].sum(0), 10),
                "POST /v1/complete",
                lambda n: {"cart": ids[n : n + 3], "user_id": users[n]},
            ),
            Call(
                "similar",
                lambda model, n: model.similar_items(ids[n]),
                lambda n: self.best(self.vectors_of([ids[n]])[0]),
                "POST /v1/similar",
                lambda n: {"items": ids[n]},
            ),
            Call(
                "similar_users",
                lambda model, n: model.similar_users(users[n]),
                lambda n: top(self.user_vectors @ self.user_vector(users[n]), 10),
                "POST /v1/similar",
                lambda n: {"users": users[n]},
            ),
            Call(
                "audience",
                lambda model, n: model.audience(ids[n]),
                lambda n: top(self.user_vectors @ self.vectors_of([ids[n]])[0], 100),
            ),
            Call(
                "explain",
                lambda model, n: model.explain(ids[n : n + 10], ids[n + 10]),
                lambda n: np.argsort(self.vectors_of(ids[n : n + 10]) @ self.vectors_of([ids[n + 10]])[0]),
                "POST /v1/explain",
                lambda n: {"user": ids[n : n + 10], "item": ids[n + 10]},
            ),
        ]

    def first_call(self) -> str:
        return f"recommend({self.users[0]!r})"

    def rows(self, name: str = "rows.parquet") -> pd.DataFrame:
        return pd.read_parquet(self.folder / name)

    def warm_up(self) -> None:
        """Read the vectors, which plain code would map from a file."""
        items = pd.read_parquet(self.folder / "vectors/items.parquet")
        users = pd.read_parquet(self.folder / "vectors/users")
        self.item_index = pd.Index(items["item_id"])
        self.user_index = pd.Index(users["user_id"])
        self.vectors = np.stack(items["vector"])
        self.user_vectors = np.stack(users["vector"])
        self.places = {item: place for place, item in enumerate(self.item_index)}
        self.user_places = {user: place for place, user in enumerate(self.user_index)}

    def user_vector(self, user: str) -> np.ndarray:
        return self.user_vectors[self.user_places[user]]

    def vectors_of(self, items: list[str]) -> np.ndarray:
        return self.vectors[[self.places[item] for item in items]]

    def best(self, query: np.ndarray) -> list[str]:
        return list(self.item_index[top(self.vectors @ query, 10)])

    def matrix(self, rows: pd.DataFrame) -> sparse.csr_matrix:
        users = self.user_index.get_indexer(rows["user_id"])
        items = self.item_index.get_indexer(rows["item_id"])
        is_known = (users >= 0) & (items >= 0)
        cells = np.ones(is_known.sum(), np.float32), (users[is_known], items[is_known])
        return sparse.csr_matrix(cells, (len(self.user_index), len(self.item_index)))

    def splits(self) -> list[sparse.csr_matrix]:
        rows = self.rows()
        return [self.matrix(rows[rows["split"] == split]) for split in ("train", "valid", "test")]

    def lists(self, queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        starts = range(0, len(queries), BLOCK)
        return np.concatenate([top(queries[start : start + BLOCK] @ vectors.T, 50) for start in starts])

    def score(self, users: np.ndarray, items: np.ndarray, wanted: sparse.csr_matrix) -> float:
        counts = wanted.getnnz(1)
        judged = np.flatnonzero(counts)
        hits = wanted[judged[:, None], self.lists(users[judged], items)].toarray() > 0
        return ndcg(hits, counts[judged])

    def score_popular(self, train: sparse.csr_matrix, wanted: sparse.csr_matrix) -> float:
        counts = wanted.getnnz(1)
        return ndcg(wanted[counts > 0][:, top(train.getnnz(0), 50)].toarray() > 0, counts[counts > 0])

    def fitted(self, rows: sparse.csr_matrix, dim: int, l2: float = 100) -> AlternatingLeastSquares:
        als = AlternatingLeastSquares(dim, l2, alpha=30, num_threads=1, random_state=0)
        als.fit(rows, show_progress=False)
        return als

    def write(self, owners: pd.Index, ids: pd.Index, lists: np.ndarray) -> None:
        table = {"owner": owners.repeat(lists.shape[1]), "id": ids[lists.ravel()]}
        pd.DataFrame(table).to_parquet(self.folder / "out/plain.parquet")

    def prepare(self) -> None:
        rows = self.rows().drop_duplicates().sort_values(["user_id", "timestamp"])
        for column in "user_id", "item_id":
            rows[column] = pd.factorize(rows[column])[0]
        if "text" in rows:
            CountVectorizer().fit_transform(rows["text"].fillna(""))
        rows.to_parquet(self.folder / "out/plain.parquet")

    def train(self) -> None:
        train, valid, test = self.splits()
        als = self.fitted(train, 64)
        for wanted in valid, test:
            self.score(als.user_factors, als.item_factors, wanted)
        als.save(self.folder / "out/plain.npz")

    def tune(self) -> None:
        train, valid, test = self.splits()
        for l2 in 30, 100:
            als = self.fitted(train, 32, l2)
            self.score(als.user_factors, als.item_factors, valid)
        self.score(als.user_factors, als.item_factors, test)
        self.fitted(train + valid + test, 32).save(self.folder / "out/plain.npz")

    def compare(self) -> None:
        train, valid, test = self.splits()
        als = self.fitted(train, 200)
        for wanted in valid, test:
            self.score(als.user_factors, als.item_factors, wanted)
            self.score_popular(train, wanted)

    def evaluate(self) -> None:
        self.score(self.user_vectors, self.vectors, self.splits()[2])

    def report(self) -> None:
        train, _, test = self.splits()
        als = self.fitted(train, 64)
        scores = {
            "model": self.score(self.user_vectors, self.vectors, test),
            "als": self.score(als.user_factors, als.item_factors, test),
            "popular": self.score_popular(train, test),
        }
        pd.Series(scores).to_frame().to_html(self.folder / "out/plain.html")

    def export(self) -> None:
        self.write(self.user_index, self.item_index, self.lists(self.user_vectors, self.vectors))

    def histories(self) -> None:
        rows = self.matrix(self.rows("histories.parquet"))
        users = np.flatnonzero(rows.getnnz(1))
        lists = self.lists(rows[users] @ self.vectors, self.vectors)
        self.write(self.user_index[users], self.item_index, lists)

    def audiences(self) -> None:
        self.write(self.item_index, self.user_index, self.lists(self.vectors, self.user_vectors))

    @cached_property
    def pairs(self) -> sparse.csr_array:
        """The cosine of two items' baskets."""
        rows = self.rows()
        baskets = rows.groupby(["user_id", "timestamp"]).ngroup()
        cells = np.ones(len(rows), np.float32), (self.item_index.get_indexer(rows["item_id"]), baskets)
        items = normalize(sparse.csr_array(cells))
        return sparse.csr_array(items @ items.T)

    def together(self) -> None:
        starts = range(0, self.pairs.shape[0], BLOCK)
        lists = np.concatenate([top(self.pairs[start : start + BLOCK].toarray(), 50) for start in starts])
        self.write(self.item_index[: len(lists)], self.item_index, lists)

    def neighbours(self) -> None:
        vectors = normalize(self.vectors)
        self.write(self.item_index, self.item_index, self.lists(vectors, vectors))

    def embeddings(self) -> None:
        for ids, vectors in (self.item_index, self.vectors), (self.user_index, self.user_vectors):
            pd.DataFrame({"id": ids, "vector": list(vectors)}).to_parquet(self.folder / "out/plain.parquet")

    def update(self) -> None:
        new = self.rows("new.parquet")
        rows = pd.concat([self.rows(), new])
        rows.to_parquet(self.folder / "out/plain.parquet")
        als = AlternatingLeastSquares(64, 100, alpha=30, num_threads=1)
        als.user_factors = self.user_vectors[:, :64].copy()
        als.item_factors = self.vectors[:, :64].copy()
        matrix = self.matrix(rows)
        users, items = map(np.unique, self.matrix(new).nonzero())
        als.partial_fit_users(users, matrix[users])
        als.partial_fit_items(items, matrix.T.tocsr()[items])
        als.save(self.folder / "out/plain.npz")
