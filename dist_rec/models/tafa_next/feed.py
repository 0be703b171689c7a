"""Training steps, made on the device from rows that lie there: dealing, hiding, negatives and renumbering."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.core.devices import copy_to_device, moved_to, seeded
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.batch import Step, Users
from dist_rec.models.tafa_next.counted_data import CountedData
from dist_rec.models.tafa_next.negatives import STRIDE, NegativeSampler
from dist_rec.models.tafa_next.network import TwoTowerNetwork
from dist_rec.models.tafa_next.sequence import DETAILS, row_details
from dist_rec.models.tafa_next.step_batches import Dealer
from dist_rec.models.tafa_next.text import Reviews
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.review_encoder import ReviewBatch
from dist_rec.nn.softmax import Negatives
from dist_rec.parallel.tables import LocalRows, Rows, SampledRows
from dist_rec.storage.shards import regrouped

_HIDDEN_SPREAD = 0.8  # users' hidden shares vary, so that training sees histories of many lengths
_COPIED_USERS = 2**14
_CAPACITY_STEPS = 16  # a sharded step's capacity is rounded up, so that most epochs have the same


class Block(NamedTuple):
    """The rows of some users. A padding row is appended."""

    dealer: Dealer
    items: Tensor
    input_weights: Tensor
    target_weights: Tensor  # in the set of a user's items
    next_weights: Tensor  # as the target of the basket before
    liked: Tensor
    baskets: Tensor | None  # each row's number, unless every row is a basket
    details: Tensor | None
    review_vectors: Tensor | None  # in half precision
    histories: Histories | None  # on the host, for the review encoder, whose packing needs lengths there


def bytes_of_a_row(model: TwoTowerNetwork) -> int:
    """Return what a row takes in a `Block`."""
    projection = model.from_user_text
    details = 0 if model.sequence is None else DETAILS
    return 24 + 4 * details + (0 if projection is None else 2 * len(projection))


class Feed:
    def __init__(self, model: TwoTowerNetwork, data: TrainingData, drawn: int) -> None:
        """`drawn` is the number of negatives, or 0 for the whole catalogue."""
        self.model = model
        self.data = CountedData.viewing(data, model.feature_spec)
        self.sampler = NegativeSampler(data.item_weights(), drawn, model.device) if drawn else None
        self.row_sampler = None  # for the transformer, beside a softmax over the whole catalogue
        if not drawn and (for_rows := model.config.drawn_for_rows(data.sizes)):
            self.row_sampler = NegativeSampler(data.item_weights(), for_rows, model.device)

    @torch.no_grad()
    def load(self, tables: Iterable[pa.Table], steps: int) -> Block:
        model = self.model
        device = model.device
        text = model.text if model.from_user_text is not None else None
        lengths = [np.zeros(0, np.int64)]
        baskets = [np.zeros(0, np.int64)]
        kept = []
        columns: list[list[Tensor]] = []
        vectors: list[Tensor] = []
        details: list[Tensor] = []
        for table in regrouped(tables, _COPIED_USERS):
            users = self.data.histories(table)
            lengths.append(users.items.lengths)
            opens_basket = users.items.opens(users.baskets)
            baskets.append(users.items.where(opens_basket).lengths)
            in_set = [model.set_weights(users, kind) for kind in (model.input_weights, model.target_weights)]
            arrays = users.items.values, *in_set, model.target_weights(users), users.liked, opens_basket
            columns.append(copy_to_device(device, *arrays))
            if model.sequence is not None:
                details += copy_to_device(device, row_details(users, model.rating_scale, model.sizes))
            if text is not None:
                vectors.append(text.of_reviews(moved_to(device, Reviews.of(users))).half())
            if model.lstm is not None:
                kept.append(table)
        types = torch.int32, torch.float32, torch.float32, torch.float32, torch.int32, torch.int32
        columns.append([torch.zeros(1, dtype=dtype, device=device) for dtype in types])
        items, inputs, targets, next_weights, liked, opens = map(torch.cat, zip(*columns, strict=True))
        row_counts = np.concatenate(lengths)
        basket_counts = np.concatenate(baskets)
        has_baskets = model.sequence is not None and basket_counts.sum() < row_counts.sum()
        return Block(
            dealer=Dealer(row_counts, steps, device, basket_counts if has_baskets else None),
            items=items,
            input_weights=inputs,
            target_weights=targets,
            next_weights=next_weights,
            liked=liked.bool(),
            baskets=opens.cumsum(0, dtype=torch.int32) if has_baskets else None,
            details=None if model.sequence is None else torch.cat([*details, inputs.new_zeros(1, DETAILS)]),
            review_vectors=None
            if text is None
            else torch.cat([*vectors, text.words.new_zeros(1, text.dim).half()]),
            histories=self.data.histories(pa.concat_tables(kept)) if kept else None,
        )

    def steps(
        self, block: Block, own: Sequence[int], common: Sequence[int], start: int = 0
    ) -> Iterator[Step]:
        """The block's steps from `start` on. The `common` seeds are the same on all ranks."""
        device = self.model.device
        generator = torch.Generator(device)
        dealt = block.dealer.deal(seeded(generator, *own, 0))
        offsets = torch.randint(STRIDE, (len(dealt),), generator=seeded(generator, *common), device=device)
        capacity = self._capacity(block, dealt)
        for step in range(start, len(dealt)):
            yield self._step(block, dealt[step], offsets[step], capacity, seeded(generator, *own, step + 1))

    def _capacity(self, block: Block, dealt: Tensor) -> int:
        """How many distinct items of one owner a step can name. Ranks must agree on it, which syncs once."""
        partition = self.model.partition
        if self.sampler is None:
            return 0
        if partition.ranks == 1:
            return min(partition.rows, len(block.dealer.slots) + self.sampler.count)
        pairs = (block.dealer.step_of_each_row(dealt) * partition.rows + block.items[:-1]).unique()
        cells = pairs // partition.rows * partition.ranks + partition.owners(pairs % partition.rows)
        most = partition.largest(torch.bincount(cells, minlength=1).amax(0, keepdim=True))
        needed = int(most) + self.sampler.most_of_one_owner(partition)
        unit = max(1, 2 ** needed.bit_length() // _CAPACITY_STEPS)
        return min(-(-needed // unit) * unit, -(-partition.rows // partition.ranks))

    def _step(
        self, block: Block, users: Tensor, offset: Tensor, capacity: int, generator: torch.Generator
    ) -> Step:
        slots = block.dealer.slots
        starts = block.dealer.slot_starts
        entries, real = block.dealer.rows_of(users, generator)
        visible, wanted = self._hide(real, slots, len(users), generator)
        targets = block.target_weights[entries] * wanted
        items = block.items[entries].long()
        rows: Rows = LocalRows(slice(None))
        negatives = None
        if self.sampler is not None:
            drawn = self.sampler.draw(offset)
            # Padding names an item that is in the step anyway.
            rows = SampledRows(
                torch.cat([torch.where(real, items, drawn[0]), drawn]), self.model.partition, capacity
            )
            items, places = rows.places.split([len(items), len(drawn)])
            negatives = Negatives(places, self.sampler.chances[drawn])
        row_negatives = negatives
        if self.row_sampler is not None:
            drawn = self.row_sampler.draw(offset)
            row_negatives = Negatives(drawn, self.row_sampler.chances[drawn])
        written = None
        if block.review_vectors is not None:
            written = F.embedding_bag(
                entries, block.review_vectors, starts, mode="sum", per_sample_weights=visible.half()
            ).float()
        inputs = Users(
            rows=rows,
            entries=ItemBags(slots, items, starts),
            weights=block.input_weights[entries] * visible,
            sequences=self._sequences(block, entries, visible),
            written=written,
            details=None if block.details is None else block.details[entries] * real[:, None],
            baskets=None if block.baskets is None else block.dealer.baskets_of(block.baskets[entries], real),
        )
        return Step(
            inputs,
            targets,
            visible | (targets > 0),
            block.liked[entries] & real,
            real[starts],
            negatives,
            block.next_weights[entries],
            row_negatives,
        )

    def _hide(
        self, real: Tensor, slots: Tensor, users: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Which entries are visible, and which are to be found. A user with none visible has none to find."""
        mean = self.model.config.hidden
        if not mean:
            return real, real
        spread = _HIDDEN_SPREAD * min(mean, 1 - mean)
        shares = torch.empty(users, device=real.device).uniform_(
            mean - spread, mean + spread, generator=generator
        )
        hidden = torch.rand(len(real), generator=generator, device=real.device) < shares[slots]
        visible = real & ~hidden
        shown = torch.zeros_like(shares).index_add_(0, slots, visible.float())
        return visible, real & hidden & (shown[slots] > 0)

    def _sequences(self, block: Block, entries: Tensor, visible: Tensor) -> ReviewBatch | None:
        """The visible reviews, for `model.lstm=true`. This alone needs the host, and so a sync."""
        if block.histories is None:
            return None
        dealer = block.dealer
        sizes = self.model.sizes
        rows, slots = torch.stack([entries, dealer.slots])[:, visible].cpu().numpy()
        lists = Ragged.from_lengths(rows, np.bincount(slots, minlength=len(dealer.slot_starts)))
        users = replace(block.histories, numbers=np.zeros(1, np.int32)).rearranged(lists)
        return moved_to(self.model.device, ReviewBatch.of(users, sizes.typical_reviews, sizes.typical_words))
