"""Starting an update from the earlier version: its weights, and its statistics with the new rows added.

Each rank reads only its own rows of the earlier item tables. A row that the update has no reason to change
keeps its very values, so that it need not be written again.
"""

import torch
from torch import Tensor

from dist_rec.core.devices import moved_to
from dist_rec.data.interactions.histories import HISTORY_COLUMNS
from dist_rec.data.views import TrainingData
from dist_rec.models.tafa_next.model import ITEM_TABLES, TafaNext
from dist_rec.models.tafa_next.neighbours import Neighbours, fold_in
from dist_rec.models.tafa_next.softmax import unit
from dist_rec.models.tafa_next.statistics import (
    ItemTables,
    catalogue_vectors,
    interactions_of,
    review_columns,
)
from dist_rec.models.tafa_next.text import Reviews
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowTable
from dist_rec.parallel.world import World
from dist_rec.training.increment import Increment

_RIDGE = 0.01
_SAME_ENTRY = 0.7  # a catalogue entry whose vector keeps this cosine has not changed
_REVIEW_COSINE = 0.15  # between two reviews of one item, about


@torch.no_grad()
def take_shared_weights(model: TafaNext, earlier: TafaNext) -> None:
    """Take all but the item tables. A new word or event keeps its initial row."""
    theirs = dict(earlier.named_parameters())
    for name, weight in model.named_parameters():
        if name not in ITEM_TABLES:
            rows = min(len(weight), len(theirs[name]))
            weight[:rows] = theirs[name][:rows]
    if model.text is not None:
        model.text.has_axes = True


@torch.no_grad()
def take_learned_tables(model: TafaNext, earlier: TafaNext) -> None:
    """An item that is new, or that had or has no rows, starts at 0."""
    own = model.partition.own
    has_rows = model.statistics["has_rows"][own, None]
    for name, table in model.named_children():
        if isinstance(table, RowTable):
            known = earlier.get_parameter(f"{name}.weight")[own]
            table.weight[: len(known)] = known
            table.weight[len(known) :] = 0
            table.weight.masked_fill_(~has_rows, 0)
    if model.in_sequence is not None:  # no step has reached the rows of items that were cold
        had_rows = _own_rows(earlier.statistics["has_rows"], model.partition, model.device)[:, None]
        model.in_sequence.weight.masked_fill_(~had_rows, 0)
    # A step changes only a few rows of sparse tables, but through these it would change every item's vector.
    for projection in model.from_item_text, model.from_catalogue:
        if projection is not None and model.free.sparse:
            projection.requires_grad_(False)


@torch.no_grad()
def add_to_statistics(
    tables: ItemTables, earlier: TafaNext, increment: Increment, world: World, seed: int
) -> None:
    """Do what `measure` does, from the changed users' rows alone. No axis turns."""
    model = tables.model
    partition = tables.measured_rows
    device = model.device
    users = increment.own_users(world)
    columns = HISTORY_COLUMNS if model.text is None else review_columns(model.text)
    rows_before = increment.before.histories(increment.rows_before(users, columns))
    rows_after = increment.after.histories(increment.rows_after(users, columns))
    before = interactions_of(model, [rows_before])
    after = interactions_of(model, [rows_after])
    every_item = Partition(model.sizes.items)

    def whole(name: str) -> Tensor:
        return _own_rows(earlier.statistics[name], every_item, device)

    def own(table: Tensor) -> Tensor:
        return _own_rows(table, partition, device)

    earlier_totals = whole("item_totals")
    totals = (earlier_totals + partition.total(after.column_sums() - before.column_sums())).clamp_(min=0)
    model.statistics.keep(item_totals=totals)
    if "neighbours" in model.widths:
        known = earlier.statistics
        neighbours = Neighbours(
            inputs=own(known["neighbour_inputs"]),
            filter=known["neighbour_filter"].to(device),
            scales=own(known["neighbour_scales"]),
            eigenvalues=known["neighbour_eigenvalues"].to(device),
            mean_length=known["neighbour_mean_length"].to(device),
            is_measured=whole("neighbour_is_measured"),
        )
        fold_in(neighbours, before, after, earlier_totals, totals, partition)
        tables.keep_neighbours(neighbours)
    if model.text is not None and earlier.text is not None:
        added = torch.zeros(partition.own_count, model.text.dim, device=device)
        for sign, histories in (-1, rows_before), (1, rows_after):
            about = torch.tensor(histories.items.values, dtype=torch.int64, device=device)
            items, places = about.unique(return_inverse=True)
            vectors = model.text.of_reviews(moved_to(device, Reviews.of(histories)))
            sums = vectors.new_zeros(len(items), model.text.dim).index_add_(0, places, vectors, alpha=sign)
            partition.add(added, items, sums)
        tables.keep_text(_with_reviews(own(earlier.text.items), earlier_totals[partition.own], added))
    has_rows = partition.total(torch.bincount(after.columns, minlength=model.sizes.items)) > 0
    tables.fill(~(has_rows | whole("has_rows")), seed)


def _with_reviews(items: Tensor, reviews: Tensor, added: Tensor) -> Tensor:
    """Add sums of review vectors to the unit vectors of `items`, which stand for so many `reviews`."""
    changed = (added.abs().amax(1) > 1e-4).nonzero()[:, 0]  # what is less is rounding
    counts = reviews[changed, None]
    lengths = (counts + _REVIEW_COSINE * counts * (counts - 1)).clamp(min=0).sqrt()
    items[changed] = unit(lengths * items[changed] + added[changed]).to(items.dtype)
    return items


@torch.no_grad()
def take_catalogue_vectors(
    tables: ItemTables, earlier: TafaNext, data: TrainingData, increment: Increment | None
) -> None:
    model = tables.model
    if model.catalogue_vectors is None or earlier.catalogue_vectors is None:
        return
    vectors = _own_rows(earlier.catalogue_vectors, model.partition, model.device)
    if not (data.is_refit or (increment and increment.has_same_entries)):
        measured = catalogue_vectors(data, model.config.catalogue_dim, model.partition, model.device)
        vectors = _on_earlier_axes(measured, vectors.float(), model.partition)
    tables.keep_catalogue(vectors)


def _on_earlier_axes(measured: Tensor, earlier: Tensor, partition: Partition) -> Tensor:
    """Turn catalogue vectors by ridge regression, so that the earlier items' match those that they had.

    An item keeps its very vector unless its entry has changed much.
    """
    known = measured * earlier.any(1, keepdim=True)
    gram = partition.total(known.T @ known) + _RIDGE * torch.eye(known.shape[1], device=known.device)
    turning = partition.from_first(torch.linalg.solve(gram, partition.total(known.T @ earlier)))
    turned = unit(measured @ turning)
    return torch.where((turned * earlier).sum(1, keepdim=True) > _SAME_ENTRY, earlier, turned)


def _own_rows(table: Tensor, partition: Partition, device: torch.device) -> Tensor:
    """Return a copy of this rank's rows of an earlier table. Those of new items are 0."""
    known = table.detach()[partition.own]
    rows = torch.zeros(partition.own_count, *table.shape[1:], dtype=table.dtype, device=device)
    rows[: len(known)] = known
    return rows
