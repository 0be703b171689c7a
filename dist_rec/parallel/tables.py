"""Item tables, and the ways in which a batch reads their rows: here, or from the ranks that own them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from dist_rec.parallel.partition import Partition


class RowTable(nn.Module):
    """A learned table. It has no rows until `fill` gives it this rank's.

    A sparse one takes no gradient itself, so DDP and Adam pass it by. `SampledRows` hands out a copy of
    a step's rows that does, and `RowAdam` takes the gradient from there.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, width))
        self.sparse = False
        # What the moving average adds to some rows, while it is in use.
        self.shift: Callable[[Tensor | slice], Tensor] | None = None

    def fill(self, values: Tensor, sparse: bool = False) -> None:
        self.weight = nn.Parameter(values, requires_grad=not sparse)
        self.sparse = sparse


Table = RowTable | Tensor


def read_rows(table: Table, rows: Tensor | slice) -> Tensor:
    """In float32, however the table is stored."""
    if isinstance(table, RowTable):
        values = read_rows(table.weight, rows)
        return values if table.shift is None else values + table.shift(rows)
    if isinstance(rows, Tensor):
        return table.index_select(0, rows).float()
    return (table if rows == slice(None) else table[rows]).float()  # a slice's backward pass would copy


def sparse_tables(model: nn.Module) -> dict[str, RowTable]:
    """By the name of their weight."""
    modules = model.named_modules()
    return {
        f"{name}.weight": table for name, table in modules if isinstance(table, RowTable) and table.sparse
    }


class Rows(Protocol):
    """The items that a batch names."""

    @property
    def numbers(self) -> Tensor | slice: ...

    def read(self, tables: Mapping[str, Table]) -> dict[str, Tensor]: ...


class LocalRows(NamedTuple):
    """Rows of tables that this process holds."""

    numbers: Tensor | slice

    def read(self, tables: Mapping[str, Table]) -> dict[str, Tensor]:
        return {name: read_rows(table, self.numbers) for name, table in tables.items()}


class OwnRows(NamedTuple):
    """A block of this rank's rows, which it numbers from 0."""

    block: slice
    partition: Partition

    @property
    def numbers(self) -> slice:
        first = self.partition.own.start
        return slice(first + self.block.start, first + self.block.stop)

    def read(self, tables: Mapping[str, Table]) -> dict[str, Tensor]:
        return LocalRows(self.block).read(tables)


class ShardedRows(NamedTuple):
    """Sorted rows of sharded tables, for queries. All ranks must read at the same time."""

    numbers: Tensor
    partition: Partition

    def read(self, tables: Mapping[str, Table]) -> dict[str, Tensor]:
        return _columns(self.partition.fetch(self.numbers, lambda rows: _side_by_side(tables, rows)), tables)


class RowGradient(NamedTuple):
    """Of some of this rank's rows. To fill a fixed shape, a row may come again with the same gradient."""

    rows: Tensor
    values: Tensor
    is_first: Tensor  # false for such a repeat


class SampledRows:
    """The distinct items of a training step, in a shape that is the same for every step.

    Each rank has `capacity` places, for the items that it owns. The numbers go to their owners, the rows
    come back, and later the gradients go to the owners: three collectives, and no sync.
    """

    def __init__(self, items: Tensor, partition: Partition, capacity: int) -> None:
        self.partition = partition
        wanted, self.places = distinct(items, partition, capacity)
        self.numbers = wanted.clamp(min=0)
        self._asked = partition.swap(wanted)  # of this rank; -1 in a place that is not used
        self._copies: dict[RowTable, Tensor] = {}

    def read(self, tables: Mapping[str, Table]) -> dict[str, Tensor]:
        rows = (self._asked - self.partition.own.start).clamp_(min=0)
        if self.partition.ranks == 1:
            found = LocalRows(rows).read(tables)
        else:
            found = _columns(self.partition.swap(_side_by_side(tables, rows)), tables)
        for name, table in tables.items():
            if isinstance(table, RowTable):
                self._copies[table] = found[name].requires_grad_()
        return found

    def gradients(self) -> dict[RowTable, RowGradient]:
        """After the backward pass: for each learned table, the mean over the ranks, as DDP would give it."""
        partition, asked = self.partition, self._asked
        values = [
            torch.zeros_like(copy) if copy.grad is None else copy.grad for copy in self._copies.values()
        ]
        rows = asked
        if partition.ranks > 1:
            received = partition.swap(torch.cat(values, dim=1))
            # An unused place has no gradient, so it can join any row that is in use.
            named = (torch.where(asked < 0, asked.max(), asked) - partition.own.start).clamp_(min=0)
            rows, places = distinct(
                named, Partition(partition.own_count), min(len(asked), partition.own_count)
            )
            sums = received.new_zeros(len(rows), received.shape[1])
            sums.index_add_(0, places, received, alpha=1 / partition.ranks)
            values = list(sums.split([value.shape[1] for value in values], dim=1))
        is_first = rows >= 0
        if not rows.is_cpu:
            sources = torch.arange(len(rows), device=rows.device) * is_first
            rows = rows[sources]
            values = [value.index_select(0, sources) for value in values]
        return {
            table: RowGradient(rows, value, is_first)
            for table, value in zip(self._copies, values, strict=True)
        }


def distinct(numbers: Tensor, partition: Partition, capacity: int) -> tuple[Tensor, Tensor]:
    """The distinct numbers, and each number's place among them. Unlike `torch.unique`, it does not sync.

    Each owner's numbers are sorted and padded with -1 to `capacity`, which must be enough. On a CPU,
    where a fixed shape gains nothing, a single owner's are not padded.
    """
    ordered, order = numbers.sort()
    places = (ordered.diff(prepend=ordered[:1]) > 0).cumsum(0)
    if partition.ranks > 1:
        owners = partition.owners(ordered)
        places = owners * capacity + places - places[torch.searchsorted(owners, owners)]
    elif numbers.is_cpu:
        capacity = int(places[-1]) + 1
    found = ordered.new_full((partition.ranks * capacity,), -1).scatter_(0, places, ordered)
    return found, torch.empty_like(places).scatter_(0, order, places)


def _side_by_side(tables: Mapping[str, Table], rows: Tensor) -> Tensor:
    return torch.cat([read_rows(table, rows) for table in tables.values()], dim=1)


def _columns(rows: Tensor, tables: Mapping[str, Table]) -> dict[str, Tensor]:
    widths = [(table.weight if isinstance(table, RowTable) else table).shape[1] for table in tables.values()]
    return {name: part.contiguous() for name, part in zip(tables, rows.split(widths, dim=1), strict=True)}
