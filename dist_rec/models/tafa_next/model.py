"""`tafa_next`, and its preset `tafa_rank`: the network, its second stage, their start and their storing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.devices import moved_to
from dist_rec.core.errors import CannotFit
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.kernels.compiled import HAS_NUMBA
from dist_rec.models.base import finite
from dist_rec.models.item_scoring import CandidateGenerator, Reranked, UserEncoder, without_texts
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.counted_data import Parts
from dist_rec.models.tafa_next.feature_store import FeatureStore
from dist_rec.models.tafa_next.network import INITIAL_STD, TwoTowerNetwork
from dist_rec.models.tafa_next.sequence import HEADS
from dist_rec.models.tafa_next.softmax import unit
from dist_rec.models.tafa_next.text import Reviews
from dist_rec.nn.decoder import nce_targets
from dist_rec.nn.reranker import Reranker
from dist_rec.nn.review_encoder import Attended
from dist_rec.parallel.partition import Partition

_SEQUENCE_RATE = 0.3  # the transformer's share of `lr`
_NETWORKS = "reranker.", "count_network."
ITEM_TABLES = frozenset(
    {"free.weight", "inputs.weight", "nce_head.weight", "in_sequence.weight", "text.items"}
    | {"catalogue_vectors", "statistics.neighbour_inputs", "statistics.neighbour_scales"}
)


class TafaNext(TwoTowerNetwork, Reranked):
    Config = TafaNextConfig
    config: TafaNextConfig
    serving_keys = ("popularity",)
    supports_warm_start = True

    def __init__(self, config: TafaNextConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.predicts_next = config.times
        self.gains_from_cpu_bf16 = config.times
        self.feature_store: FeatureStore | None = None
        self._generator: CandidateGenerator | None = None
        self.fit_report: dict[str, Any] = {}
        if config.rerank:
            self.reranker = Reranker(len(self.parts) + self.feature_spec.width)
        self.count_network = (
            Reranker(len(self.reranker.means)) if self.feature_spec.starts_from_counts else None
        )

    @classmethod
    def check(cls, config: TafaNextConfig, sizes: Sizes) -> None:
        if config.sequence_dim % HEADS:
            raise CannotFit(f"model.sequence_dim={config.sequence_dim}: must be a multiple of {HEADS}")

    @classmethod
    def reads_word_vectors(cls, config: TafaNextConfig) -> bool:
        return config.lstm

    @classmethod
    def wants_text(cls, config: TafaNextConfig) -> bool:
        return config.item_text

    @classmethod
    def scores_whole_catalogue(cls, config: TafaNextConfig) -> bool:
        return config.scores_cold_items

    @classmethod
    def has_second_stage(cls, config: TafaNextConfig) -> bool:
        return config.rerank

    @classmethod
    def idle_keys(cls, config: TafaNextConfig, sizes: Sizes) -> set[str]:
        reasons = [
            (not sizes.words, {"text_dim", "item_text", "user_text", "lstm"}),
            (not sizes.words and not config.reads_catalogue(sizes), {"text_only"}),
            (not sizes.words or not config.lstm, {"lstm_dim", "fusion"}),
            (not sizes.disliked, {"disliked_input", "disliked_target"}),
            (not sizes.dated, {"times"}),
            (not config.reads_times(sizes), {"sequence_dim", "transitions", "baskets"}),
            (not replace(config, repeats=True).reads_repeats(sizes), {"repeats"}),
            (not config.sequence_width(sizes), {"sequence_temperature", "window", "dropout"}),
            (not sizes.catalogue_columns, {"catalogue"}),
            (not (sizes.has_profiles and config.rerank), {"profiles"}),
            (not config.reads_catalogue(sizes), {"catalogue_dim"}),
            (config.catalogue or config.rerank, {"cold_items"}),
            (not config.rerank, {"transitions", "cooccurrence", "pool"}),
        ]
        return {key for applies, keys in reasons if applies for key in keys}

    @property
    def uses_every_weight(self) -> bool:
        return self.lstm is None

    @property
    def reads_text(self) -> bool:
        return self.from_user_text is not None or self.lstm is not None

    @property
    def reads_repeats(self) -> bool:
        return self.feature_spec.repeats

    @property
    def reads_sentences(self) -> bool:
        return self.text is not None and len(self.text.centre) > 0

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
        counts = data.item_weights()
        self.statistics.keep(popularity=torch.from_numpy(np.log1p(counts)).float())
        if self.config.trend:
            recent = data.item_weights(recent=True)
            expected = counts * (recent.sum() / counts.sum())
            self.statistics.keep(trend=torch.from_numpy(np.log1p(recent) - np.log1p(expected)).float())
        if self.nce_head is not None:
            self.statistics.keep(nce=nce_targets(data.item_counts(), data.user_count, "released", 1))
        if self.lstm is not None:
            self.lstm.words.copy_(torch.from_numpy(data.word_vectors()))

    def fill_tables(self, partition: Partition, sparse: bool, is_cold: Tensor, seed: int) -> None:
        """Start this rank's rows of the learned tables. `is_cold` marks the items that nobody has."""
        self.partition = partition
        self.statistics.keep(has_rows=~is_cold)

        def random_rows(width: int, table: int) -> Tensor:
            return partition.random_rows(width, seed, table).mul_(INITIAL_STD).to(self.device)

        # A cold item must start from its content alone, not from noise.
        self.free.fill(random_rows(self.config.dim, 1).masked_fill_(is_cold[partition.own, None], 0), sparse)
        if self.inputs is not None:
            self.inputs.fill(random_rows(self.config.dim, 2), sparse)
        if self.nce_head is not None:
            self.nce_head.fill(self.blend.new_zeros(partition.own_count, self.config.dim + 1), sparse)
        if self.in_sequence is not None:
            self.in_sequence.fill(random_rows(self.config.sequence_dim, 3), sparse)

    def settled_config(self) -> TafaNextConfig:
        config = replace(
            self.config,
            temperature=self.temperature,
            neighbour_dim=self.widths.get("neighbours", 0),
            times=self.config.reads_times(self.sizes),
            catalogue=self.config.reads_catalogue(self.sizes),
            profiles=self.config.reads_profiles(self.sizes),
        )
        return config if self.sizes.words else replace(config, item_text=False, user_text=False, lstm=False)

    @property
    def stores_user_vectors(self) -> bool:
        return self.lstm is not None

    @property
    def text_space(self) -> int:
        return 0 if self.text is None or self.from_user_text is None else self.text.checksum

    @torch.no_grad()
    def text_sums(self, users: Histories) -> np.ndarray:
        assert self.text is not None
        vectors = self.text.of_reviews(moved_to(self.device, Reviews.of(users)))
        owners = torch.from_numpy(users.items.owners).to(self.device)
        return vectors.new_zeros(len(users), self.text.dim).index_add_(0, owners, vectors).cpu().numpy()

    def history_encoder(self) -> UserEncoder:
        if self.stores_user_vectors:
            return super().history_encoder()
        encode: UserEncoder = self._from_text_sums
        if HAS_NUMBA and self.device.type == "cpu":
            from dist_rec.models.tafa_next.host_encoder import HostEncoder  # it loads Numba

            encode = HostEncoder(self)
        if self.from_user_text is None:
            return encode

        def with_own_texts(users: Histories, text_sums: np.ndarray | None) -> np.ndarray:
            if users.tokens is None or not (len(users.tokens.values) or np.any(users.sentences)):
                return encode(users, text_sums)
            own = self.text_sums(users)
            return encode(users, own if text_sums is None else text_sums + own)

        return with_own_texts

    @torch.inference_mode()
    def _from_text_sums(self, users: Histories, text_sums: np.ndarray | None) -> np.ndarray:
        """It does what `HostEncoder` does, where that cannot run."""
        batch = self.batch(without_texts(users, self.sizes), None)
        if text_sums is not None:
            batch = batch._replace(reviews=None, written=torch.tensor(text_sums))
        return finite(self.queries(moved_to(self.device, batch))).cpu().numpy()

    @torch.inference_mode()
    def continued_vectors(self, stored: np.ndarray, before: Histories, after: Histories) -> np.ndarray:
        """A version that stores vectors lacks its users' `text_sums`, but each vector tells that exactly.

        The `text` part is that sum's direction. Its length is the one that gives the `learned` part.
        """
        if "text" not in self.widths or self.lstm is not None:
            return super().continued_vectors(stored, before, after)
        assert self.text is not None and self.from_user_text is not None
        layout = self.vector_layout(self.config, self.sizes)
        vectors = torch.tensor(stored, device=self.device)
        learned = unit(vectors[:, layout.columns("learned")])
        direction = vectors[:, layout.columns("text")]
        old, new = (moved_to(self.device, self.batch(users, None)) for users in (before, after))
        rows = self._read(old.rows)
        of_items, of_text = (
            part - (part * learned).sum(1, keepdim=True) * learned  # what lies across `learned` must cancel
            for part in (old.sum_rows(rows.get("inputs", rows["items"])), direction @ self.from_user_text)
        )
        lengths = -(of_items * of_text).sum(1) / of_text.square().sum(1).clamp(min=1e-12)
        lengths = lengths.clamp(min=0).minimum(lengths.new_tensor(before.items.lengths))
        assert new.reviews is not None
        written = lengths[:, None] * direction + new.sum_entries(self.text.of_reviews(new.reviews))
        return finite(self.queries(new._replace(reviews=None, written=written))).cpu().numpy()

    def attention(self, user: Histories) -> list[Attended]:
        if self.lstm is None:
            return []
        batch = self.batch(user, None)
        preference = self._summed(batch, self._read(batch.rows))[0] * self.config.dim**0.5
        return self.lstm.attention(user, self.sizes.typical_reviews, self.sizes.typical_words, preference)

    @property
    def pool(self) -> int:
        return self.config.pool

    @property
    def reranks(self) -> bool:
        return self.feature_store is not None

    def candidate_generator(self) -> CandidateGenerator:
        from dist_rec.models.tafa_next.candidates import SparseCandidates  # it loads Numba
        from dist_rec.models.tafa_next.log_candidates import LogCandidates

        assert self.feature_store is not None
        if self._generator is None:
            if self.reads_repeats:
                self._generator = LogCandidates(self, self.feature_store, self.count_network)
            else:
                self._generator = SparseCandidates(self, self.feature_store)
        return self._generator

    @property
    def signals(self) -> Parts:
        return {} if self.feature_store is None else self.feature_store.parts

    def set_signals(self, parts: Parts) -> None:
        self.feature_store = FeatureStore(parts, self.feature_spec) if parts else None
        self.forget_generator()

    def forget_generator(self) -> None:
        """A generator holds a copy of the blend and of the count network, so a change of those needs this."""
        self._generator = None

    def described(self) -> dict[str, Any]:
        return super().described() | ({"reranker": self.fit_report} if self.config.rerank else {})

    def fitted_on_validation(self) -> dict[str, Tensor]:
        reranker = {name: weight for name, weight in self.named_parameters() if name.startswith(_NETWORKS)}
        return super().fitted_on_validation() | reranker

    def item_tables(self) -> dict[str, Tensor]:
        """Return those of `tensors` that have a row for each of this rank's items."""
        return {name: value for name, value in self.tensors().items() if name in ITEM_TABLES}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self.named_parameters():
            if name in ITEM_TABLES:
                weight.data = tensors[name]
        super().restore(tensors)
