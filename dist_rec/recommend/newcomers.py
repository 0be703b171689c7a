"""Items and texts that a saved model was not trained on."""

import numpy as np
import pyarrow as pa
import torch

from dist_rec.core.errors import DistRecError
from dist_rec.core.sparse import counts_matrix
from dist_rec.data.text.sentences import sentence_vectors
from dist_rec.models.bundle import Bundle
from dist_rec.models.item_scoring import ItemModel
from dist_rec.models.saved_users import SavedUsers

FEW_ROWS = 5  # an item with fewer is new


def fitted_rows(users: SavedUsers, items: int) -> np.ndarray:
    """For each of the first `items`, how many users have it among the rows that the model was fitted on."""
    rows = users.summary.fitted_rows
    return rows if len(rows) == items else np.pad(rows, (0, items - len(rows)))


def sentences_for(bundle: Bundle, texts: pa.Array | pa.ChunkedArray, device: torch.device) -> np.ndarray:
    encoder, width = bundle.options["encoder"], bundle.sizes.sentence_dim
    vectors = (
        sentence_vectors(encoder, texts, device.type) if len(texts) else np.zeros((0, width), np.float32)
    )
    if vectors.shape[1] != width:
        raise DistRecError(f"{encoder} is no longer the sentence encoder that this model was trained with")
    return vectors


def embedded_items(bundle: Bundle, model: ItemModel, texts: pa.Array) -> np.ndarray:
    """A vector for each text, as if that were all that is known of an item."""
    sentences = sentences_for(bundle, texts, model.device) if model.reads_sentences else None
    word_counts = counts_matrix(bundle.vocabulary.encode(texts), bundle.sizes.words + 1)
    return model.new_item_matrix(word_counts, sentences).cpu().numpy()
