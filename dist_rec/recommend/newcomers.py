"""Users and items that a saved model was not trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.interactions.event_names import USUAL, Action
from dist_rec.data.interactions.events import (
    action_of,
    actions_by_code,
    event_key,
    event_weights,
    is_verdict,
    require_scale,
    row_meaning,
)
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories, chronological
from dist_rec.data.interactions.item_texts import ItemTexts
from dist_rec.data.interactions.repeats import settle_repeats
from dist_rec.data.interactions.row_columns import NEVER, NO_EVENT, with_row_columns
from dist_rec.data.prepared import vector_column, vector_matrix
from dist_rec.data.text.sentences import sentence_vectors
from dist_rec.models.bundle import Bundle
from dist_rec.models.item_scoring import ItemModel

FEW_ROWS = 5  # an item with fewer is new


def fitted_rows(bundle: Bundle, items: int) -> np.ndarray:
    """For each of the first `items`, how many users have it among the rows that the model was fitted on."""
    rows = np.zeros(items, np.int64)
    for table in bundle.shards("users").read(HISTORY_COLUMNS):
        users = Histories.from_table(table).through("test" if bundle.refitted else "train")
        np.add.at(rows, users.items.values, 1)
    return rows


def new_user(bundle: Bundle, model: ItemModel, rows: pa.Table) -> pa.Table:
    """One user as prepared data would hold them, with one row for each item.

    `rows` have `item`, `rating`, `time`, `text`, `event` and `weight`. The rules are those of `prepare`.
    """
    return _as_user(bundle, model, _weighed(bundle, rows))


def visiting_user(
    bundle: Bundle, model: ItemModel, stored: pa.Table, rows: pa.Table, now: float | None
) -> pa.Table:
    """A `stored` user with further rows, and their vector. A row without a time follows all others, `now`."""
    before, visit = Histories.from_table(stored).through("test"), _weighed(bundle, rows)
    if now is not None:
        latest = max(now, pc.max(visit["time"]).as_py() or now)
        times = pc.coalesce(visit["time"], pa.array(latest + 1 + np.arange(len(visit), dtype=float)))
        visit = visit.set_column(visit.column_names.index("time"), "time", times)
    actions = actions_by_code(bundle.manifest["data"].get("events", []))[before.events]
    earlier = {
        "item": before.items.values,
        "time": pa.array(before.times, from_pandas=True),
        "text": pa.nulls(len(before.liked), pa.large_string()),
        "rating": pa.array(before.ratings, from_pandas=True),
        "liked": before.liked,
        "verdict": is_verdict(~np.isnan(before.ratings), ~before.liked, actions),
        "own_weight": before.weights,
        "event": pa.array(before.events, mask=before.events == NO_EVENT),
        "action": actions,
        "split": np.zeros(len(before.liked), np.int8),
        "tie": np.arange(len(before.liked)) - len(before.liked),
    }
    earlier_rows = pa.table(earlier).cast(visit.schema)
    user = _as_user(bundle, model, pa.concat_tables([earlier_rows, visit]))
    served = user.select(HISTORY_COLUMNS).set_column(1, "user_id", stored["user_id"])
    if "vector" not in stored.column_names:
        return served
    vector = vector_matrix(stored["vector"])
    if len(visit) and not model.learns_users:
        without_text = (
            Histories.from_table(_as_user(bundle, model, earlier_rows)) if model.reads_text else before
        )
        vector = model.continued_vectors(vector, without_text, Histories.from_table(user))
    return served.append_column("vector", vector_column(vector))


def _as_user(bundle: Bundle, model: ItemModel, rows: pa.Table) -> pa.Table:
    rule = bundle.options.get("repeats", "strongest")
    settled = settle_repeats(rows, rows["item"].to_numpy(), rows["action"].to_numpy(), rule)
    rows = rows.append_column("total", pa.array(settled.weights)).filter(settled.replaced == NEVER)
    # A model that reads the order takes rows without a time in the order that they were given in.
    places = rows["tie"].to_numpy() * rows["time"].is_null().to_numpy() * model.predicts_next
    rows = rows.take(chronological(np.zeros(len(rows)), rows["time"], rows["item"], places=places))
    lists = {
        "items": rows["item"].cast(pa.int32()),
        "liked": rows["liked"],
        "splits": rows["split"],
        "times": rows["time"],
        "ratings": rows["rating"],
        "weights": rows["total"],
        "events": rows["event"],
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


def _weighed(bundle: Bundle, rows: pa.Table) -> pa.Table:
    """The rows that say something, with their `action` and the columns that `settle_repeats` takes."""
    trained = {event["name"]: event["weight"] for event in bundle.manifest["data"].get("events", [])}
    codes = {name: code for code, name in enumerate(trained)}
    given = bundle.options.get("events", {}) | trained
    names = [name if name and name.strip() else None for name in rows["event"].to_pylist()]
    keys = [name and event_key(name) for name in names]
    if bundle.options["columns"].get("event", "") is None:  # the model was told to ignore such a column
        given = {key: 1.0 for key in keys if key and key not in USUAL} | given
    advice = "The key goes to `train` or `update`; a history may give a row's `weight` in place of its event"
    weights = event_weights(filter(None, names), given, advice)
    of_events = np.array([1.0 if key is None else weights[key] for key in keys], float)
    of_rows = rows["weight"].fill_null(1).to_numpy()
    actions = np.array([action_of(key, weights[key]) if key else Action.OTHER for key in keys], np.int8)
    ratings = rows["rating"].to_numpy()
    rated = ~np.isnan(ratings)
    above = bundle.options["positive_above"]
    require_scale(ratings, bundle.manifest["data"].get("highest_rating"), above)
    meaning = row_meaning(of_events, of_rows, actions, rated, ratings, above)
    own_weights = np.abs(of_events * of_rows).astype(np.float32)
    columns = {name: rows[name] for name in ("item", "time", "text")} | {
        "rating": pa.array(ratings.astype(np.float32), mask=~rated),
        "liked": meaning.liked,
        "verdict": meaning.verdict,
        "own_weight": own_weights,
        "event": pa.array([codes.get(key) for key in keys], pa.int16()),
        "action": actions,
        "split": np.zeros(len(rows), np.int8),
        "tie": np.arange(len(rows)),
    }
    return pa.table(columns).filter(own_weights != 0)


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


def embedded_items(bundle: Bundle, model: ItemModel, texts: pa.Array) -> np.ndarray:
    """A vector for each text, as if that were all that is known of an item."""
    sentences = sentences_for(bundle, texts, model.device) if model.reads_sentences else None
    described = ItemTexts.of(
        np.arange(len(texts)), bundle.vocabulary.encode(texts), sentences, bundle.sizes.words
    )
    return model.new_item_matrix(described).cpu().numpy()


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
