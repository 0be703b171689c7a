"""The table of content similarity: each item's nearest by the catalogue."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import csr_array, vstack

from dist_rec.core.ragged import Ragged
from dist_rec.core.sparse import strongest, unit_rows
from dist_rec.models.tafa_next.attributes import Attributes, in_blocks
from dist_rec.models.tafa_next.count_table import CountTable, RowBlock, Scaling, add_to_table, write_table
from dist_rec.models.tafa_next.row_log import Logged, RowLog
from dist_rec.parallel.world import World
from dist_rec.storage.arrays import StoredArrays
from dist_rec.storage.storage import Location

_KEPT = 100  # entries in an item's row
_MOST_SHARERS = 1000  # a commoner attribute makes no neighbours, since the work grows with its square
_OFFERED = 400  # a new entry is offered to the rows of so many of its nearest
_BLOCK_CELLS = 2**22


def count_likeness(attributes: Attributes, world: World, folder: Location) -> StoredArrays:
    """The items that share an attribute make pairs, as those that share a user do."""
    sharers = attributes.arrays["sharers"]
    sizes = sharers * ((sharers > 1) & (sharers <= _MOST_SHARERS))
    starts = sizes.cumsum(dtype=np.int64) - sizes
    is_own = (sizes > 0) & (starts * world.size // max(1, sizes.sum()) == world.rank)

    def logged() -> Iterator[Logged]:
        for turn in np.unique(starts[is_own] // _BLOCK_CELLS):
            is_wanted = is_own & (starts // _BLOCK_CELLS == turn)
            items = attributes.having(is_wanted)
            holders = _joined(attributes, items, is_wanted).T.tocsr()
            yield Logged.of_groups(Ragged(items[holders.indices], holders.indptr), holders.data)

    log = RowLog(logged(), len(attributes), world, folder / "likeness_log")
    scaling = Scaling.none(len(attributes))
    return write_table(log.pair_rows(np.ones(1), scaling.scales, _KEPT), scaling, world, folder / "likeness")


def add_to_likeness(
    earlier: Mapping[str, np.ndarray],
    attributes: tuple[Attributes, Attributes],
    rewritten: np.ndarray,
    world: World,
    folder: Location,
) -> StoredArrays:
    """Replace the rows and the columns of the `rewritten` items. `attributes` are the old and the new."""
    old, new = attributes
    count = len(new)
    is_wanted = _rare_among(new, rewritten)
    near = new.having(is_wanted)
    holders = _joined(new, near, is_wanted).T.tocsr()
    holders = csr_array((holders.data, near[holders.indices], holders.indptr), shape=(new.count, count))
    found = []
    for items in in_blocks(rewritten, 256):
        products = _joined(new, items, is_wanted) @ holders
        products.data[products.indices == items.repeat(np.diff(products.indptr))] = 0
        products.eliminate_zeros()
        found.append(strongest(products, _OFFERED))
    products = vstack(found).tocoo()
    is_rewritten = np.zeros(count, bool)
    is_rewritten[rewritten] = True
    rows = csr_array((products.data, (rewritten[products.row], products.col)), shape=(count, count))
    present = rows + rows.T.multiply(~is_rewritten[:, None]).tocsr()
    former = old.having(_rare_among(old, rewritten[rewritten < len(old)]))
    touched = np.unique(np.concatenate([rewritten, former, products.col]))

    def differences() -> Iterator[RowBlock]:
        for items in in_blocks(np.array_split(touched, world.size)[world.rank], 2**14):
            stale = CountTable(earlier).counts(items, count)
            stale.data *= is_rewritten[items].repeat(np.diff(stale.indptr)) | is_rewritten[stale.indices]
            yield RowBlock.of(items, present[items] - stale)

    scaling = Scaling.none(count)
    return add_to_table(earlier, differences(), scaling, scaling.scales, _KEPT, world, folder / "likeness")


def _rare_among(attributes: Attributes, items: np.ndarray) -> np.ndarray:
    is_held = np.bincount(attributes.rows(items).indices, minlength=attributes.count) > 0
    return is_held & (attributes.arrays["sharers"] <= _MOST_SHARERS)


def _joined(attributes: Attributes, items: np.ndarray, is_wanted: np.ndarray) -> csr_array:
    """Return the wanted attributes of rows that have length 1 over all columns."""
    blocks = [csr_array((0, attributes.count), dtype=np.float32)]
    for block in in_blocks(items):
        rows = unit_rows(attributes.rows(block))
        rows.data *= is_wanted[rows.indices]
        rows.eliminate_zeros()
        blocks.append(rows)
    return vstack(blocks, format="csr")
