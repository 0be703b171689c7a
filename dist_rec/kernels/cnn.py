"""A 3 x 3 convolution with 2 x 2 max-pooling, and its gradient, for a CPU, compiled by Numba.

The first block reads a matrix. The others use Winograd's F(2 x 2, 3 x 3): 16 products in place of 36 give
the four outputs that one pooling takes. They scale, shift and rectify their input as they read it, so a batch
norm needs no pass of its own. For the next one, a block sums up the moments of all its outputs.

Maps are [cell, channel], pair after pair and row after row. A kernel works on the pairs `first` to `end`.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray as Array

from dist_rec.kernels.compiled import njit
from dist_rec.kernels.products import multiply
from dist_rec.kernels.simd import LANES, Floats, cell, load, store, zeros
from dist_rec.kernels.tile_math import INLINED, KERNEL, TILE, add_to, if_greater

WIDE = 32  # channels between the blocks
PATCH = 16  # the 4 x 4 inputs of a pooled cell
PLANE = TILE + 1  # rows for each of Winograd's products; one more, so that they do not evict each other
OUTSIDE = -(2**40)

Four = tuple[Floats, Floats, Floats, Floats]


class Cells(NamedTuple):
    """The pooled cells of a Winograd block, and where their inputs lie."""

    starts: Array  # each pair's first cell
    widths: Array  # of each pair's map
    owners: Array  # each cell's pair
    repeats: Array  # how often a cell counts in the moments
    # [pair, row or column from -1 on]. The two add up to a cell of the input, or are `OUTSIDE` it.
    rows: Array
    columns: Array


@njit(**KERNEL)
def first_block(
    first: int,
    end: int,
    starts: Array,
    widths: Array,
    matrices: Array,
    taps: Array,
    pooled: Array,
    chosen: Array,
    moments: Array,
    patches: Array,
) -> None:
    """Fill `pooled`. Unless they are empty, fill `chosen` and add to `moments`. It works in `patches`.

    The matrices have a border of zeros, and `taps` is [place in a patch, channel]. `chosen` says which of the
    four outputs was the largest. A pair's moments are the sum of its patches' outer products, and their sum.
    """
    for pair in range(first, end):
        width = widths[pair]
        for row in range((starts[pair + 1] - starts[pair]) // width):
            low = starts[pair] + row * width
            _gather(matrices[pair], row, width, patches)
            for at in range(width):
                for n in range(0, WIDE, LANES):
                    a = b = c = d = zeros(LANES)
                    for down in range(3):
                        for along in range(3):
                            place = 4 * down + along
                            weights = load(taps, place, n, LANES)
                            a = a + cell(patches, at, place) * weights
                            b = b + cell(patches, at, place + 1) * weights
                            c = c + cell(patches, at, place + 4) * weights
                            d = d + cell(patches, at, place + 5) * weights
                    upper = _larger(a, b)
                    lower = _larger(c, d)
                    store(pooled, low + at, n, _larger(upper, lower))
                    if len(chosen):
                        none = zeros(LANES)
                        of_upper = if_greater(b, a, none + 1, none)
                        of_lower = if_greater(d, c, none + 3, none + 2)
                        _store_bytes(chosen, low + at, n, if_greater(lower, upper, of_lower, of_upper))
            if len(moments):
                own = moments[pair]
                multiply(own[:PATCH], patches.T, patches[:width], True, own[:0])
                sums = zeros(PATCH)
                for at in range(width):
                    sums = sums + load(patches, at, 0, PATCH)
                store(own, PATCH, 0, load(own, PATCH, 0, PATCH) + sums)


@njit(**KERNEL)
def first_block_backward(
    first: int,
    end: int,
    starts: Array,
    widths: Array,
    matrices: Array,
    filters: Array,
    chosen: Array,
    d_pooled: Array,
    d_moments: Array,
    d_matrices: Array,
    d_filters: Array,
    patches: Array,
    d_patches: Array,
) -> None:
    """Add to `d_matrices` and `d_filters`. `filters` is [channel x output, place in a patch].

    Only the chosen output of the four has a gradient. That of the outer products must be symmetric.
    """
    for pair in range(first, end):
        width = widths[pair]
        d_matrix = d_matrices[pair]
        for row in range((starts[pair + 1] - starts[pair]) // width):
            low = starts[pair] + row * width
            _gather(matrices[pair], row, width, patches)
            multiply(d_patches[:width], patches, d_moments[:PATCH], False, d_moments[:0])
            for at in range(width):
                patch = load(patches, at, 0, PATCH)
                d_patch = load(d_patches, at, 0, PATCH)
                other_sum = load(
                    d_moments, PATCH, 0, PATCH
                )  # two sums in turn, so that neither is waited for
                for channel in range(WIDE):
                    output = 4 * channel + chosen[low + at, channel]
                    slope = cell(d_pooled, low + at, channel)
                    d_patch, other_sum = other_sum, d_patch + slope * load(filters, output, 0, PATCH)
                    store(d_filters, output, 0, load(d_filters, output, 0, PATCH) + slope * patch)
                store(d_patches, at, 0, d_patch + other_sum)
                for down in range(4):
                    line = load(d_matrix, 2 * row + down, 2 * at, 4) + load(d_patches, at, 4 * down, 4)
                    store(d_matrix, 2 * row + down, 2 * at, line)


@njit(**INLINED)
def _gather(matrix: Array, row: int, width: int, patches: Array) -> None:
    for at in range(width):
        for down in range(4):
            store(patches, at, 4 * down, load(matrix, 2 * row + down, 2 * at, 4))


@njit(**INLINED)
def _larger(one: Floats, other: Floats) -> Floats:
    """A NaN in `one` passes. One among the weights reaches all four outputs."""
    return if_greater(other, one, other, one)


@intrinsic
def _store_bytes(typing: Any, matrix: Any, row: Any, column: Any, floats: Any) -> Any:
    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array = context.make_array(matrix)(context, builder, values[0])
        address = cgutils.get_item_pointer(context, builder, matrix, array, values[1:3])
        whole = builder.fptosi(values[3], ir.VectorType(ir.IntType(32), LANES))
        narrow = builder.trunc(whole, ir.VectorType(ir.IntType(8), LANES))
        builder.store(narrow, builder.bitcast(address, narrow.type.as_pointer()), align=1)

    return types.void(matrix, types.intp, types.intp, floats), lowering


@njit(**KERNEL)
def block(
    first: int,
    end: int,
    cells: Cells,
    maps: Array,
    affine: Array,
    filters: Array,
    pooled: Array,
    outputs: Array,
    moments: Array,
    lines: Array,
    inputs: Array,
    products: Array,
) -> None:
    """Fill `pooled`. Unless they are empty, fill `outputs` and add to `moments`. It works in the last three.

    `affine` has the input's scales and shifts, and `filters` is [product, input channel, channel]. A pair's
    moments are its outputs' sums, and then their sums of squares.
    """
    channels = filters.shape[2]
    for low in range(cells.starts[first], cells.starts[end], TILE):
        count = min(TILE, cells.starts[end] - low)
        _transform(cells, maps, affine, low, count, lines, inputs)
        for part in range(PATCH):
            plane = part * PLANE
            kept = outputs[low + part * count // PATCH : low + (part + 1) * count // PATCH]
            multiply(products[plane : plane + count], inputs[plane:], filters[part], False, kept)
        for at in range(count):
            for n in range(0, channels, LANES):
                left_0, right_0 = _joined(products, at, n)
                left_1, right_1 = _joined(products, at + 4 * PLANE, n)
                left_2, right_2 = _joined(products, at + 8 * PLANE, n)
                left_3, right_3 = _joined(products, at + 12 * PLANE, n)
                a = left_0 + left_1 + left_2
                b = right_0 + right_1 + right_2
                c = left_1 - left_2 + left_3
                d = right_1 - right_2 + right_3
                store(pooled, low + at, n, _larger(_larger(a, b), _larger(c, d)))
                if len(outputs):
                    store(outputs, low + at, n, a)
                    store(outputs, low + at, channels + n, b)
                    store(outputs, low + at, 2 * channels + n, c)
                    store(outputs, low + at, 3 * channels + n, d)
                    pair = cells.owners[low + at]
                    repeats = cells.repeats[low + at]
                    add_to(moments, pair, n, repeats * ((a + b) + (c + d)))
                    add_to(moments, pair, channels + n, repeats * ((a * a + b * b) + (c * c + d * d)))


@njit(**KERNEL)
def block_backward(
    first: int,
    end: int,
    cells: Cells,
    maps: Array,
    affine: Array,
    filters_T: Array,
    outputs: Array,
    d_pooled: Array,
    d_moments: Array,
    d_maps: Array,
    d_affine: Array,
    d_filters: Array,
    lines: Array,
    d_lines: Array,
    inputs: Array,
    d_products: Array,
) -> None:
    """Add to `d_maps`, `d_filters` and each pair's `d_affine`. It works in the last four.

    `d_lines` must start at zero. The transformed inputs, four times the maps' size, are worked out again.
    """
    channels = filters_T.shape[1]
    for low in range(cells.starts[first], cells.starts[end], TILE):
        count = min(TILE, cells.starts[end] - low)
        _transform(cells, maps, affine, low, count, lines, inputs)
        for at in range(count):
            repeats = cells.repeats[low + at]
            for n in range(0, channels, LANES):
                a = load(outputs, low + at, n, LANES)
                b = load(outputs, low + at, channels + n, LANES)
                c = load(outputs, low + at, 2 * channels + n, LANES)
                d = load(outputs, low + at, 3 * channels + n, LANES)
                d_upper, d_lower = _to_larger(
                    _larger(a, b), _larger(c, d), load(d_pooled, low + at, n, LANES)
                )
                d_a, d_b = _to_larger(a, b, d_upper)
                d_c, d_d = _to_larger(c, d, d_lower)
                of_sums = repeats * load(d_moments, 0, n, LANES)
                of_squares = (repeats + repeats) * load(d_moments, 1, n, LANES)
                a = d_a + of_sums + of_squares * a
                b = d_b + of_sums + of_squares * b
                c = d_c + of_sums + of_squares * c
                d = d_d + of_sums + of_squares * d
                _joined_backward(a, b, d_products, at, n)
                _joined_backward(a + c, b + d, d_products, at + 4 * PLANE, n)
                _joined_backward(a - c, b - d, d_products, at + 8 * PLANE, n)
                _joined_backward(c, d, d_products, at + 12 * PLANE, n)
        for part in range(PATCH):
            plane = slice(part * PLANE, part * PLANE + count)
            later = outputs[low + count + part * TILE // PATCH : low + count + (part + 1) * TILE // PATCH]
            multiply(d_filters[part], inputs[plane].T, d_products[plane], True, later)
            multiply(inputs[plane], d_products[plane], filters_T[part], False, later[:0])
        for at in range(count):
            pair, row, column = _place(cells, low + at)
            for n in range(0, 4 * WIDE, LANES):
                source = at + n // WIDE * 4 * PLANE
                a, b, c, d = _split_backward(_planes(inputs, source, n % WIDE))
                add_to(d_lines, 2 * column, n, a)
                add_to(d_lines, 2 * column + 1, n, b)
                store(d_lines, 2 * column + 2, n, c)
                store(d_lines, 2 * column + 3, n, d)
            if column == cells.widths[pair] - 1:
                _lines_backward(cells, maps, affine, pair, row, d_lines, d_maps, d_affine)


@njit(**INLINED)
def _place(cells: Cells, number: int) -> tuple[int, int, int]:
    pair = cells.owners[number]
    within = number - cells.starts[pair]
    row = within // cells.widths[pair]
    return pair, row, within - row * cells.widths[pair]


@njit(**INLINED)
def _transform(
    cells: Cells, maps: Array, affine: Array, low: int, count: int, lines: Array, inputs: Array
) -> None:
    """Fill the 16 planes of `inputs` for some cells. `lines` has their inputs, transformed downwards."""
    for at in range(count):
        pair, row, column = _place(cells, low + at)
        if column == 0:
            rows = cells.rows[pair, 2 * row :]
            for along in range(2 * cells.widths[pair] + 2):
                source = cells.columns[pair, along]
                for n in range(0, WIDE, LANES):
                    a, b, c, d = _split(
                        _rectified(maps, affine, rows[0] + source, n),
                        _rectified(maps, affine, rows[1] + source, n),
                        _rectified(maps, affine, rows[2] + source, n),
                        _rectified(maps, affine, rows[3] + source, n),
                    )
                    store(lines, along, n, a)
                    store(lines, along, WIDE + n, b)
                    store(lines, along, 2 * WIDE + n, c)
                    store(lines, along, 3 * WIDE + n, d)
        for n in range(0, 4 * WIDE, LANES):
            a, b, c, d = _split(
                load(lines, 2 * column, n, LANES),
                load(lines, 2 * column + 1, n, LANES),
                load(lines, 2 * column + 2, n, LANES),
                load(lines, 2 * column + 3, n, LANES),
            )
            target = at + n // WIDE * 4 * PLANE
            store(inputs, target, n % WIDE, a)
            store(inputs, target + PLANE, n % WIDE, b)
            store(inputs, target + 2 * PLANE, n % WIDE, c)
            store(inputs, target + 3 * PLANE, n % WIDE, d)


@njit(**INLINED)
def _lines_backward(
    cells: Cells,
    maps: Array,
    affine: Array,
    pair: int,
    row: int,
    d_lines: Array,
    d_maps: Array,
    d_affine: Array,
) -> None:
    """Pass a finished row's gradient on to the maps, and clear the columns that the next row adds to."""
    none = zeros(LANES)
    for n in range(0, WIDE, LANES):
        scales = load(affine, 0, n, LANES)
        shifts = load(affine, 1, n, LANES)
        d_scales = d_shifts = none
        for along in range(2 * cells.widths[pair] + 2):
            slopes = _split_backward(
                (
                    load(d_lines, along, n, LANES),
                    load(d_lines, along, WIDE + n, LANES),
                    load(d_lines, along, 2 * WIDE + n, LANES),
                    load(d_lines, along, 3 * WIDE + n, LANES),
                )
            )
            for down in range(4):
                source = cells.rows[pair, 2 * row + down] + cells.columns[pair, along]
                if source >= 0:
                    given = load(maps, source, n, LANES)
                    slope = if_greater(given * scales + shifts, none, slopes[down], none)
                    d_scales = d_scales + slope * given
                    d_shifts = d_shifts + slope
                    add_to(d_maps, source, n, slope * scales)
        add_to(d_affine, pair, n, d_scales)
        add_to(d_affine, pair, WIDE + n, d_shifts)
    for n in range(0, 8 * WIDE, LANES):
        store(d_lines, 0, n, none)


@njit(**INLINED)
def _rectified(maps: Array, affine: Array, source: int, n: int) -> Floats:
    if source < 0:
        return zeros(LANES)
    scaled = load(maps, source, n, LANES) * load(affine, 0, n, LANES) + load(affine, 1, n, LANES)
    return _larger(scaled, zeros(LANES))


@njit(**INLINED)
def _split(a: Floats, b: Floats, c: Floats, d: Floats) -> Four:
    """Winograd's transform of four neighbouring inputs."""
    return a - c, b + c, c - b, d - b


@njit(**INLINED)
def _split_backward(slopes: Four) -> Four:
    a, b, c, d = slopes
    return a, b - c - d, b + c - a, d


@njit(**INLINED)
def _planes(planes: Array, at: int, n: int) -> Four:
    return (
        load(planes, at, n, LANES),
        load(planes, at + PLANE, n, LANES),
        load(planes, at + 2 * PLANE, n, LANES),
        load(planes, at + 3 * PLANE, n, LANES),
    )


@njit(**INLINED)
def _joined(products: Array, at: int, n: int) -> tuple[Floats, Floats]:
    """Winograd's transform of four products to two neighbouring outputs."""
    a, b, c, d = _planes(products, at, n)
    return a + b + c, b - c + d


@njit(**INLINED)
def _joined_backward(left: Floats, right: Floats, d_products: Array, at: int, n: int) -> None:
    store(d_products, at, n, left)
    store(d_products, at + PLANE, n, left + right)
    store(d_products, at + 2 * PLANE, n, left - right)
    store(d_products, at + 3 * PLANE, n, right)


@njit(**INLINED)
def _to_larger(one: Floats, other: Floats, slope: Floats) -> tuple[Floats, Floats]:
    """Give the gradient of a maximum to its larger argument."""
    d_other = if_greater(other, one, slope, zeros(LANES))
    return slope - d_other, d_other
