"""`tafa_rank` assembled. docs/tafa_rank.md gives the formulas."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor, nn

from dist_rec.data.histories import Histories
from dist_rec.data.item_texts import ItemTexts
from dist_rec.data.matrices import relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.errors import DistRecError
from dist_rec.models.base import Blended, VectorModel
from dist_rec.models.layers.bags import ItemBags
from dist_rec.models.layers.decoder import nce_targets
from dist_rec.models.layers.fusion import LateFusion
from dist_rec.models.layers.review_encoder import Attended, ReviewBatch, ReviewEncoder
from dist_rec.models.layers.rows import RowTable
from dist_rec.models.layers.spectrum import Total
from dist_rec.models.tafa_rank.batch import RankBatch, hide, narrowed
from dist_rec.models.tafa_rank.config import TafaRankConfig
from dist_rec.models.tafa_rank.neighbours import half_normalised, neighbour_tables
from dist_rec.models.tafa_rank.softmax import nce_loss, ranking_loss, unit
from dist_rec.models.tafa_rank.text import Reviews, TextSpace
from dist_rec.models.vectors import VectorLayout

_START = 0.1  # standard deviation of the initial weights
_USUAL_WEIGHTS = {"learned": 1.0, "neighbours": 1.5, "text": 1.0, "trend": 0.2}
_BLOCK_ITEMS = 2**14


class TafaRank(Blended, VectorModel):
    """A user's vector and an item's are each a row of parts. The blend's weights are on the item's."""

    Config = TafaRankConfig
    config: TafaRankConfig
    serving_keys = ("popularity", "new_items")

    def __init__(self, config: TafaRankConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        dim, worded = config.dim, sizes.words > 0
        self.drawn = config.drawn(sizes)
        self.free = RowTable(torch.randn(sizes.items, dim).mul_(_START), self.drawn > 0)
        self.inputs = (
            None if config.tied else RowTable(torch.randn(sizes.items, dim).mul_(_START), self.drawn > 0)
        )
        self.text, self.from_item_text, self.from_user_text = None, None, None
        if worded and (config.item_text or config.user_text):
            self.text = TextSpace(sizes, config.text_dim, sizes.sentence_dim * config.sentences)
            if config.item_text:
                self.from_item_text = nn.Parameter(torch.randn(self.text.dim, dim) * _START)
            if config.user_text:
                self.from_user_text = nn.Parameter(torch.zeros(self.text.dim, dim))
        self.lstm, self.fusion, self.from_lstm = None, None, None
        if worded and config.lstm:
            self.lstm = ReviewEncoder(sizes.words, sizes.vector_dim, config.lstm_dim, dim * config.fusion)
            self.fusion = LateFusion(self.lstm.dim, dim, dim, "released") if config.fusion else None
            self.from_lstm = nn.Linear(dim if config.fusion else self.lstm.dim, dim, bias=False)
            nn.init.zeros_(self.from_lstm.weight)
        self.nce_head = RowTable(torch.zeros(sizes.items, dim + 1), self.drawn > 0) if config.nce else None

        self.widths = self.vector_layout(config, sizes).widths
        self.parts = list(self.widths)
        self.blend = nn.Parameter(self.usual_blend(), False)

    @classmethod
    def reads_word_vectors(cls, config: TafaRankConfig) -> bool:
        return config.lstm

    @classmethod
    def vector_layout(cls, config: TafaRankConfig, sizes: Sizes) -> VectorLayout:
        matches_text = sizes.words and config.item_text and config.user_text
        widths = {
            "learned": config.dim,
            "neighbours": config.neighbours(sizes),
            "text": config.text_dim + sizes.sentence_dim * config.sentences if matches_text else 0,
            "trend": 1 if config.trend else 0,
            "popularity": 1,
        }
        return VectorLayout({part: width for part, width in widths.items() if width}, ("trend", "popularity"))

    @classmethod
    def task_class(cls) -> type:
        from dist_rec.models.tafa_rank.task import TafaRankTask

        return TafaRankTask

    @classmethod
    def wants_text(cls, config: TafaRankConfig) -> bool:
        return config.item_text

    @classmethod
    def idle_keys(cls, config: TafaRankConfig, sizes: Sizes) -> set[str]:
        idle = set() if config.lstm and sizes.words else {"lstm_dim", "fusion"}
        idle |= set() if sizes.disliked else {"disliked_input", "disliked_target"}
        return idle | (set() if sizes.words else {"text_dim", "item_text", "text_only", "user_text", "lstm"})

    def usual_blend(self) -> Tensor:
        return torch.tensor([_USUAL_WEIGHTS.get(part, self.config.popularity) for part in self.parts])

    def described_blend(self) -> dict[str, Any]:
        return dict(zip(self.parts, self.blend.tolist(), strict=True))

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

    @torch.no_grad()
    def measure(self, interactions: csr_array, total: Total) -> None:
        """Take what needs a pass over the users: `interactions` are this rank's."""
        if rank := self.widths.get("neighbours"):
            inputs, items = neighbour_tables(interactions, rank, total)
            self.statistics.keep(neighbour_inputs=inputs, neighbour_items=items)
        owners = total(np.bincount(interactions.indices, minlength=self.sizes.items).astype(np.float32))
        self.owned = owners / max(1, self.sizes.users)  # on the host, for the prefetch thread
        # An item that nobody has yet must start from its text alone, not from noise.
        self.free.weight[torch.from_numpy(owners == 0)] = 0

    @property
    def reads_text(self) -> bool:
        return self.from_user_text is not None or self.lstm is not None

    @property
    def reads_sentences(self) -> bool:
        return self.text is not None and len(self.text.centre) > 0

    def input_weights(self, users: Histories) -> np.ndarray:
        verdicts = np.where(users.liked, 1, self.config.disliked_input).astype(np.float32)
        return verdicts * relative_weights(users, self.sizes)

    def batch(
        self, users: Histories, rng: np.random.Generator | None, common: np.random.Generator | None = None
    ) -> RankBatch:
        """`common` draws the negatives, which cost the least to exchange if all ranks have the same."""
        visible, targets = (users, None) if rng is None else hide(users, self.config, self.sizes, rng)
        bags = None if self.from_user_text is None else Reviews.of(visible)
        sequences = None
        if self.lstm is not None:
            sequences = ReviewBatch.of(visible, self.sizes.typical_reviews, self.sizes.typical_words)
        weights = torch.from_numpy(self.input_weights(visible))
        batch = RankBatch(ItemBags.of(visible.items), weights, bags, sequences, targets)
        if rng is None:  # so that one user costs little in a large catalogue
            return narrowed(batch, np.unique(visible.items.values))
        if not self.drawn:
            return batch
        # An item is in the softmax if it is drawn, or if one of the batch's other users has it.
        rows = np.union1d(users.items.values, (common or rng).integers(self.sizes.items, size=self.drawn))
        undrawn = (1 - 1 / self.sizes.items) ** self.drawn
        chances = 1 - undrawn * (1 - self.owned[rows].clip(max=1).astype(float)) ** max(0, len(users) - 1)
        return narrowed(batch, rows)._replace(chances=torch.from_numpy(chances).float())

    def _table(self, rows: Tensor | slice) -> Tensor:
        free = self.free.rows(rows)
        if self.text is None or self.from_item_text is None:
            return free
        if self.training and self.config.text_only:
            free = free * (torch.rand(len(free), 1, device=free.device) >= self.config.text_only)
        return free + self.text.items[rows] @ self.from_item_text

    def _summed(self, batch: RankBatch, table: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each user's unit vector before the review encoder, and their reviews' sum in the text space."""
        summed, written = (
            _sum_rows(table if self.inputs is None else self.inputs.rows(batch.rows), batch),
            None,
        )
        if self.text is not None and self.from_user_text is not None and batch.bags is not None:
            written = self.text.of_users(batch.bags, len(summed))
            summed = summed + written @ self.from_user_text
        return unit(summed), written

    def attention(self, user: Histories) -> list[Attended]:
        if self.lstm is None:
            return []
        batch = self.batch(user, None)
        preference = self._summed(batch, self._table(batch.rows))[0] * self.config.dim**0.5
        return self.lstm.attention(user, self.sizes.typical_reviews, self.sizes.typical_words, preference)

    def _encode(self, batch: RankBatch, table: Tensor) -> tuple[Tensor, Tensor | None]:
        user, written = self._summed(batch, table)
        if self.lstm is None or self.from_lstm is None:
            return user, written
        preference = user * self.config.dim**0.5  # TAFA's layers expect entries of about 1
        read = self.lstm(batch.sequences, preference)
        if self.fusion is not None:
            read = self.fusion(read, preference, ReviewBatch.silent(batch.sequences, preference))
        return unit(user + self.from_lstm(read) / self.config.dim**0.5), written

    def forward(self, batch: RankBatch) -> Tensor:
        assert batch.targets is not None
        table, positives = self._table(batch.rows), batch.targets.positives
        user = self._encode(batch, table)[0]
        biases = self.config.popularity * self.statistics["popularity"][batch.rows]
        loss = ranking_loss(user / self.config.temperature, unit(table), biases, batch.targets, batch.chances)
        if self.nce_head is not None:
            predicted = F.pad(user, (0, 1), value=1.0) @ self.nce_head.rows(batch.rows).T
            wanted = self.statistics["nce"][batch.rows][positives.items]
            loss = loss + self.config.nce * nce_loss(predicted.float(), positives, wanted, batch.chances)
        return loss

    def queries(self, batch: RankBatch) -> Tensor:
        user, written = self._encode(batch, self._table(batch.rows))
        parts = [user / self.config.temperature]
        if "neighbours" in self.widths:
            parts.append(half_normalised(_sum_rows(self.statistics["neighbour_inputs"][batch.rows], batch)))
        if "text" in self.widths and written is not None:
            parts.append(unit(written))
        return F.pad(torch.cat(parts, dim=1), (0, 1 + self.config.trend), value=1.0)

    def item_matrix(self) -> Tensor:
        matrix = self.blend.new_empty(self.sizes.items, sum(self.widths.values()))
        for start in range(0, len(matrix), _BLOCK_ITEMS):
            rows = slice(start, start + _BLOCK_ITEMS)
            parts = [unit(self._table(rows))]
            if "neighbours" in self.widths:
                parts.append(self.statistics["neighbour_items"][rows])
            if "text" in self.widths and self.text is not None:
                parts.append(self.text.items[rows])
            if self.config.trend:
                parts.append(self.statistics["trend"][rows, None])
            matrix[rows] = self._weighted([*parts, self.statistics["popularity"][rows, None]])
        return matrix

    @property
    def embeds_new_items(self) -> bool:
        return self.from_item_text is not None

    def new_item_matrix(self, texts: ItemTexts) -> Tensor:
        """Rows for items that have text but no interaction. They get the median item's popularity."""
        if self.text is None or self.from_item_text is None:
            raise DistRecError("new_items= needs a model that read its items' reviews, and this one did not")
        written = self.text.of_items(texts)
        parts = {
            "learned": unit(written @ self.from_item_text),
            "neighbours": written.new_zeros(len(written), self.widths.get("neighbours", 0)),
            "text": written,
            "trend": written.new_zeros(len(written), 1),
            "popularity": self.statistics["popularity"].median().expand(len(written), 1),
        }
        return self._weighted([parts[name] for name in self.parts])

    def _weighted(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part * weight for part, weight in zip(parts, self.blend, strict=True)], dim=1)


def _sum_rows(table: Tensor, batch: RankBatch) -> Tensor:
    bags = batch.visible
    return F.embedding_bag(bags.items, table, bags.starts, mode="sum", per_sample_weights=batch.weights)
