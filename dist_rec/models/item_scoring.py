"""The ways in which a model scores items for a user."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, cast

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.devices import Values, copy_to_device, moved_to
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.core.time_limit import check_time_limit
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.prepared import Sizes
from dist_rec.models.base import Model, finite
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.reranker import Candidates, Reranker

if TYPE_CHECKING:
    from dist_rec.nn.review_encoder import Attended

FEWEST_ON_DEVICE = 128  # users; the host has ranked fewer before a GPU has been sent its operators
_BLOCK_SCORES = 2**22
_EXPLAINED_ROWS = 2**14  # of histories that are encoded at once, for an explanation

_ENCODED_AT_ONCE = 1024  # users

# It gives users' vectors from their rows as the model reads them, and from the `text_sums` of those rows that
# come without their texts. A saved model holds no review, so with neither, a user is read as having none.
UserEncoder = Callable[[Histories, np.ndarray | None], np.ndarray]


def without_texts(users: Histories, sizes: Sizes) -> Histories:
    """Return the users as if they had written nothing."""
    rows = len(users.liked)
    return replace(
        users, tokens=Ragged.empty(rows), sentences=np.zeros((rows, sizes.sentence_dim), np.float16)
    )


class ItemModel(Model):
    kind = "reviews"
    # Whether a user's vector is a weight, not worked out from their rows.
    learns_users: ClassVar[bool] = False
    # Whether a user's scores are logs of their odds, up to a constant. If not, they are taken for weights.
    scores_logits: ClassVar[bool] = False

    @property
    def reads_text(self) -> bool:
        """Whether a batch of users needs their reviews."""
        return False

    @property
    def reads_repeats(self) -> bool:
        """Whether it is given a user's whole log, and not just one row for each item."""
        return False

    def rows_read(self, users: Histories, last_split: str) -> Histories:
        """Return the users' rows up to `last_split`, in the form in which this model is given them."""
        return users.through(last_split, repeats=self.reads_repeats)

    @property
    def user_columns(self) -> list[str]:
        """The columns of the `users` table that it reads."""
        texts = ["tokens", "sentences"] if self.reads_sentences else ["tokens"]
        return HISTORY_COLUMNS + (texts if self.reads_text else [])

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        return False

    @classmethod
    def vector_layout(cls, config: Any, sizes: Sizes) -> VectorLayout:
        return VectorLayout({})

    def user_vectors(self, users: Histories) -> np.ndarray | None:
        """The vectors of users who are known only by these rows; None if it scores without vectors."""
        return None

    @property
    def stores_user_vectors(self) -> bool:
        """If not, any that it has are computed from a user's rows and `text_sums` when they are asked for."""
        return self.has_vectors

    def history_encoder(self) -> UserEncoder:
        """Return what encodes users under the present weights, if it has vectors."""
        raise NotImplementedError

    def require_encoder(self) -> None:
        if self.learns_users:
            raise DistRecError("this model learns a vector for each user, so it cannot encode other rows")

    def text_sums(self, users: Histories) -> np.ndarray:
        """Return all that it needs of each user's texts, if it `reads_text` and stores no vectors."""
        raise NotImplementedError

    @property
    def text_space(self) -> int:
        """A checksum of what `text_sums` depend on."""
        return 0

    def continued_vectors(self, stored: np.ndarray, before: Histories, after: Histories) -> np.ndarray:
        """Return the `stored` vectors of users whose rows were `before`, once they are `after`.

        A saved model holds no review, so only the added rows have text. Where a model reads it, the stored
        vector moves as far as the added rows move a user who wrote nothing.
        """
        if not self.reads_text:
            return cast(np.ndarray, self.user_vectors(after))
        return stored + self.user_vectors(without_texts(after, self.sizes)) - self.user_vectors(before)

    def preference_vectors(self, users: Histories) -> np.ndarray | None:
        """What its preference encoder makes of the users, if it has one apart from its query vectors."""
        return None

    @classmethod
    def has_second_stage(cls, config: Any) -> bool:
        """Whether a trained one `reranks`. If not, its vectors are served without loading it."""
        return False

    @property
    def reranks(self) -> bool:
        """Whether it is `Reranked`, and has its second stage."""
        return False

    @property
    def embeds_new_items(self) -> bool:
        """Whether it has a `new_item_matrix`."""
        return False

    def new_item_matrix(self, word_counts: csr_array, sentences: np.ndarray | None) -> Tensor:
        """Return rows for items that have text but no interaction. Both arguments have a row for each."""
        raise DistRecError("this model cannot make a vector for a new item")

    @abstractmethod
    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        """One user's score for an item, and how far it falls without each numbered row's item."""

    def attention(self, user: Histories) -> list["Attended"]:
        """The weights that its review encoder gives one user's reviews and words."""
        return []


class VectorModel(ItemModel):
    """Scores an item as a user's query vector times the item's row of a matrix."""

    @classmethod
    @abstractmethod
    def vector_layout(cls, config: Any, sizes: Sizes) -> VectorLayout: ...

    @abstractmethod
    def batch(self, users: Histories, rng: np.random.Generator | None) -> Any:
        """Host tensors for `forward`, or with no `rng` for `queries`. Runs on the prefetch thread."""

    @abstractmethod
    def queries(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def item_matrix(self) -> Tensor: ...

    def new_queries(self, users: Histories) -> Tensor:
        """The vectors of users whose rows are not those that the model was fitted on."""
        return self.queries(moved_to(self.device, self.batch(users, None)))

    @torch.inference_mode()
    def user_vectors(self, users: Histories) -> np.ndarray:
        self.require_encoder()
        return finite(self.new_queries(users)).cpu().numpy()

    def history_encoder(self) -> UserEncoder:
        @torch.inference_mode()
        def encode(users: Histories, text_sums: np.ndarray | None) -> np.ndarray:
            if self.reads_text and users.tokens is None:
                users = without_texts(users, self.sizes)
            blocks = [users]
            if len(users) > _ENCODED_AT_ONCE:
                starts = range(_ENCODED_AT_ONCE, len(users), _ENCODED_AT_ONCE)
                blocks = [users.take(rows) for rows in np.split(np.arange(len(users)), starts)]
            return finite(torch.cat([self.new_queries(block) for block in blocks])).cpu().numpy()

        return encode

    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        target = item_vector()
        vectors = self.vectors_without(user, rows)
        taste = self.vector_layout(self.config, self.sizes).taste_columns
        return float(vectors[0] @ target), (vectors[0] - vectors[1:])[:, taste] @ target[taste]

    def vectors_without(self, user: Histories, rows: np.ndarray) -> np.ndarray:
        """Return one user's vector, and then their vector without each numbered row's item."""
        return np.concatenate(list(map(self.user_vectors, without_each(user, user.items.values[rows]))))


PartScores = Callable[[Ragged], Values]  # [listed items, parts of the vectors]


class CandidateGenerator(Protocol):
    def __call__(
        self,
        users: Histories,
        found: Ragged,
        part_scores: PartScores,
        excluded: Ragged | None = None,
        is_allowed: np.ndarray | None = None,
        k: int = 0,
    ) -> Candidates:
        """Return the `found` items and the model's own proposals, with features that depend on no other.

        Without `excluded`, nothing is proposed. `k` is the length of the list that is wanted.
        """

    def candidates_without(
        self, user: Histories, rows: np.ndarray, item: int, parts: np.ndarray
    ) -> Candidates:
        """Return the item as a candidate of one user, and then of that user without each numbered row's item.

        `parts` has the scores of the vectors' parts for each of those.
        """


class Reranked(VectorModel):
    """Its vectors may only propose. docs/tafa_next.md describes the second stage, which orders."""

    scores_logits = True
    reranker: Reranker  # if it `has_second_stage`

    @property
    @abstractmethod
    def pool(self) -> int:
        """How many candidates the vectors propose."""

    @abstractmethod
    def candidate_generator(self) -> CandidateGenerator: ...

    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        if not self.reranks:
            return super().row_effects(user, rows, item, item_vector)
        target = item_vector()
        layout = self.vector_layout(self.config, self.sizes)
        starts = [layout.columns(part).start for part in layout.widths]
        parts = np.add.reduceat(self.vectors_without(user, rows) * target, starts, axis=1)
        candidates = self.candidate_generator().candidates_without(user, rows, item, parts)
        found = self.reranker.folded()(candidates.scores, candidates.features)
        return float(found[0]), found[0] - found[1:]


def without_each(user: Histories, lacking: np.ndarray) -> Iterator[Histories]:
    """Yield blocks of copies of one user. The first is whole, and each other lacks one of these items."""
    lacking = np.append(-1, lacking)
    items = user.items.values
    step = max(1, _EXPLAINED_ROWS // max(1, len(items)))
    for start in range(0, len(lacking), step):
        check_time_limit()
        is_kept = items != lacking[start : start + step, None]
        yield user.take(np.zeros(len(is_kept), int)).where(is_kept.ravel())


class HistoryModel(ItemModel):
    """Scores items straight from a user's rows."""

    has_vectors = False

    @abstractmethod
    def scores(self, users: Histories) -> Tensor:
        """Return users x items, for a few users."""

    def listed_scores(self, users: Histories, items: Ragged) -> np.ndarray:
        """Return the scores of each user's own list of items, parallel to `items.values`."""
        found = [np.zeros(0, np.float32)]
        step = max(1, _BLOCK_SCORES // self.sizes.items)
        for start in range(0, len(users), step):
            rows = np.arange(start, min(start + step, len(users)))
            scores = self.scores(users.take(rows))
            listed = items.take(rows)
            owners, columns = copy_to_device(scores.device, listed.owners, listed.values.astype(np.int64))
            found.append(scores[owners, columns].cpu().numpy())
        return np.concatenate(found)

    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        found = np.concatenate(
            [
                self.listed_scores(users, Ragged.singles(np.full(len(users), item)))
                for users in without_each(user, user.items.values[rows])
            ]
        )
        return float(found[0]), found[0] - found[1:]
