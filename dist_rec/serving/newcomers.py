"""Users and items that a saved model was not trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.data.histories import HISTORY_COLUMNS, Histories, chronological
from dist_rec.data.item_texts import ItemTexts
from dist_rec.data.prepared import vector_column
from dist_rec.data.ragged import one_chunk
from dist_rec.data.row_columns import with_row_columns
from dist_rec.data.text.sentences import sentence_vectors
from dist_rec.errors import DistRecError
from dist_rec.models.base import ItemModel
from dist_rec.serving.bundle import Bundle


def new_user(bundle: Bundle, model: ItemModel, rows: pa.Table) -> pa.Table:
    """One user as prepared data would hold them. `rows` have `item`, `rating`, `time` and `text`.

    The rules are those of `prepare`: a repeated item keeps its latest row, then its highest rating.
    """
    rows = rows.sort_by([("item", "ascending"), ("time", "descending"), ("rating", "descending")])
    rows = rows.take(np.unique(rows["item"].to_numpy(), return_index=True)[1])
    rows = rows.take(chronological(np.zeros(len(rows)), rows["time"], rows["item"]))
    lists = {
        "items": rows["item"].cast(pa.int32()),
        "liked": pc.greater(rows["rating"], bundle.options["positive_above"]).fill_null(True),
        "splits": pa.array(np.zeros(len(rows), np.int8)),
        "texts": rows["text"],
    }
    if model.reads_text:
        lists["tokens"] = bundle.vocabulary.encode(rows["text"]).to_arrow(pa.int32())
    if model.reads_sentences:
        lists["sentences"] = vector_column(
            sentences_for(bundle, rows["text"], model.device).astype(np.float16)
        )
    columns = {
        name: pa.ListArray.from_arrays([0, len(rows)], one_chunk(values)) for name, values in lists.items()
    }
    user = pa.table({"user": pa.array([0], pa.int32()), "user_id": pa.nulls(1, pa.string()), **columns})
    return with_row_columns(user)


def with_vector(model: ItemModel, user: pa.Table) -> pa.Table:
    """The user as a saved model would hold them."""
    stored = user.select(HISTORY_COLUMNS)
    vectors = model.user_vectors(Histories.from_table(user))
    return stored if vectors is None else stored.append_column("vector", vector_column(vectors))


def sentences_for(bundle: Bundle, texts: pa.Array | pa.ChunkedArray, device: torch.device) -> np.ndarray:
    encoder, width = bundle.options["encoder"], bundle.sizes.sentence_dim
    vectors = (
        sentence_vectors(encoder, texts, device.type) if len(texts) else np.zeros((0, width), np.float32)
    )
    if vectors.shape[1] != width:
        raise DistRecError(f"{encoder} is no longer the sentence encoder that this model was trained with")
    return vectors


def new_items(
    bundle: Bundle, model: ItemModel, rows: pa.Table, source: str
) -> tuple[pa.Table, dict[str, int]]:
    """The `item_id` and `vector` of the items that `rows` describe, and counts of what was left out."""
    given = len(rows["item_id"].unique())
    rows = rows.filter(pc.invert(pc.is_in(rows["item_id"], bundle.ids("items"))))
    rows = rows.sort_by([("item_id", "ascending"), ("text", "ascending")])
    new, tokens = len(rows["item_id"].unique()), bundle.vocabulary.encode(rows["text"])
    if not bundle.sizes.words:
        raise DistRecError("new_items= needs a model that read its items' reviews, and this one did not")
    if not len(worded := np.flatnonzero(tokens.lengths)):
        raise DistRecError(
            f"{source}: none of its {given:,} items is both new and has a word that the model knows"
        )
    rows = rows.take(worded)
    ids = one_chunk(rows["item_id"]).dictionary_encode()
    sentences = sentences_for(bundle, rows["text"], model.device) if model.reads_sentences else None
    texts = ItemTexts.of(ids.indices.to_numpy(), tokens.take(worded), sentences, bundle.sizes.words)
    report = {
        "new items": len(ids.dictionary),
        "given items are known already, and keep their vectors": given - new,
        "new items left out: no known word": new - len(ids.dictionary),
    }
    vectors = vector_column(model.new_item_matrix(texts).cpu().numpy())
    return pa.table({"item_id": ids.dictionary, "vector": vectors}), report
