"""What is measured before training: the closed-form score, the text space and the catalogue's vectors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.core.devices import copy_to_device, moved_to
from dist_rec.core.ragged import offsets_of
from dist_rec.core.threads import ahead
from dist_rec.data.catalogue.similarity import joined_features, learned_features
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.neighbours import Neighbours, fit_neighbours
from dist_rec.models.tafa_next.softmax import unit
from dist_rec.models.tafa_next.text import Reviews, TextSpace
from dist_rec.nn.spectrum import SparseRows, leading_axes
from dist_rec.parallel.partition import Partition
from dist_rec.storage.shards import Share, read_pieces

_TEXT_BLOCK_CELLS = 2**24  # words, about


@dataclass(frozen=True)
class ItemTables:
    """It hands a model the tables that the ranks have worked out, each for its own items.

    `sparse` tables stay sharded, with their statistics in half precision. Others are joined on every rank.
    """

    model: TafaNext
    measured_rows: Partition
    sparse: bool

    def _kept(self, table: Tensor, in_half: bool = True) -> Tensor:
        if self.sparse:
            return (table.bfloat16() if in_half else table).contiguous()
        return self.measured_rows.joined(table.float().contiguous())

    def keep_neighbours(self, neighbours: Neighbours) -> None:
        kept = neighbours._replace(
            inputs=self._kept(neighbours.inputs), scales=self._kept(neighbours.scales, in_half=False)
        )
        self.model.statistics.keep(**{f"neighbour_{name}": value for name, value in kept._asdict().items()})

    def keep_text(self, vectors: Tensor) -> None:
        assert self.model.text is not None
        self.model.text.items = nn.Parameter(self._kept(vectors), False)

    def fill(self, is_cold: Tensor, seed: int) -> None:
        """Start the learned tables, which settles the rows that the model holds."""
        held = self.measured_rows if self.sparse else Partition(self.measured_rows.rows)
        self.model.fill_tables(held, self.sparse, is_cold, seed)

    def keep_catalogue(self, vectors: Tensor) -> None:
        """These are of all the rows that the model holds."""
        assert self.model.catalogue_vectors is not None
        self.model.catalogue_vectors.data = vectors.bfloat16() if self.sparse else vectors.float()


@torch.no_grad()
def measure(tables: ItemTables, data: TrainingData, users: Share, seed: int) -> None:
    """Give the model its item tables, but for the catalogue's. Each rank reads its own `users`.

    The largest temporaries come first, while the other tables take no memory.
    """
    model = tables.model
    partition = tables.measured_rows
    interactions = interactions_of(model, map(data.histories, read_pieces(users.pieces, HISTORY_COLUMNS)))
    is_cold = partition.total(torch.bincount(interactions.columns, minlength=model.sizes.items)) == 0
    model.statistics.keep(item_totals=partition.total(interactions.column_sums()))
    if count := model.widths.get("neighbours"):
        tables.keep_neighbours(fit_neighbours(interactions, count, partition))
    del interactions
    if model.text is not None:
        sums = _text_sums(model.text, data, users.total, partition)
        tables.keep_text(model.text.item_vectors(sums, partition))
        del sums
    tables.fill(is_cold, seed)


def catalogue_vectors(data: TrainingData, dim: int, partition: Partition, device: torch.device) -> Tensor:
    """Return this rank's items on the leading axes of the features that two or more items share."""
    features = joined_features(learned_features(data))
    shared = np.flatnonzero(np.bincount(features.indices, minlength=features.shape[1]) > 1)
    own = SparseRows.of(features[partition.own][:, shared], device)
    if not len(shared):
        return torch.zeros(own.height, dim, device=device)
    columns = Partition(len(shared), partition.rank, partition.ranks)
    return unit(own.times(columns.joined(leading_axes(own, dim, columns)[1].contiguous())))


def interactions_of(model: TafaNext, blocks: Iterable[Histories]) -> SparseRows:
    """Return users x items, with the weights that the rows have as inputs."""
    items = [np.zeros(0, np.int32)]
    weights = [np.zeros(0, np.float32)]
    lengths = [np.zeros(0, np.int64)]
    for block in blocks:
        items.append(block.items.values)
        weights.append(model.input_weights(block).clip(min=0))
        lengths.append(block.items.lengths)
    arrays = np.concatenate(items), np.concatenate(weights), offsets_of(np.concatenate(lengths))
    columns, values, offsets = copy_to_device(model.device, *arrays)
    return SparseRows(columns, values, offsets, model.sizes.items)


def _text_sums(text: TextSpace, data: TrainingData, users: int, partition: Partition) -> Tensor:
    """The reviews are read in blocks of users, which the ranks take in turn. The first gives the axes."""
    device = text.words.device
    sums = torch.zeros(partition.own_count, text.dim + 1, device=device)
    blocks = _review_blocks(data, users, text, partition)
    for turn, block in enumerate(ahead(blocks, 1)):
        about, reviews = moved_to(device, block)
        items, about = about.unique(return_inverse=True)
        counts = reviews.counts(about, len(items), len(text.words))
        if turn == 0 and not text.has_axes:
            if partition.rank == 0:
                text.fit_words(counts)
            partition.from_first(text.words.data)
        partition.add(sums, items, text.sums(counts, reviews.sentences, about))
        del counts  # before the next are made
    return sums


def review_columns(text: TextSpace) -> list[str]:
    return [*HISTORY_COLUMNS, "tokens", *(["sentences"] if len(text.centre) else [])]


def _review_blocks(
    data: TrainingData, users: int, text: TextSpace, partition: Partition
) -> Iterator[tuple[Tensor, Reviews]]:
    """Each review's item, and the reviews. All ranks get as many blocks, of which the last may be empty."""
    sizes = data.sizes
    shards = data.shards("users")
    columns = review_columns(text)
    cells = sizes.rows * (sizes.typical_words + len(text.centre) // 8)
    step = max(1, _TEXT_BLOCK_CELLS * sizes.users // max(1, cells))
    no_users = shards.pieces(0, 1)[0].read(columns)[:0]
    for turn in range(math.ceil(users / (step * partition.ranks))):
        start = (turn * partition.ranks + partition.rank) * step
        pieces = shards.pieces(start, min(start + step, users))
        yield _joined(map(data.histories, read_pieces(pieces, columns) if pieces else [no_users]))


def _joined(blocks: Iterator[Histories]) -> tuple[Tensor, Reviews]:
    """Held-out rows are dropped from small blocks, since that takes many times their memory."""
    items, reviews = zip(*((block.items.values, Reviews.of(block)) for block in blocks), strict=True)
    return torch.from_numpy(np.concatenate(items)).long(), Reviews.joined(reviews)
