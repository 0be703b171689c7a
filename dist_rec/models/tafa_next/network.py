"""`tafa_rank` assembled. docs/tafa_rank.md gives the formulas."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_rec.core.devices import moved_to
from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.item_texts import ItemTexts
from dist_rec.data.matrices import relative_weights
from dist_rec.data.prepared import Sizes
from dist_rec.data.views import TrainingData
from dist_rec.models.base import Blended, finite
from dist_rec.models.item_scoring import VectorModel
from dist_rec.models.tafa.fusion import LateFusion
from dist_rec.models.tafa_next.batch import Step, Users
from dist_rec.models.tafa_next.neighbours import half_normalised
from dist_rec.models.tafa_next.ranking_config import RankingConfig
from dist_rec.models.tafa_next.softmax import nce_loss, ranking_loss, unit
from dist_rec.models.tafa_next.text import Reviews, TextSpace
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.decoder import nce_targets
from dist_rec.nn.review_encoder import Attended, ReviewBatch, ReviewEncoder
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import LocalRows, OwnRows, Rows, RowTable, Table

START = 0.1  # standard deviation of the initial weights
_USUAL_WEIGHTS = {"learned": 1.0, "sequence": 1.0, "neighbours": 1.5, "text": 1.0, "trend": 0.2}


class RankingNetwork(Blended, VectorModel):
    """A user's vector and an item's are each a row of parts. The blend's weights are on the item's."""

    Config = RankingConfig
    config: RankingConfig
    scoring = "ranking"
    trains_on = True
    item_table_names: ClassVar[frozenset[str]] = frozenset(
        {"free.weight", "inputs.weight", "nce_head.weight", "text.items"}
        | {"statistics.neighbour_inputs", "statistics.neighbour_scales"}
    )
    measured_names: ClassVar[frozenset[str]] = frozenset({"text.items", "text.centre"})  # anew in an update

    def __init__(self, config: RankingConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        dim, worded = config.dim, sizes.words > 0
        self.partition = Partition(sizes.items)  # which rows of the item tables are here
        self.unowned = torch.zeros(0, dtype=torch.bool)  # in training, the items that nobody has
        self.temperature = config.temperature_for(sizes)
        self.free = RowTable(dim)
        self.inputs = None if config.tied else RowTable(dim)
        self.text = None
        self.from_item_text = None
        self.from_user_text = None
        if worded and (config.item_text or config.user_text):
            self.text = TextSpace(sizes, config.text_dim, sizes.sentence_dim * config.sentences)
            if config.item_text:
                self.from_item_text = nn.Parameter(torch.randn(self.text.dim, dim) * START)
            if config.user_text:
                self.from_user_text = nn.Parameter(torch.zeros(self.text.dim, dim))
        self.lstm = None
        self.fusion = None
        self.from_lstm = None
        if worded and config.lstm:
            self.lstm = ReviewEncoder(sizes.words, sizes.vector_dim, config.lstm_dim, dim * config.fusion)
            self.fusion = LateFusion(self.lstm.dim, dim, dim, "released") if config.fusion else None
            self.from_lstm = nn.Linear(dim if config.fusion else self.lstm.dim, dim, bias=False)
            nn.init.zeros_(self.from_lstm.weight)
        self.nce_head = RowTable(dim + 1) if config.nce else None

        self.widths = self.vector_layout(config, sizes).widths
        self.parts = list(self.widths)
        self.blend = nn.Parameter(self.usual_blend(), False)

    @classmethod
    def reads_word_vectors(cls, config: RankingConfig) -> bool:
        return config.lstm

    @classmethod
    def vector_layout(cls, config: RankingConfig, sizes: Sizes) -> VectorLayout:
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
    def wants_text(cls, config: RankingConfig) -> bool:
        return config.item_text

    @classmethod
    def idle_keys(cls, config: RankingConfig, sizes: Sizes) -> set[str]:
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

    def fill_tables(
        self, data: TrainingData, partition: Partition, sparse: bool, unowned: Tensor, seed: int
    ) -> None:
        """Start this rank's rows of the learned tables. `unowned` marks the items that nobody has."""
        self.partition = partition
        self.unowned = unowned

        def random_rows(table: int) -> Tensor:
            return partition.random_rows(self.config.dim, seed, table).mul_(START).to(self.device)

        # An item that nobody has yet must start from its text alone, not from noise.
        self.free.fill(random_rows(1).masked_fill_(unowned[partition.own, None], 0), sparse)
        if self.inputs is not None:
            self.inputs.fill(random_rows(2), sparse)
        if self.nce_head is not None:
            self.nce_head.fill(self.blend.new_zeros(partition.own_count, self.config.dim + 1), sparse)

    def settled_config(self) -> RankingConfig:
        config = replace(
            self.config, temperature=self.temperature, neighbour_dim=self.widths.get("neighbours", 0)
        )
        return config if self.sizes.words else replace(config, item_text=False, user_text=False, lstm=False)

    @torch.no_grad()
    def take_weights(self, earlier: Self) -> None:
        """A new word or event keeps its initial row. An item that is new, or has no rows, starts at 0."""
        theirs = dict(earlier.named_parameters())
        for name, weight in self.named_parameters():
            if name in self.measured_names:
                continue
            rows = min(len(weight), len(theirs[name]))
            weight[:rows] = theirs[name][:rows]
            if name in self.item_table_names:
                weight[rows:] = 0
                weight.masked_fill_(self.unowned[:, None].to(weight.device), 0)
        if self.text is not None:
            self.text.has_axes = True

    def item_tables(self) -> dict[str, Tensor]:
        """Those of `tensors` that have a row for each of this rank's items."""
        return {name: value for name, value in self.tensors().items() if name in self.item_table_names}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self.named_parameters():
            if name in self.item_table_names:
                weight.data = torch.empty_like(tensors[name])
        super().restore(tensors)

    @property
    def uses_every_weight(self) -> bool:
        return self.lstm is None

    @property
    def reads_text(self) -> bool:
        return self.from_user_text is not None or self.lstm is not None

    @property
    def reads_sentences(self) -> bool:
        return self.text is not None and len(self.text.centre) > 0

    def input_weights(self, users: Histories) -> np.ndarray:
        return self._row_weights(users, self.config.disliked_input)

    def target_weights(self, users: Histories) -> np.ndarray:
        return self._row_weights(users, self.config.disliked_target)

    def _row_weights(self, users: Histories, disliked: float) -> np.ndarray:
        return np.where(users.liked, 1, disliked).astype(np.float32) * relative_weights(users, self.sizes)

    @property
    def detail_count(self) -> int:
        """The further numbers that a batch holds of each row."""
        return 0

    def row_details(self, users: Histories) -> np.ndarray:
        return np.zeros((len(users.liked), 0), np.float32)

    def batch(self, users: Histories, rng: np.random.Generator | None) -> Users:
        """For `queries`. It names only the users' items, so one user costs little in a large catalogue."""
        numbers, places = np.unique(users.items.values, return_inverse=True)
        sequences = None
        if self.lstm is not None:
            sequences = ReviewBatch.of(users, self.sizes.typical_reviews, self.sizes.typical_words)
        return Users(
            rows=LocalRows(torch.from_numpy(numbers).long()),
            entries=ItemBags.of(users.items.with_values(places)),
            weights=torch.from_numpy(self.input_weights(users)),
            sequences=sequences,
            reviews=None if self.from_user_text is None else Reviews.of(users),
            details=torch.from_numpy(self.row_details(users)) if self.detail_count else None,
        )

    def _tables(self) -> dict[str, Table]:
        tables: dict[str, Table] = {"free": self.free}
        if self.inputs is not None:
            tables["inputs"] = self.inputs
        if self.text is not None and self.from_item_text is not None:
            tables["text"] = self.text.items
        return tables

    def _read(self, rows: Rows, with_nce: bool = False, with_neighbours: bool = False) -> dict[str, Tensor]:
        """All that is needed of some items, in one exchange."""
        tables = self._tables()
        if with_nce and self.nce_head is not None:
            tables["nce"] = self.nce_head
        if with_neighbours and "neighbours" in self.widths:
            tables["neighbours"] = self.statistics["neighbour_inputs"]
        found = rows.read(tables)
        return found | self._item_vectors(found, rows.numbers)

    def _item_vectors(self, rows: Mapping[str, Tensor], numbers: Tensor | slice) -> dict[str, Tensor]:
        """`items` adds their text to their free vector."""
        items = rows["free"]
        if self.from_item_text is not None:
            if self.training and self.config.text_only:
                items = items * (torch.rand(len(items), 1, device=items.device) >= self.config.text_only)
            items = items + rows["text"] @ self.from_item_text
        return {"items": items}

    def _summed(self, users: Users, rows: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Each user's unit vector before the review encoder, and their reviews' sum in the text space."""
        summed = _sum_rows(rows.get("inputs", rows["items"]), users)
        written = users.written
        if self.text is not None and users.reviews is not None:
            vectors = self.text.of_reviews(users.reviews)
            written = vectors.new_zeros(len(summed), self.text.dim).index_add_(
                0, users.entries.users, vectors
            )
        if written is not None and self.from_user_text is not None:
            summed = summed + written @ self.from_user_text
        return unit(summed), written

    @torch.no_grad()
    def continued_vectors(self, stored: np.ndarray, before: Histories, after: Histories) -> np.ndarray:
        """It is exact, since the stored vector tells the sum of the user's reviews in the text space.

        The `text` part is that sum's direction. Its length is the one that gives the `learned` part.
        """
        if (
            "text" not in self.widths
            or self.lstm is not None
            or self.text is None
            or self.from_user_text is None
        ):
            return super().continued_vectors(stored, before, after)
        layout, vector = self.vector_layout(self.config, self.sizes), torch.from_numpy(stored).to(self.device)
        learned, direction = unit(vector[:, layout.columns("learned")]), vector[:, layout.columns("text")]
        old, new = (moved_to(self.device, self.batch(rows, None)) for rows in (before, after))
        rows = self._read(old.rows)
        of_items, of_text = (
            part - (part * learned).sum() * learned  # what lies across the learned part must cancel out
            for part in (_sum_rows(rows.get("inputs", rows["items"]), old), direction @ self.from_user_text)
        )
        length = (-(of_items * of_text).sum() / of_text.square().sum().clamp(min=1e-12)).clamp(
            0, len(before.liked)
        )
        assert new.reviews is not None
        written = length * direction + self.text.of_reviews(new.reviews).sum(0, keepdim=True)
        return finite(self.queries(new._replace(reviews=None, written=written))).cpu().numpy()

    def attention(self, user: Histories) -> list[Attended]:
        if self.lstm is None:
            return []
        batch = self.batch(user, None)
        preference = self._summed(batch, self._read(batch.rows))[0] * self.config.dim**0.5
        return self.lstm.attention(user, self.sizes.typical_reviews, self.sizes.typical_words, preference)

    def _encode(self, users: Users, rows: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        user, written = self._summed(users, rows)
        if self.lstm is None or self.from_lstm is None:
            return user, written
        preference = user * self.config.dim**0.5  # TAFA's layers expect entries of about 1
        read = self.lstm(users.sequences, preference)
        if self.fusion is not None:
            read = self.fusion(read, preference, ReviewBatch.silent(users.sequences, preference))
        return unit(user + self.from_lstm(read) / self.config.dim**0.5), written

    def forward(self, batch: Step) -> Tensor:
        numbers = batch.users.rows.numbers
        rows = self._read(batch.users.rows, with_nce=True)
        return self._loss(batch, rows, self.config.popularity * self.statistics["popularity"][numbers])

    def _loss(self, batch: Step, rows: Mapping[str, Tensor], biases: Tensor) -> Tensor:
        user = self._encode(batch.users, rows)[0]
        loss = ranking_loss(user / self.temperature, unit(rows["items"]), biases, batch)
        if self.nce_head is not None:
            wanted = self.statistics["nce"][batch.users.rows.numbers]
            loss = loss + self.config.nce * nce_loss(
                F.pad(user, (0, 1), value=1.0), rows["nce"], wanted, batch
            )
        return loss

    def queries(self, batch: Users) -> Tensor:
        parts = self._user_parts(batch, self._read(batch.rows, with_neighbours=True))
        tastes = torch.cat([parts[name] for name in self.parts if name in parts], dim=1)
        return F.pad(tastes, (0, 1 + self.config.trend), value=1.0)

    def _user_parts(self, batch: Users, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        user, written = self._encode(batch, rows)
        parts = {"learned": user / self.temperature}
        if "neighbours" in self.widths:
            parts["neighbours"] = half_normalised(_sum_rows(rows["neighbours"], batch))
        if "text" in self.widths and written is not None:
            parts["text"] = unit(written)
        return parts

    def item_matrix(self) -> Tensor:
        return self.item_block(slice(0, self.partition.own_count))

    def item_block(self, block: slice) -> Tensor:
        """The vectors of some of this rank's items, which are numbered from 0."""
        rows = self._read(OwnRows(block, self.partition), with_neighbours=True)
        parts = self._item_parts(rows, block)
        return self._weighted([parts[name] for name in self.parts])

    def _item_parts(self, rows: Mapping[str, Tensor], block: slice) -> dict[str, Tensor]:
        parts = {"learned": unit(rows["items"])}
        if "neighbours" in self.widths:
            parts["neighbours"] = self._neighbour_vectors(rows["neighbours"], block)
        if "text" in self.widths:
            parts["text"] = rows["text"]
        for bias in ("trend", "popularity") if self.config.trend else ("popularity",):
            parts[bias] = self.statistics[bias][self.partition.own][block, None]
        return parts

    def _neighbour_vectors(self, inputs: Tensor, block: slice) -> Tensor:
        if hasattr(self.statistics, "neighbour_items"):  # format 1 stored them
            return self.statistics["neighbour_items"][block]
        return (inputs * self.statistics["neighbour_filter"]).mul_(self.statistics["neighbour_scales"][block])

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
        weights = [
            weight.expand(width) for weight, width in zip(self.blend, self.widths.values(), strict=True)
        ]
        return torch.cat(parts, dim=1).mul_(torch.cat(weights))


def _sum_rows(table: Tensor, users: Users) -> Tensor:
    entries = users.entries
    return F.embedding_bag(entries.items, table, entries.starts, mode="sum", per_sample_weights=users.weights)
