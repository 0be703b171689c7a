"""Why a user got an item: which of their rows drove it, and what the review encoder attended to."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from dist_rec.data.interactions.histories import SPLITS, Histories
from dist_rec.data.text.tokens import word_spans
from dist_rec.data.text.vocabulary import Vocabulary
from dist_rec.models.item_scoring import ItemModel
from dist_rec.recommend.items import SavedItems
from dist_rec.report.earlier_events import Earlier, earlier_events, told
from dist_rec.report.pages import render

_MOST_ITEMS = 500  # the latest; for most models, each costs one encoding of the whole history


class Driver(NamedTuple):
    item_id: str
    liked: bool
    effect: float  # how far the score falls without this item and its review


class Word(NamedTuple):
    start: int  # in the review's text
    end: int
    attention: float  # a review's add up to 1


class Review(NamedTuple):
    item_id: str
    text: str
    attention: float  # a user's add up to 1
    words: list[Word]

    def pieces(self) -> list[tuple[str, float]]:
        """The whole text in order, each piece with its attention over the review's highest."""
        most, pieces, done = max((word.attention for word in self.words), default=1), [], 0
        for start, end, attention in self.words:
            pieces += [(self.text[done:start], 0.0), (self.text[start:end], attention / most)]
            done = end
        return [*pieces, (self.text[done:], 0.0)]


@dataclass(frozen=True)
class ItemExplanation:
    user_id: str | None
    item_id: str
    score: float
    drivers: list[Driver]  # the strongest first
    reviews: list[Review]  # oldest first; empty for a model without a review encoder
    earlier: list[Earlier]  # what the user has done with this very item, the latest first
    repeat: str | None  # the same in words, such as `bought 3 times, last on 2024-05-02`

    def to_html(self) -> str:
        return render("item_explanation", explanation=self, titles={})

    def _repr_html_(self) -> str:
        return self.to_html()


def explain_item(items: SavedItems, model: ItemModel, user: pa.Table, item: int) -> ItemExplanation:
    """`user` is one row of prepared data, and `model` is on the CPU."""
    texts = user["texts"][0].as_py() if "texts" in user.column_names else []
    stored = Histories.from_table(items.users.take(user["user"].to_numpy()))
    user_id = user["user_id"][0].as_py()
    return explain_history(items, model, user_id, Histories.from_table(user), texts, item, stored)


@torch.no_grad()
def explain_history(
    items: SavedItems,
    model: ItemModel,
    user_id: str | None,
    user: Histories,
    texts: list[str],
    item: int,
    stored: Histories | None = None,
) -> ItemExplanation:
    """`texts` has the text of each of the one user's rows, if the model attends to reviews.

    A repeat is told from a known user's `stored` rows, wherever the texts were read.
    """
    stands = user.latest_per_item_mask(items.last_split)
    read = np.flatnonzero(user.splits <= SPLITS[items.last_split] if model.reads_repeats else stands)
    history = model.rows_read(user, items.last_split)
    ids = items.ids.take(history.items.values).to_pylist()
    rows = np.flatnonzero(stands[read])[-_MOST_ITEMS:]
    score, effects = model.row_effects(history, rows, item, lambda: items.reweighted(items.vectors[item]))
    drivers = [
        Driver(ids[row], bool(history.liked[row]), e) for row, e in zip(rows, effects.tolist(), strict=True)
    ]
    reviews = []
    for row, weight, words in model.attention(history):
        text = texts[read[row]]
        reviews.append(Review(ids[row], text, weight, _laid_over(text, words, items.bundle.vocabulary)))
    drivers.sort(key=lambda driver: -driver.effect)
    log = (user if stored is None else stored).through(items.last_split, repeats=True)
    earlier = earlier_events(log, item, items.bundle.data)
    return ItemExplanation(user_id, items.ids[item].as_py(), score, drivers, reviews, earlier, told(earlier))


def _laid_over(text: str, weights: np.ndarray, vocabulary: Vocabulary) -> list[Word]:
    """The weights are of the text's first known words. A word that was spelled otherwise marks its piece."""
    found: list[Word] = []
    remaining = iter(weights.tolist())
    for start, end, words in word_spans(text):
        piece, at = text[start:end].lower(), 0
        spelled = len(piece) == end - start and "&" not in piece and all(word in piece for word in words)
        for word in words:
            place = piece.find(word, at) if spelled else 0
            at = place + len(word)
            if word not in vocabulary.ids:
                continue
            if (weight := next(remaining, None)) is None:
                return found
            span = (start + place, start + at) if spelled else (start, end)
            if found and found[-1][:2] == span:
                weight += found.pop().attention
            found.append(Word(*span, weight))
    return found
