"""`tafa_next` assembled. docs/tafa_next.md describes its parts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.errors import CannotFit
from dist_rec.data.catalogue.similarity import joined_features, learned_features
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.matrices import relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.item_scoring import CandidateGenerator, Reranked
from dist_rec.models.tafa_next.batch import Step, Users
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.network import START, RankingNetwork
from dist_rec.models.tafa_next.ratings import RatingScale, RowWeights, signs
from dist_rec.models.tafa_next.sequence import DETAILS, HEADS, IS_REAL, SequenceEncoder, row_details
from dist_rec.models.tafa_next.softmax import unit
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.reranker import Reranker
from dist_rec.nn.softmax import one_target_loss
from dist_rec.nn.spectrum import SparseRows, leading_axes
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowTable, Table

_SEQUENCE_RATE = 0.3  # the transformer's share of `lr`
_SIGNALS = "signals."
_RIDGE, _SAME_ENTRY = 0.01, 0.7


class TafaNext(RankingNetwork, Reranked):
    Config = TafaNextConfig
    config: TafaNextConfig
    serving_keys = ("popularity",)
    predicts_next = True
    scores_whole_catalogue = True
    gains_from_cpu_bf16 = True
    item_table_names: ClassVar[frozenset[str]] = RankingNetwork.item_table_names | {
        "in_sequence.weight",
        "catalogue_vectors",
    }
    measured_names: ClassVar[frozenset[str]] = RankingNetwork.measured_names | {"catalogue_vectors"}

    def __init__(self, config: TafaNextConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        width = config.sequence_width(sizes)
        self.sequence = None
        self.in_sequence = None
        if width:
            self.sequence = SequenceEncoder(width, config.window, sizes.events, config.dropout)
            self.in_sequence = RowTable(width)
        self.catalogue_vectors = None
        self.from_catalogue = None
        if config.reads_catalogue(sizes) and config.catalogue_dim:
            # A frozen parameter, not a statistic, since learned weights depend on its very axes.
            self.catalogue_vectors = nn.Parameter(torch.zeros(0, config.catalogue_dim), False)
            self.from_catalogue = nn.Parameter(torch.randn(config.catalogue_dim, config.dim + width) * START)
        self.feature_spec = FeatureSpec.of(config, sizes)
        self.feature_store: FeatureStore | None = None
        self._generator: CandidateGenerator | None = None
        self.reranker = Reranker(len(self.parts) + self.feature_spec.width)
        self.fit_report: dict[str, Any] = {}

    @classmethod
    def check(cls, config: TafaNextConfig, sizes: Sizes) -> None:
        if config.sequence_dim % HEADS:
            raise CannotFit(f"model.sequence_dim={config.sequence_dim}: must be a multiple of {HEADS}")

    @classmethod
    def task_class(cls) -> type:
        from dist_rec.models.tafa_next.task import TafaNextTask

        return TafaNextTask

    @classmethod
    def vector_layout(cls, config: Any, sizes: Sizes) -> VectorLayout:
        layout, width = super().vector_layout(config, sizes), config.sequence_width(sizes)
        widths = {"learned": config.dim} | ({"sequence": width} if width else {}) | layout.widths
        return VectorLayout(widths, layout.biases)

    @classmethod
    def idle_keys(cls, config: Any, sizes: Sizes) -> set[str]:
        reasons = [
            (not sizes.dated, {"times"}),
            (not config.reads_times(sizes), {"sequence_dim", "transitions"}),
            (not config.sequence_width(sizes), {"sequence_temperature", "window", "dropout"}),
            (not sizes.catalogue_columns, {"catalogue"}),
            (not config.reads_catalogue(sizes), {"catalogue_dim"}),
            (not config.rerank, {"transitions", "cooccurrence", "pool"}),
        ]
        idle = super().idle_keys(config, sizes).union(*(keys for applies, keys in reasons if applies))
        return idle - {"text_only"} if config.reads_catalogue(sizes) else idle

    def parameter_groups(self) -> list[dict[str, Any]]:
        slow = set() if self.sequence is None else set(self.sequence.block.parameters())
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight not in slow]},
            {"params": [weight for weight in weights if weight in slow], "lr_scale": _SEQUENCE_RATE},
        ]
        return [group for group in groups if group["params"]]

    @torch.no_grad()
    def initialise(self, data: TrainingData) -> None:
        super().initialise(data)
        self.statistics.keep(rating_scale=torch.tensor(RatingScale.of(data), dtype=torch.float64))

    def fill_tables(
        self, data: TrainingData, partition: Partition, sparse: bool, unowned: Tensor, seed: int
    ) -> None:
        super().fill_tables(data, partition, sparse, unowned, seed)
        self.statistics.keep(has_rows=~unowned)
        if self.in_sequence is not None:
            rows = partition.random_rows(self.config.sequence_dim, seed, 3).mul_(START).to(self.device)
            self.in_sequence.fill(rows, sparse)
        if self.catalogue_vectors is not None:
            features = joined_features(learned_features(data))
            shared = np.flatnonzero(np.bincount(features.indices, minlength=features.shape[1]) > 1)
            own = SparseRows.of(features[partition.own][:, shared], self.device)
            vectors = torch.zeros(own.height, self.config.catalogue_dim, device=self.device)
            if len(shared):
                columns = Partition(len(shared), partition.rank, partition.ranks)
                vectors = unit(
                    own.times(columns.joined(leading_axes(own, vectors.shape[1], columns)[1].contiguous()))
                )
            self.catalogue_vectors.data = vectors.bfloat16() if sparse else vectors

    def settled_config(self) -> Any:
        config, sizes = self.config, self.sizes
        read = {"times": config.reads_times(sizes), "catalogue": config.reads_catalogue(sizes)}
        return replace(super().settled_config(), **read)

    @torch.no_grad()
    def take_weights(self, earlier: Self) -> None:
        super().take_weights(earlier)
        if not len(self.unowned):
            return
        had_rows = earlier.statistics["has_rows"].to(self.device)
        if self.in_sequence is not None:  # no step has reached the others' rows
            self.in_sequence.weight[: len(had_rows)].mul_(had_rows[:, None])
        if self.catalogue_vectors is not None and earlier.catalogue_vectors is not None:
            self.catalogue_vectors.copy_(_on_earlier_axes(self.catalogue_vectors, earlier.catalogue_vectors))

    @property
    def rating_scale(self) -> RatingScale:
        return RatingScale(*self.statistics.on_host("rating_scale").tolist())

    def input_weights(self, users: Histories) -> np.ndarray:
        weights = super().input_weights(users)
        return weights * signs(self.rating_scale.grades(users)) if self.config.ratings else weights

    @property
    def detail_count(self) -> int:
        return 0 if self.sequence is None else DETAILS

    def row_details(self, users: Histories) -> np.ndarray:
        grades = self.rating_scale.grades(users) if self.config.ratings else None
        return row_details(users, grades, relative_weights(users, self.sizes))

    def _tables(self) -> dict[str, Table]:
        own = {"sequence": self.in_sequence, "catalogue": self.catalogue_vectors}
        return super()._tables() | {name: table for name, table in own.items() if table is not None}

    def _item_vectors(self, rows: Mapping[str, Tensor], numbers: Tensor | slice) -> dict[str, Tensor]:
        """An item without rows is known by its text alone, and so is a random share in training."""
        if self.from_catalogue is None and self.from_item_text is None:
            return {"items": rows["free"]}
        is_known = self.statistics["has_rows"][numbers, None]
        if self.training and self.config.text_only:
            is_known = is_known & (torch.rand(is_known.shape, device=self.device) >= self.config.text_only)
        vectors = {"items": rows["free"] * is_known}
        if self.from_item_text is not None:
            vectors["items"] = vectors["items"] + rows["text"] @ self.from_item_text
        if self.from_catalogue is not None:
            projected = rows["catalogue"] @ self.from_catalogue
            vectors["items"] = vectors["items"] + projected[:, : self.config.dim]
            if self.sequence is not None:
                vectors["sequence"] = rows["sequence"] * is_known + projected[:, self.config.dim :]
        return vectors

    def _states(self, users: Users, items: Tensor, only_latest: bool = False) -> Tensor:
        """After each row, or after each user's last."""
        assert self.sequence is not None and users.details is not None
        read = items.index_select(0, users.entries.items), users.entries.users, users.details
        states = self.sequence.latest(*read, users.entries.starts) if only_latest else self.sequence(*read)
        return unit(states) / self.config.sequence_temperature

    def _loss(self, batch: Step, rows: Mapping[str, Tensor], biases: Tensor) -> Tensor:
        loss = super()._loss(batch, rows, biases)
        if self.sequence is None:
            return loss
        items = unit(rows["sequence"])
        states = self._states(batch.users, items)
        return loss + one_target_loss(states, items, biases, *_next_items(batch), batch.negatives)

    def _user_parts(self, batch: Users, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parts = super()._user_parts(batch, rows)
        if self.sequence is not None:
            parts["sequence"] = self._states(batch, unit(rows["sequence"]), only_latest=True)
        return parts

    def _item_parts(self, rows: Mapping[str, Tensor], block: slice) -> dict[str, Tensor]:
        parts = super()._item_parts(rows, block)
        return parts if self.sequence is None else parts | {"sequence": unit(rows["sequence"])}

    @property
    def embeds_new_items(self) -> bool:
        """It scores every item of its catalogue already."""
        return False

    @property
    def pool(self) -> int:
        return self.config.pool

    @property
    def reranks(self) -> bool:
        return self.feature_store is not None

    @classmethod
    def has_second_stage(cls, config: TafaNextConfig) -> bool:
        return config.rerank

    def candidate_generator(self) -> CandidateGenerator:
        from dist_rec.models.tafa_next.candidates import SparseCandidates  # it loads Numba

        assert self.feature_store is not None
        if self._generator is None:
            scale = self.rating_scale if self.config.ratings else None
            weights = RowWeights(self.sizes.mean_weight, self.config.disliked_input, scale)
            popularity = self.statistics.on_host("popularity")
            self._generator = SparseCandidates(
                self.feature_spec, self.feature_store, weights, len(self.parts), popularity
            )
        return self._generator

    def described(self) -> dict[str, Any]:
        return super().described() | {"reranker": self.fit_report}

    def fitted_on_validation(self) -> dict[str, Tensor]:
        return super().fitted_on_validation() | dict(self.reranker.named_parameters("reranker"))

    def tensors(self) -> dict[str, Tensor]:
        arrays = {} if self.feature_store is None else self.feature_store.arrays
        return super().tensors() | {
            _SIGNALS + name: torch.from_numpy(array) for name, array in arrays.items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        arrays = {n.removeprefix(_SIGNALS): t.numpy() for n, t in tensors.items() if n.startswith(_SIGNALS)}
        self.feature_store = FeatureStore(arrays) if arrays else None
        super().restore({name: value for name, value in tensors.items() if not name.startswith(_SIGNALS)})


def _on_earlier_axes(measured: Tensor, earlier: Tensor) -> Tensor:
    """Catalogue vectors, turned by ridge regression so that the earlier items' match those that they had.

    An item keeps its very vector unless its entry has changed much.
    """
    earlier, known = earlier.to(measured.device).float(), measured[: len(earlier)].float()
    gram = known.T @ known + _RIDGE * torch.eye(known.shape[1], device=known.device)
    turned = unit(measured.float() @ torch.linalg.solve(gram, known.T @ earlier))
    is_same = (turned[: len(earlier)] * earlier).sum(1, keepdim=True) > _SAME_ENTRY
    return torch.cat([torch.where(is_same, earlier, turned[: len(earlier)]), turned[len(earlier) :]])


def _next_items(batch: Step) -> tuple[Tensor, Tensor]:
    """For each entry, the item of its user's next entry, and that one's weight as a target."""
    users = batch.users
    assert users.details is not None and batch.row_targets is not None
    owners = users.entries.users
    goes_on = F.pad((owners[1:] == owners[:-1]) & (users.details[1:, IS_REAL] > 0), (0, 1))
    return users.entries.items.roll(-1), batch.row_targets.roll(-1) * goes_on
