"""Variants that leave their product's values blank, as a shop's export writes sizes and colours.

A blank is filled only where the file shows that its variants leave that column to their product. In any other
catalogue it is a missing value.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.prepare.layout import Layout
from dist_rec.data.catalogue.table import Catalogue, plain_name

_PARENT = re.compile(r"(parent|master)(product|item)?(id|sku|asin|code|handle)?|postparent|variantof")
_REFERENCE = re.compile(r"(product|item|post)?(id|sku|asin|code)|handle")
_HANDLE = re.compile(
    r"(url|product|item)?(handle|slug)(id)?|urlkey|product(id.*|code|url)?|(item|product)?group(id|code)"
    r"|(style|model)(id|code|number)|parent(id|sku|asin)?"
)
_TITLE = re.compile(r"(product|item|post)?(title|name)")
_OF_A_VARIANT = re.compile(r".*(variant|option).*")
# The first variant's code, stock or discount says nothing of the second's.
_NEVER_INHERITED = re.compile(
    r".*(sku|barcode|gtin|isbn|compareat|discount|stock|inventory|quantity|qty|option.*value).*"
    r"|variant.*|(on|date)?sale.*|special.*|ean|upc|mpn|id|imageposition"
)
_VARIANT_ROWS = pa.array(["variant", "variation", "sku"])
_FEWEST_PRODUCTS = 5  # that show a column of any other name to be their handle


class _Products(NamedTuple):
    column: str | None  # whose value the variants share
    rows: np.ndarray  # for each row that of its product, or -1 if it is no variant
    least_blank: float = 1.0  # the share of the variants that leave a column blank, if it is their product's


class _Sheet:
    """A catalogue's cells. The ids stand under the header that the file gave them."""

    def __init__(self, cells: pa.Table, id_header: str) -> None:
        self.size = len(cells)
        self.id_header = id_header
        self.cells = {
            header: _trimmed(one_chunk(column))
            for header, column in zip([id_header, *cells.column_names[1:]], cells.columns, strict=True)
        }
        self.filled = {h: cells.is_valid().to_numpy(zero_copy_only=False) for h, cells in self.cells.items()}
        self.inheritable = [
            header
            for header in cells.column_names[1:]
            if 0 < self.cells[header].null_count < self.size
            and not _NEVER_INHERITED.fullmatch(plain_name(header))
        ]

    def named(self, pattern: re.Pattern[str]) -> list[str]:
        return [header for header in self.cells if pattern.fullmatch(plain_name(header))]


def with_product_values(cells: pa.Table, earlier: Layout) -> tuple[pa.Table, int]:
    """Return the cells with the variants' blanks filled, and the number of variants with an id."""
    layout = Layout.of(cells)
    sheet = _Sheet(cells, str(layout.columns.get(cells.column_names[0], cells.column_names[0])))
    if not sheet.inheritable:
        return cells, 0
    for products in (*_by_parent(sheet), *_by_handle(sheet, earlier), *_by_position(sheet)):
        inherited = [header for header in sheet.inheritable if header in earlier.inherited]
        if not earlier.inherited:
            inherited = _left_to_products(sheet, products)
        rows = pa.array(products.rows, mask=products.rows < 0)
        variants = pc.and_(rows.is_valid(), one_chunk(cells[0]).is_valid()).true_count
        if inherited and variants:
            for header in inherited:
                values = pc.coalesce(sheet.cells[header], sheet.cells[header].take(rows))
                cells = cells.set_column(cells.column_names.index(header), header, values)
            layout = replace(layout, product=products.column, inherited=inherited)
            return layout.noted_in(cells), variants
    return cells, 0


def with_earlier_products(table: pa.Table, entries: pa.Table, earlier: Catalogue) -> pa.Table:
    """Fill the blanks of variants that an update's `entries` bring without their product's row."""
    layout = Layout.of(earlier.table)
    inherited = [name for name in layout.inherited if name in earlier.kinds]
    if layout.product is None or layout.product not in earlier.kinds:
        return table
    is_bare = np.ones(len(entries), bool)
    for header in entries.column_names[1:]:
        if earlier.has(header) and earlier.find(header, header) in inherited:
            is_bare &= _trimmed(one_chunk(entries[header])).is_null().to_numpy(zero_copy_only=False)
    products = one_chunk(table[layout.product])
    siblings = pc.index_in(products, earlier.column(layout.product).cast(products.type), skip_nulls=True)
    bare_ids = entries[0].filter(is_bare).cast(table[0].type)
    siblings = pc.if_else(pc.is_in(one_chunk(table[0]), bare_ids), siblings, None)
    for name in inherited:
        own = one_chunk(table[name])
        values = pc.if_else(own.is_null(), earlier.column(name).cast(own.type).take(siblings), own)
        table = table.set_column(table.column_names.index(name), table.field(name), values)
    return table


def _trimmed(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(["", "[]"], cells.type)), None, cells)


def _plain(codes: pa.Array) -> pa.Array:
    """Return one spelling of each handle or code, as it may have been typed or saved as a float."""
    return pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(codes, "NFKC")), r"\.0?$", "")


def _left_to_products(sheet: _Sheet, products: _Products) -> list[str]:
    """Return the columns that the variants leave blank. Unless they all leave one so, there are none."""
    variants = np.flatnonzero(products.rows >= 0)
    shares = {}
    for header in sheet.inheritable:
        filled = sheet.filled[header]
        if filled[products.rows[variants]].any():
            shares[header] = 1 - filled[variants].mean()
    if 1 not in shares.values():
        return []
    return [header for header, share in shares.items() if share >= products.least_blank]


def _by_parent(sheet: _Sheet) -> Iterator[_Products]:
    """A variant names its product's row by an id or another code, as `TEE` or as `id:20`."""
    targets = dict.fromkeys([sheet.id_header, *sheet.named(_REFERENCE)])
    for header in sheet.named(_PARENT):
        parents = _plain(sheet.cells[header])
        found = []
        for target in targets.keys() - {header}:
            bare = pc.replace_substring_regex(parents, f"^{plain_name(target)}: ?", "")
            found.append((target, pc.index_in(bare, _plain(sheet.cells[target]), skip_nulls=True)))
        if found:
            found.sort(key=lambda pair: (pair[1].null_count, list(targets).index(pair[0])))
            rows = pc.coalesce(*(rows for _, rows in found)).fill_null(-1).to_numpy()
            yield _Products(header, np.where(rows == np.arange(sheet.size), -1, rows), least_blank=0.5)


def _by_handle(sheet: _Sheet, earlier: Layout) -> Iterator[_Products]:
    """A product's rows share a handle, and just one of them has its title or its other values."""
    titles = sheet.named(_TITLE)
    handles = [header for header in sheet.cells if header == earlier.product] + sheet.named(_HANDLE)
    for header in dict.fromkeys([*handles, *sheet.cells]):
        encoded = sheet.cells[header].dictionary_encode()
        if header == sheet.id_header or len(encoded.dictionary) == sheet.filled[header].sum():
            continue  # the rows of one id are merged anyway
        groups = _plain(encoded.dictionary).dictionary_encode().indices.take(encoded.indices)
        groups = groups.fill_null(-1).to_numpy() + 1
        has_several = np.bincount(groups) > 1
        has_several[0] = False  # the blanks are no group
        is_shared = has_several[groups]
        count = has_several.sum()
        markers = [
            name
            for name in sheet.inheritable
            if 0.8 * count <= (has_value := is_shared & sheet.filled[name]).sum() <= count
            and np.bincount(groups[has_value]).max() == 1
        ]
        markers.sort(key=lambda name: (name not in titles, -sheet.filled[name][is_shared].sum()))
        if header in handles:
            is_shown = len(markers) * count >= 4 or any(
                name in titles + earlier.inherited for name in markers
            )
        else:
            is_shown = len(markers) > 1 and count >= _FEWEST_PRODUCTS
        if is_shown:
            is_product = is_shared & sheet.filled[markers[0]]
            rows = np.full(groups.max() + 1, -1)
            rows[groups[is_product]] = np.flatnonzero(is_product)
            yield _Products(header, np.where(is_product, -1, rows[groups]))


def _by_position(sheet: _Sheet) -> Iterator[_Products]:
    """A variant follows its product. It says that it is one, or has an option and no handle."""
    for title in sheet.named(_TITLE)[:1]:
        is_product = sheet.filled[title]
        if is_product.all() or not is_product[0]:
            continue
        is_variant = np.zeros(sheet.size, bool)
        for cells in sheet.cells.values():
            kinds = pc.utf8_lower(cells.filter(~is_product))
            is_variant[~is_product] |= pc.is_in(kinds, _VARIANT_ROWS).to_numpy(zero_copy_only=False)
        handles = [header for header in sheet.named(_HANDLE) if header != sheet.id_header]
        if any(sheet.filled[header][~is_product].any() for header in handles):
            continue  # such rows say whose they are
        handles = [header for header in handles if np.array_equal(sheet.filled[header], is_product)]
        for header in sheet.named(_OF_A_VARIANT) if handles else ():
            is_variant |= sheet.filled[header] & ~is_product
        above = np.maximum.accumulate(np.where(is_product, np.arange(sheet.size), 0))
        yield _Products(next(iter(handles), None), np.where(is_variant, above, -1), least_blank=0.5)
