"""Whole-data views for models that are fitted in one piece. They are sparse, and held by one process."""

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.storage.shards import Shards
from dist_rec.storage.spilling import joined


def relative_weights(users: Histories, sizes: Sizes) -> np.ndarray:
    """The rows' weights over the training positives' mean, so that their unit changes no model."""
    return users.weights / np.float32(sizes.mean_weight)


def weighted_positives(users: Histories, sizes: Sizes) -> csr_array:
    """Users x items, holding the `relative_weights` of the positives."""
    return counts_matrix(users.positives, sizes.items, relative_weights(users, sizes)[users.liked])


def positives_matrix(data: TrainingData) -> csr_array:
    """`weighted_positives` of the users that the model may see."""
    sizes = data.sizes
    blocks = [weighted_positives(users, sizes) for users in data.all_histories()]
    return vstack(blocks, format="csr")[: data.user_span]


def item_word_counts(data: TrainingData) -> csr_array:
    """Items x words, over each item's reviews."""
    counts = csr_array((data.sizes.items, data.sizes.words + 1), dtype=np.float32)
    for users in data.all_histories("tokens"):
        assert users.tokens is not None
        cells = users.items.values[users.tokens.owners], users.tokens.values
        counts += csr_array((np.ones(len(cells[0]), np.float32), cells), shape=counts.shape)
    return counts


def item_documents(data: TrainingData, words: int) -> Ragged:
    """Each item's reviews joined and cut to `words`. Users are in hash order, so the reviews are a sample."""
    documents = Ragged.from_lengths(np.zeros(0, np.int32), np.zeros(data.sizes.items, int))
    for users in data.all_histories("tokens"):
        assert users.tokens is not None
        owners = np.concatenate([documents.owners, users.items.values[users.tokens.owners]])
        values = np.concatenate([documents.values, users.tokens.values])[np.argsort(owners, kind="stable")]
        longer = Ragged.from_lengths(values, np.bincount(owners, minlength=len(documents)))
        documents = longer.take(np.arange(len(longer)), first=words)
    return documents


def read_corpus(shards: Shards) -> Ragged:
    """Every article's word ids. Those of a large corpus are mapped."""
    blocks = (Ragged.from_arrow(table["tokens"]) for table in shards.read(["tokens"]))
    return Ragged.from_lengths(*joined((block.values, block.lengths) for block in blocks))
