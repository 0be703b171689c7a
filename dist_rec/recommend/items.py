"""What a saved item model knows of its items: their catalogue, counts and vectors, and the index of those."""

import threading
from functools import cached_property
from typing import cast

import numpy as np

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.models.base import Blended
from dist_rec.models.basket_model import BasketModel
from dist_rec.models.bundle import Bundle
from dist_rec.models.item_scoring import ItemModel, Reranked, UserEncoder
from dist_rec.models.saved_users import SavedUsers
from dist_rec.recommend.by_profile import ByProfile
from dist_rec.recommend.newcomers import FEW_ROWS, fitted_rows
from dist_rec.recommend.profiles import SavedProfiles
from dist_rec.recommend.reranking import SecondStage
from dist_rec.recommend.rules import listable_items
from dist_rec.recommend.searching import SAMPLE_QUERIES, Searching
from dist_rec.search.ranking import Index
from dist_rec.search.shortlist_index import INDEX_FOLDER


class SavedItems:
    """It reads each part of the model when that is first needed."""

    def __init__(
        self, bundle: Bundle, searching: Searching, popularity: float | None = None, scored: str | None = None
    ) -> None:
        """With `scored`, queries read none of that split's rows, and its items stay eligible."""
        self.bundle = bundle
        self.searching = searching
        self.popularity = popularity
        self.scored = scored
        self.last_split = bundle.query_rows.last_split(scored)
        self.catalogue = bundle.catalogue
        self.ids = self.catalogue.ids
        self.scored_items = bundle.sizes.items  # the model scores only the catalogue's first so many
        self.has_vectors = bundle.model_class.has_vectors
        self.listable = listable_items(bundle, self.ids)
        self._index: Index | None = None
        self._building = threading.Lock()  # so that threads which need the same index build it once

    @cached_property
    def model(self) -> ItemModel:
        return cast(ItemModel, self.bundle.model(self.searching.device))

    @cached_property
    def users(self) -> SavedUsers:
        return self.bundle.users(self.scored)

    @cached_property
    def encoder(self) -> UserEncoder:
        """Vectors that are not stored are always computed on the CPU, so that every path gives the same."""
        model = self.model
        if model.device.type != "cpu" and not model.stores_user_vectors:
            model = cast(ItemModel, self.bundle.model())
        return model.history_encoder()

    @cached_property
    def second_stage(self) -> SecondStage | None:
        kind = cast(type[ItemModel], self.bundle.model_class)
        if kind.has_second_stage(kind.Config(**self.bundle.manifest["config"])) and self.model.reranks:
            return SecondStage(cast(Reranked, self.model))
        return None

    @cached_property
    def baskets(self) -> BasketModel:
        return BasketModel.of(self.bundle)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each scored item's positives among the rows that the model was fitted on."""
        column = "all_positives" if self.bundle.refitted else "train_positives"
        return self._column(column)[: self.scored_items]

    @cached_property
    def popular_now(self) -> list[np.ndarray]:
        """An unknown user's items are ordered by the weight of their recent positives, then of all."""
        *recent, ever = map(self._column, self.bundle.popular_by(scored=bool(self.scored)))
        return [*(column for column in recent if column.any()), ever]

    @cached_property
    def profiles(self) -> SavedProfiles:
        return SavedProfiles(self.bundle, scored=bool(self.scored))

    @cached_property
    def by_profile(self) -> ByProfile:
        """Only a model that has profiles has this search."""
        popular = [weights[: self.scored_items] for weights in self.popular_now]
        return ByProfile(self.profiles.lifts, popular[0], popular[-1])

    def _column(self, name: str) -> np.ndarray:
        values = self.bundle.table("items", [name])[name].to_numpy().astype(np.float32)
        return np.pad(values, (0, len(self.ids) - len(values)))

    @cached_property
    def now(self) -> float | None:
        """The time of the latest row that is not misdated, if any has a time."""
        return self.users.summary.end_of_log

    @cached_property
    def fitted_rows(self) -> np.ndarray:
        return fitted_rows(self.users, len(self.ids))

    @cached_property
    def is_new(self) -> np.ndarray:
        return self.fitted_rows < FEW_ROWS

    @cached_property
    def embeds_catalogue(self) -> bool:
        """Whether the model makes the vector of an item without rows from the catalogue's words."""
        if self.second_stage or not (self.has_vectors and self.catalogue.named("text")):
            return False
        return self.model.embeds_new_items

    @cached_property
    def vectors(self) -> np.ndarray:
        """They must not be changed, and scores need one side to be `reweighted`."""
        vectors = self.bundle.vectors("items")
        if self.lacking_popularity is not None:
            vectors = vectors.copy()
            vectors[:, self.bundle.vector_layout.columns("popularity")] = self.lacking_popularity[:, None]
        return vectors

    @cached_property
    def lacking_popularity(self) -> np.ndarray | None:
        """The items' log popularity, if a weight of 0 has left the stored vectors nothing to scale.

        A stored index would not know of it, and the vectors that have one are too many to copy.
        """
        if self._own_popularity != 0 or self.bundle.has_stored(INDEX_FOLDER):
            return None
        return self.model.statistics.on_host("popularity")

    def reweighted(self, vectors: np.ndarray, popularity: float | None = None) -> np.ndarray:
        """Return users' or items' vectors whose products with the others' have this weight of popularity.

        Searches apply it to their queries, so that every weight shares the one index.
        """
        own = self._own_popularity
        if own is None:
            return vectors
        weight = next(one for one in (popularity, self.popularity, own) if one is not None)
        held = own if self.lacking_popularity is None else 1
        if weight == held:
            return vectors
        if not held:
            raise DistRecError(
                f"popularity={weight}: this model was trained with model.popularity=0, "
                "so the index of its large catalogue has no popularity to weigh"
            )
        vectors = vectors.copy()
        vectors[..., self.bundle.vector_layout.columns("popularity")] *= weight / held
        return vectors

    @cached_property
    def _own_popularity(self) -> float | None:
        if "popularity" not in self.bundle.model_class.serving_keys:
            return None
        return cast(Blended, self.model).described_blend()["popularity"]

    def index(self) -> Index:
        """Return the index of all the vectors. Filters are masks over it."""
        if self._index is None:
            with self._building:
                if self._index is None:
                    is_stored = self.bundle.has_stored(INDEX_FOLDER)
                    stored = self.bundle.stored(INDEX_FOLDER) if is_stored else None
                    self._index = self.searching.open(self.vectors, self.sample, stored)
        return self._index

    def sample(self, are_reweighted: bool = True) -> tuple[np.ndarray, Ragged]:
        """Return typical queries with their seen items, for calibrating an approximate index."""
        numbers = np.arange(min(SAMPLE_QUERIES, self.users.rows))
        queries = self.bundle.user_vectors(numbers)
        return self.reweighted(queries) if are_reweighted else queries, self.users.histories(numbers).items
