"""The users, items or articles whose vectors have the highest cosine with a given one's."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dist_rec.data.ragged import Ragged
from dist_rec.retrieval.faiss_index import has_faiss
from dist_rec.retrieval.filters import Allowed
from dist_rec.retrieval.ranking import Index
from dist_rec.serving.articles import own_rows
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.searching import Searching


def neighbour_lists(of: str) -> pa.Schema:
    owner = f"{of.removesuffix('s')}_id"
    return pa.schema(
        {owner: pa.string(), "neighbour_id": pa.string(), "rank": pa.int32(), "score": pa.float32()}
    )


def taste_vectors(bundle: Bundle, of: str) -> np.ndarray:
    """The stored vectors without their biases, which say nothing of likeness."""
    vectors = bundle.vectors(of)
    return vectors if of == "articles" else vectors.take(bundle.vector_layout.taste_columns, axis=1)


class Neighbours:
    def __init__(self, bundle: Bundle, of: str, searching: Searching) -> None:
        self.schema, self.ids = neighbour_lists(of), bundle.ids("users" if of == "users" else "items")
        self.vectors = taste_vectors(bundle, of)
        self.vectors /= np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors)).clip(min=1e-12)[:, None]
        by_faiss = searching.backend == "auto" and searching.device.type == "cpu" and has_faiss()
        self.searching = replace(searching, backend="faiss") if by_faiss else searching

    def index(self, allowed: Allowed) -> Index:
        return self.searching.open(self.vectors, allowed, lambda: own_rows(self.vectors))

    def serve(self, numbers: np.ndarray, index: Index, k: int) -> pa.Table:
        found = index.search(self.vectors[numbers], k, Ragged.singles(numbers))
        columns = self.ids.take(numbers[found.items.owners]), self.ids.take(found.items.values)
        return pa.table([*columns, found.ranks.astype(np.int32), found.scores], schema=self.schema)
