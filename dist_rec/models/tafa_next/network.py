"""The first stage: a user's vector, an item's, and their loss. docs/tafa_rank.md gives the formulas."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor, nn

from dist_rec.data.interactions.histories import Histories
from dist_rec.data.prepared import Sizes
from dist_rec.models.base import Blended, finite
from dist_rec.models.item_scoring import VectorModel, without_each, without_texts
from dist_rec.models.tafa.fusion import LateFusion
from dist_rec.models.tafa_next.batch import Baskets, Step, Users
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.feature_spec import FeatureSpec
from dist_rec.models.tafa_next.neighbours import half_normalised
from dist_rec.models.tafa_next.rows import (
    RatingScale,
    RowWeights,
    as_read,
    distinct_copies,
    latest_rows,
    once_per_item,
)
from dist_rec.models.tafa_next.sequence import SequenceEncoder, row_details
from dist_rec.models.tafa_next.softmax import nce_loss, next_basket_loss, ranking_loss, unit
from dist_rec.models.tafa_next.text import Reviews, TextSpace
from dist_rec.models.vectors import VectorLayout
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.review_encoder import ReviewBatch, ReviewEncoder
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import LocalRows, OwnRows, Rows, RowTable, Table

INITIAL_STD = 0.1
_USUAL_WEIGHTS = {"learned": 1.0, "sequence": 1.0, "neighbours": 1.5, "text": 1.0, "trend": 0.2}


class TwoTowerNetwork(Blended, VectorModel):
    """A user's vector and an item's are each a row of parts. The blend's weights are on the item's."""

    config: TafaNextConfig

    def __init__(self, config: TafaNextConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        dim = config.dim
        self.partition = Partition(sizes.items)  # which rows of the item tables are here
        self.temperature = config.temperature_for(sizes)
        self.widths = self.vector_layout(config, sizes).widths
        self.feature_spec = FeatureSpec.of(config, sizes)
        self.parts = list(self.widths)
        self.free = RowTable(dim)
        self.inputs = None if config.tied else RowTable(dim)
        self.text = None
        self.from_item_text = None
        self.from_user_text = None
        if sizes.words and (config.item_text or config.user_text):
            self.text = TextSpace(sizes, config.text_dim, config.sentence_width(sizes))
            if config.item_text:
                self.from_item_text = nn.Parameter(torch.randn(self.text.dim, dim) * INITIAL_STD)
            if config.user_text:
                self.from_user_text = nn.Parameter(torch.zeros(self.text.dim, dim))
        self.lstm = None
        self.fusion = None
        self.from_lstm = None
        if sizes.words and config.lstm:
            self.lstm = ReviewEncoder(
                sizes.words, sizes.vector_dim, config.lstm_dim, dim if config.fusion else 0
            )
            self.fusion = LateFusion(self.lstm.dim, dim, dim, "released") if config.fusion else None
            self.from_lstm = nn.Linear(dim if config.fusion else self.lstm.dim, dim, bias=False)
            nn.init.zeros_(self.from_lstm.weight)
        self.nce_head = RowTable(dim + 1) if config.nce else None
        self.blend = nn.Parameter(self.usual_blend(), False)
        self.sequence = None
        self.in_sequence = None
        width = config.sequence_width(sizes)
        if width:
            self.sequence = SequenceEncoder(width, config.window, sizes.events, config.dropout_for(sizes))
            self.in_sequence = RowTable(width)
        self.catalogue_vectors = None
        self.from_catalogue = None
        if config.reads_catalogue(sizes) and config.catalogue_dim:
            # A frozen parameter, not a statistic, since learned weights depend on its very axes.
            self.catalogue_vectors = nn.Parameter(torch.zeros(0, config.catalogue_dim), False)
            self.from_catalogue = nn.Parameter(torch.randn(config.catalogue_dim, dim + width) * INITIAL_STD)

    @classmethod
    def vector_layout(cls, config: TafaNextConfig, sizes: Sizes) -> VectorLayout:
        matches_text = sizes.words and config.item_text and config.user_text
        widths = {
            "learned": config.dim,
            "sequence": config.sequence_width(sizes),
            "neighbours": config.neighbours(sizes),
            "text": config.text_dim + config.sentence_width(sizes) if matches_text else 0,
            "trend": 1 if config.trend else 0,
            "popularity": 1,
        }
        return VectorLayout({part: width for part, width in widths.items() if width}, ("trend", "popularity"))

    def usual_blend(self) -> Tensor:
        return torch.tensor([_USUAL_WEIGHTS.get(part, self.config.popularity) for part in self.parts])

    def described_blend(self) -> dict[str, Any]:
        return dict(zip(self.parts, self.blend.tolist(), strict=True))

    @property
    def rating_scale(self) -> RatingScale | None:
        return RatingScale(*self.statistics.on_host("rating_scale").tolist()) if self.config.ratings else None

    @property
    def input_weights(self) -> RowWeights:
        return RowWeights(self.sizes.mean_weight, self.config.disliked_input, self.rating_scale)

    @property
    def target_weights(self) -> RowWeights:
        return RowWeights(self.sizes.mean_weight, self.config.disliked_target)

    def set_weights(self, users: Histories, weights: RowWeights) -> np.ndarray:
        """Return the rows' weights in the set of a user's items, which holds each item once."""
        return once_per_item(users, weights(users)) if self.feature_spec.repeats else weights(users)

    def batch(self, users: Histories, rng: np.random.Generator | None) -> Users:
        """It names only the users' items, so that one user costs little in a large catalogue."""
        users = as_read(users, self.feature_spec)
        numbers, places = np.unique(users.items.values, return_inverse=True)
        sequences = None
        if self.lstm is not None:
            sequences = ReviewBatch.of(users, self.sizes.typical_reviews, self.sizes.typical_words)
        details = None
        baskets = None
        if self.sequence is not None:
            details = torch.from_numpy(row_details(users, self.rating_scale, self.sizes))
            opens_basket = users.items.opens(users.baskets)
            baskets = None if opens_basket.all() else Baskets.of(users.items, opens_basket)
        return Users(
            rows=LocalRows(torch.from_numpy(numbers).long()),
            entries=ItemBags.of(users.items.with_values(places)),
            weights=torch.from_numpy(self.set_weights(users, self.input_weights)),
            sequences=sequences,
            reviews=None if self.from_user_text is None else Reviews.of(users),
            details=details,
            baskets=baskets,
        )

    def _read(self, rows: Rows, with_nce: bool = False, with_neighbours: bool = False) -> dict[str, Tensor]:
        """Return all that is needed of some items, in one exchange."""
        tables: dict[str, Table | None] = {
            "free": self.free,
            "inputs": self.inputs,
            "text": self.text.items if self.text is not None and self.from_item_text is not None else None,
            "sequence": self.in_sequence,
            "catalogue": self.catalogue_vectors,
            "nce": self.nce_head if with_nce else None,
        }
        if with_neighbours and "neighbours" in self.widths:
            tables["neighbours"] = self.statistics["neighbour_inputs"]
        found = rows.read({name: table for name, table in tables.items() if table is not None})
        return found | self._item_vectors(found, rows.numbers)

    def _item_vectors(self, rows: Mapping[str, Tensor], numbers: Tensor | slice) -> dict[str, Tensor]:
        """Add content to the free vectors. Cold items have content alone, as do some others in training."""
        if self.from_catalogue is None and self.from_item_text is None:
            return {"items": rows["free"]}
        vectors = {"items": rows["free"]}
        if self.from_catalogue is not None and self.sequence is not None:
            vectors["sequence"] = rows["sequence"]
        masks = [self.statistics["has_rows"][numbers, None]] if self.config.scores_cold_items else []
        if self.training and self.config.text_only:
            masks.append(torch.rand(len(rows["free"]), 1, device=self.device) >= self.config.text_only)
        if masks:
            is_kept = reduce(torch.logical_and, masks)
            vectors = {name: free * is_kept for name, free in vectors.items()}
        if self.from_item_text is not None:
            vectors["items"] = vectors["items"] + rows["text"] @ self.from_item_text
        if self.from_catalogue is not None:
            projected = rows["catalogue"] @ self.from_catalogue
            vectors["items"] = vectors["items"] + projected[:, : self.config.dim]
            if self.sequence is not None:
                vectors["sequence"] = vectors["sequence"] + projected[:, self.config.dim :]
        return vectors

    def _summed(self, users: Users, rows: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Return each user's unit vector before the review encoder, and the sum of their reviews."""
        summed = users.sum_rows(rows.get("inputs", rows["items"]))
        written = users.written
        if self.text is not None and users.reviews is not None:
            written = users.sum_entries(self.text.of_reviews(users.reviews))
        if written is not None and self.from_user_text is not None:
            summed = summed + written @ self.from_user_text
        return unit(summed), written

    def _encode(self, users: Users, rows: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        user, written = self._summed(users, rows)
        if self.lstm is None or self.from_lstm is None:
            return user, written
        preference = user * self.config.dim**0.5  # TAFA's layers expect entries of about 1
        read = self.lstm(users.sequences, preference)
        if self.fusion is not None:
            read = self.fusion(read, preference, ReviewBatch.silent(users.sequences, preference))
        return unit(user + self.from_lstm(read) / self.config.dim**0.5), written

    def _states(self, users: Users, items: Tensor, only_latest: bool = False) -> Tensor:
        """Return the transformer's state after each basket, or after each user's last."""
        assert self.sequence is not None and users.details is not None
        read = items.index_select(0, users.entries.items), users.entries.users, users.details
        if only_latest:
            states = self.sequence.latest(*read, users.entries.starts, users.baskets)
        else:
            states = self.sequence(*read, users.baskets)
        return unit(states) / self.config.sequence_temperature_for(self.sizes)

    def forward(self, batch: Step) -> Tensor:
        numbers = batch.users.rows.numbers
        rows = self._read(batch.users.rows, with_nce=True)
        biases = self.config.popularity * self.statistics["popularity"][numbers]
        user = self._encode(batch.users, rows)[0]
        loss = ranking_loss(user / self.temperature, unit(rows["items"]), biases, batch)
        if self.nce_head is not None:
            padded = F.pad(user, (0, 1), value=1.0)
            loss = loss + self.config.nce * nce_loss(
                padded, rows["nce"], self.statistics["nce"][numbers], batch
            )
        if self.sequence is not None:
            items = unit(rows["sequence"])
            states = self._states(batch.users, items)
            loss = loss + next_basket_loss(states, items, biases, batch)
        return loss

    def queries(self, batch: Users) -> Tensor:
        rows = self._read(batch.rows, with_neighbours=True)
        user, written = self._encode(batch, rows)
        parts = [user / self.temperature]
        if "sequence" in self.widths:
            parts.append(self._states(batch, unit(rows["sequence"]), only_latest=True))
        if "neighbours" in self.widths:
            parts.append(half_normalised(batch.sum_rows(rows["neighbours"])))
        if "text" in self.widths and written is not None:
            parts.append(unit(written))
        return F.pad(torch.cat(parts, dim=1), (0, 2 if self.config.trend else 1), value=1.0)

    @torch.inference_mode()
    def vectors_without(self, user: Histories, rows: np.ndarray) -> np.ndarray:
        """The transformer reads only the latest rows, and the other parts are sums, which lose one term."""
        if self.lstm is not None or self.device.type != "cpu":
            return super().vectors_without(user, rows)
        lacking = user.items.values[rows]
        short = without_texts(user, self.sizes)
        short = short.where(latest_rows(user, self.feature_spec, self.config.window + 1))
        distinct, copies = distinct_copies(short, lacking)
        vectors = np.concatenate(list(map(self.user_vectors, without_each(short, distinct))))[copies]

        batch = self.batch(user, None)
        tables = self._read(batch.rows, with_neighbours=True)
        items = batch.entries.items
        numbers = np.unique(user.items.values)
        places = torch.from_numpy(np.append(-1, numbers.searchsorted(lacking)))

        def sums(terms: Tensor) -> Tensor:
            """A heavy term must not round the others away."""
            of_items = torch.zeros(len(numbers) + 1, terms.shape[1], dtype=torch.float64)
            of_items.index_add_(0, items, terms.double())
            return (of_items.sum(0) - of_items[places]).float()

        parts = {}
        summed = sums(tables.get("inputs", tables["items"])[items] * batch.weights[:, None])
        if self.text is not None and batch.reviews is not None and self.from_user_text is not None:
            written = sums(self.text.of_reviews(batch.reviews))
            summed += written @ self.from_user_text
            parts["text"] = unit(written)
        parts["learned"] = unit(summed) / self.temperature
        if "neighbours" in self.widths:
            parts["neighbours"] = half_normalised(sums(tables["neighbours"][items] * batch.weights[:, None]))
        layout = self.vector_layout(self.config, self.sizes)
        for part in parts.keys() & self.widths.keys():
            vectors[:, layout.columns(part)] = finite(parts[part]).numpy()
        return vectors

    def item_matrix(self) -> Tensor:
        return self.item_block(slice(0, self.partition.own_count))

    def item_block(self, block: slice) -> Tensor:
        """Return the vectors of some of this rank's items, which are numbered from 0."""
        rows = self._read(OwnRows(block, self.partition), with_neighbours=True)
        parts = {"learned": unit(rows["items"])}
        if "sequence" in self.widths:
            parts["sequence"] = unit(rows["sequence"])
        if "neighbours" in self.widths:
            filtered = rows["neighbours"] * self.statistics["neighbour_filter"]
            parts["neighbours"] = filtered.mul_(self.statistics["neighbour_scales"][block])
        if "text" in self.widths:
            parts["text"] = rows["text"]
        for bias in ("trend", "popularity") if self.config.trend else ("popularity",):
            parts[bias] = self.statistics[bias][self.partition.own][block, None]
        return self._blended(parts)

    @property
    def embeds_new_items(self) -> bool:
        return self.from_item_text is not None and not self.config.scores_cold_items

    def new_item_matrix(self, word_counts: csr_array, sentences: np.ndarray | None) -> Tensor:
        """Return rows for items that have text but no interaction. They get the median item's popularity."""
        assert self.text is not None and self.from_item_text is not None
        written = self.text.of_items(word_counts, sentences)
        parts = {part: written.new_zeros(len(written), width) for part, width in self.widths.items()}
        parts["learned"] = unit(written @ self.from_item_text)
        parts["text"] = written
        parts["popularity"] += self.statistics["popularity"].median()
        return self._blended(parts)

    def _blended(self, parts: Mapping[str, Tensor]) -> Tensor:
        weights = [
            weight.expand(width) for weight, width in zip(self.blend, self.widths.values(), strict=True)
        ]
        return torch.cat([parts[name] for name in self.parts], dim=1).mul_(torch.cat(weights))
