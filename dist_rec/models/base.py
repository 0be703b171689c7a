"""What the loop, the bundle and the commands need of a model.

A model joins one way of learning (`Trained` or `Fitted`) to one way of scoring (`VectorModel`,
`HistoryModel` or `ArticleModel`). What else it can do is a method with a default, so that no caller
needs to know which model it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from dist_rec.config import ModelConfig
from dist_rec.data.histories import Histories
from dist_rec.data.item_texts import ItemTexts
from dist_rec.data.matrices import counts_matrix, relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.data.ragged import Ragged
from dist_rec.data.scorer import Scorer
from dist_rec.data.views import TrainingData
from dist_rec.devices import copy_to_device, moved_to
from dist_rec.errors import CannotFit, DistRecError, Diverged
from dist_rec.models.layers.reranker import Evidence, Reranker
from dist_rec.models.vectors import VectorLayout

if TYPE_CHECKING:
    from dist_rec.models.layers.matching.network import MatchingNetwork
    from dist_rec.models.layers.review_encoder import Attended

_EXPLAINED_ROWS = 2**14  # of histories that are encoded at once, for an explanation


class Statistics(nn.Module):
    """Tensors of any shape that follow from the data alone.

    A saved model holds them. Checkpoints do not, since a resumed run works them out again.
    """

    anchor: Tensor  # empty; it tells the device of a model that has no other tensor yet

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchor", torch.empty(0), persistent=False)
        self._arrays: dict[str, np.ndarray] = {}

    def keep(self, **tensors: Tensor) -> None:
        for name, value in tensors.items():
            self.register_buffer(name, value.to(self.anchor.device).contiguous(), persistent=False)
            self._arrays.pop(name, None)

    def on_host(self, name: str) -> np.ndarray:
        """A tensor as an array. It leaves a GPU only once for each `keep`."""
        if name not in self._arrays:
            self._arrays[name] = self[name].cpu().numpy()
        return self._arrays[name]

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)


class Model(nn.Module, ABC):
    """Built from its config and the data's sizes alone, so that loading one needs no data."""

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    kind: ClassVar[str]  # the kind of prepared data that it learns from
    needs_text: ClassVar[bool] = False
    predicts_next: ClassVar[bool] = False  # if so, `split_by=auto` holds out the latest rows
    scores_whole_catalogue: ClassVar[bool] = False  # the items without rows too
    seeded: ClassVar[bool] = True  # whether `seed` changes the result
    fits_on_gpu: ClassVar[bool] = True  # if not, `tune` and `compare` reserve none for it
    scoring: ClassVar[str]  # `vectors`, `ranking`, `history` or `pairs`; it picks the standard task
    has_vectors: ClassVar[bool] = True  # that an index can search
    serving_keys: ClassVar[tuple[str, ...]] = ()  # the keys of `export` and `evaluate` that only it takes
    learns_by_gradient: ClassVar[bool]

    def __init__(self, config: Any, sizes: Sizes) -> None:
        super().__init__()
        self.check(config, sizes)
        self.config, self.sizes = config, sizes
        self.statistics = Statistics()

    @property
    def device(self) -> torch.device:
        return self.statistics.anchor.device

    @property
    def reads_sentences(self) -> bool:
        """Whether it needs the vectors of the data's sentence encoder."""
        return False

    @classmethod
    def may_read_sentences(cls) -> bool:
        """Under any config."""
        return cls.reads_sentences is not Model.reads_sentences

    @classmethod
    def task_class(cls) -> type | None:
        """Its own `Task`, or None for the standard one. Import it here: serving must not load training."""
        return None

    def initialise(self, data: TrainingData) -> None:
        """Take word vectors and statistics from the data, before training."""

    def described(self) -> dict[str, Any]:
        """What metrics.json says of the trained model, beside its scores."""
        return {}

    def fitted_on_validation(self) -> dict[str, Tensor]:
        """The weights that need validation rows. A refit has none, and so takes these over."""
        return {}

    def tensors(self) -> dict[str, Tensor]:
        """What a saved model holds."""
        kept = self.statistics.named_buffers("statistics")
        return self.state_dict() | {
            name: value for name, value in kept if value is not self.statistics.anchor
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        prefix = "statistics."
        self.statistics.keep(
            **{n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        )
        self.load_state_dict({name: value for name, value in tensors.items() if not name.startswith(prefix)})

    @classmethod
    def check(cls, config: Any, sizes: Sizes) -> None:
        """Refuse data or settings that cannot work. Commands call this before they start anything."""
        if cls.needs_text and not sizes.words:
            raise CannotFit("this model needs review text, and the data has none")

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        """Fitting them takes longer than training some models."""
        return True

    @classmethod
    def wants_text(cls, config: Any) -> bool:
        """Whether it would read review text, if the data had any."""
        return cls.needs_text

    @classmethod
    def idle_keys(cls, config: Any, sizes: Sizes) -> set[str]:
        """Hyperparameters that have no effect with this config and data, so are not worth searching."""
        return set()


class Trained(Model):
    """Learns by gradient, in the one loop."""

    learns_by_gradient = True
    gains_from_cpu_bf16: ClassVar[bool] = False  # if so, `precision=auto` takes it on a CPU that has it

    @property
    def uses_every_weight(self) -> bool:
        """In every step. Otherwise DDP must look for unused ones, which costs a collective and a sync."""
        return False

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """The loss summed over the batch, which may be empty. The loop divides by the global count."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Adam's groups. An L2 penalty goes here as `weight_decay`, which the fused step adds for free.

        A group with `lr_scale` learns at that multiple of `lr`.
        """
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]


class Blended(Trained):
    """Adds up several scores. Their weights are fitted on validation rows, not by gradient."""

    parts: list[str]  # the names of the scores, which are the columns of `blend`
    blend: nn.Parameter

    @abstractmethod
    def usual_blend(self) -> Tensor:
        """The weights that fitting starts from, and that stay where there are no validation rows."""

    @abstractmethod
    def described_blend(self) -> dict[str, Any]: ...

    def described(self) -> dict[str, Any]:
        return {"blend": self.described_blend()}

    def fitted_on_validation(self) -> dict[str, Tensor]:
        return {"blend": self.blend}


class Fitted(Model):
    """Learns in one call, in closed form or in a library. Its state is buffers of any shape."""

    fits_on_gpu = False

    learns_by_gradient = False

    @abstractmethod
    def fit(self, data: TrainingData, seed: int) -> None:
        """Register the buffers, on the CPU."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        for name, value in state_dict.items():
            self.register_buffer(name, value)


class ScoredOnHost(Fitted):
    """Scores with NumPy or SciPy, so its buffers stay on the host whatever its `device` is."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.statistics.to(*args, **kwargs)
        return self


class ItemModel(Model):
    kind = "reviews"
    # Whether a user's vector is a weight, not worked out from their rows.
    learns_users: ClassVar[bool] = False
    may_rerank: ClassVar[bool] = False  # if not, its vectors are served without loading it

    @property
    def reads_text(self) -> bool:
        """Whether a batch of users needs their reviews."""
        return False

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        return False

    @classmethod
    def vector_layout(cls, config: Any, sizes: Sizes) -> VectorLayout:
        return VectorLayout({})

    def user_vectors(self, users: Histories) -> np.ndarray | None:
        """The vectors of users who are known only by these rows; None if it scores without vectors."""
        return None

    def preference_vectors(self, users: Histories) -> np.ndarray | None:
        """What its preference encoder makes of the users, if it has one apart from its query vectors."""
        return None

    @property
    def reranks(self) -> bool:
        """Whether it is `Reranked`, and has its second stage."""
        return False

    @property
    def embeds_new_items(self) -> bool:
        """Whether it has a `new_item_matrix`."""
        return False

    def new_item_matrix(self, texts: ItemTexts) -> Tensor:
        """Rows for items that have text but no interaction."""
        raise DistRecError("this model cannot make a vector for a new item")

    @abstractmethod
    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        """One user's score for an item, and how far it falls without each of the numbered rows."""

    def attention(self, user: Histories) -> list["Attended"]:
        """The weights that its review encoder gives one user's reviews and words."""
        return []


class VectorModel(ItemModel):
    """Scores an item as a user's query vector times the item's row of a matrix."""

    scoring = "vectors"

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

    @torch.no_grad()
    def user_vectors(self, users: Histories) -> np.ndarray:
        if self.learns_users:
            raise DistRecError("this model learns a vector for each user, so it cannot encode other rows")
        return finite(self.new_queries(users)).cpu().numpy()

    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        target = item_vector()
        whole = self.user_vectors(user)[0]
        taste = self.vector_layout(self.config, self.sizes).taste_columns
        effects = [np.zeros(0, np.float32)]
        for without in _without_each(user, rows):
            effects.append((whole - self.user_vectors(without))[:, taste] @ target[taste])
        return float(whole @ target), np.concatenate(effects)


class Reranked(VectorModel):
    """Its vectors only propose. docs/tafa_next.md describes the second stage, which orders."""

    may_rerank = True
    reranker: Reranker

    @property
    @abstractmethod
    def pool(self) -> int:
        """How many candidates the vectors propose."""

    @abstractmethod
    def evidence(self, users: Histories) -> Evidence: ...

    @abstractmethod
    def candidate_features(
        self, evidence: Evidence, candidates: Ragged, part_scores: np.ndarray
    ) -> np.ndarray:
        """The re-ranker's input. `part_scores` has a column for each part of the vectors."""

    @torch.no_grad()
    def reranked(self, scores: np.ndarray, features: np.ndarray) -> np.ndarray:
        return finite(self.reranker(*copy_to_device(self.device, scores, features))).cpu().numpy()

    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        if not self.reranks:
            return super().row_effects(user, rows, item, item_vector)
        target, layout = item_vector(), self.vector_layout(self.config, self.sizes)
        starts = [layout.columns(part).start for part in layout.widths]

        def scores(users: Histories) -> np.ndarray:
            parts = np.add.reduceat(self.user_vectors(users) * target, starts, axis=1)
            listed = Ragged.singles(np.full(len(users), item))
            return self.reranked(parts.sum(1), self.candidate_features(self.evidence(users), listed, parts))

        found = np.concatenate([scores(users) for users in (user, *_without_each(user, rows))])
        return float(found[0]), found[0] - found[1:]


def _without_each(user: Histories, rows: np.ndarray) -> Iterator[Histories]:
    """Blocks of copies of one user, each of which lacks one of the numbered rows."""
    count = len(user.liked)
    step = max(1, _EXPLAINED_ROWS // max(1, count))
    for start in range(0, len(rows), step):
        left_out = rows[start : start + step]
        kept = np.nonzero(np.arange(count) != left_out[:, None])[1]
        yield user.rearranged(Ragged.from_lengths(kept, np.full(len(left_out), count - 1)))


class HistoryModel(ItemModel):
    """Scores items straight from a user's positives."""

    scoring = "history"
    has_vectors = False

    @abstractmethod
    def scores(self, positives: csr_array) -> Tensor:
        """Users x items, for a few users, from the weights of their positives."""

    def row_effects(
        self, user: Histories, rows: np.ndarray, item: int, item_vector: Callable[[], np.ndarray]
    ) -> tuple[float, np.ndarray]:
        """The score is a sum over the positives, so a row's effect is its own score."""
        lists = user.positives.followed_by(Ragged.singles(user.items.values[rows]))
        weights = relative_weights(user, self.sizes)
        weights = np.concatenate([weights[user.liked], weights[rows]])
        scores = self.scores(counts_matrix(lists, self.sizes.items, weights))[:, item].cpu().numpy()
        return float(scores[0]), scores[1:] * user.liked[rows]


class Question(NamedTuple):
    """A text that is not in the catalogue, as a query."""

    vector: np.ndarray | None  # a row like those of `embedding`
    words: csr_array | None  # one like the queries of `lexicon`
    score: Callable[[np.ndarray, bool], np.ndarray]  # of these articles; and whether a search found them


class ArticleModel(Model):
    """Scores pairs of articles. A `corpus` holds every article's word ids."""

    kind = "articles"
    scoring = "pairs"
    reads_raw_text: ClassVar[bool] = False  # and so needs no word of the vocabulary

    @abstractmethod
    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        """c(left[i], right[i]) in evaluation mode. It must not depend on the other pairs."""

    @abstractmethod
    def embedding(self, corpus: Ragged) -> np.ndarray | None:
        """A vector for each article, whose inner products propose candidates; None for a `LexicalModel`."""

    def scorer(self, corpus: Ragged, searching: bool = False) -> Scorer:
        """`searching` says that the candidates will come from a corpus search, not from a given list."""

        def score(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return finite(self.score_pairs(corpus, left, right)).cpu().numpy()

        return Scorer(score, score)

    @property
    def matching_network(self) -> "MatchingNetwork | None":
        """POLAR's network, if it has one. Its matrices explain a pair."""
        return None

    def score_parts(self, corpus: Ragged, query: int, article: int, searched: bool) -> dict[str, float]:
        """The named terms of a pair's score, if that is a sum."""
        return {}

    def lexicon(self, corpus: Ragged) -> tuple[csr_array, csr_array] | None:
        """Each article as a query and as a result, if products of sparse vectors propose candidates."""
        return None

    def question(self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None) -> Question:
        """This serves a model that knows an article by its words alone."""
        score, lexicon = self.scorer(corpus.followed_by(tokens)).query, self.lexicon(tokens)
        return Question(
            self.embedding(tokens),
            lexicon[0] if lexicon else None,
            lambda articles, searched: score(np.full(len(articles), len(corpus)), articles),
        )


class LexicalModel(ArticleModel):
    """Its score is a product of sparse vectors, so a corpus search needs no other first stage."""

    has_vectors = False

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        return False

    @abstractmethod
    def sparse(self, articles: Ragged, as_query: bool) -> csr_array: ...

    def embedding(self, corpus: Ragged) -> None:
        return None

    def lexicon(self, corpus: Ragged) -> tuple[csr_array, csr_array]:
        return self.sparse(corpus, as_query=True), self.sparse(corpus, as_query=False)


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise Diverged("the model's scores are NaN or infinite; try a lower lr")
    return values
