"""An exact top-k that reads a byte for each number, and scores only the items that those leave in doubt.

A row's codes come with four terms, which bound its product with any other coded row from above:

    product of the codes * scale * other scale + error * other length + length * other error + both offsets

That is the Cauchy-Schwarz inequality. The terms also cover all rounding in float32, so an item whose bound is
below a heap's worst score cannot enter it. The others get `top_k.product`, which is the same in any batch.

With AVX2, a panel of `LANES` queries is multiplied in 8 bits and summed in 16, at up to four times the rate
of float32. `PANEL_LIMITS` keep those sums in range. A query that is scanned alone has sums of 32 bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray as Array

from dist_rec.kernels import sign_scan, simd, top_k
from dist_rec.kernels.compiled import njit
from dist_rec.kernels.sign_scan import lowest_bit
from dist_rec.kernels.simd import FEATURES, LANES, prefetch, repeated
from dist_rec.kernels.top_k import holds, is_worse, product, replace_worst

ROWS = 6  # items that a panel takes at once, whose sums fill 12 of AVX2's 16 registers
TILE = 40 * ROWS  # items that all queries scan while they are in cache
WORD = 4  # columns in a lane. Each half of a word has a sum of its own
MOST_WORDS = 40  # in a sum. A wider row has several rounds of sums, which take its words in turn
SCALE, LENGTH, ERROR, OFFSET, BAR = range(5)  # the terms, and the worst score in a query's heap
ZERO = 90  # an item's code is stored unsigned, with this added
# The largest code, and the largest length of a sum's codes before rounding. The instruction saturates if two
# products pass 2**15, and 2 * (2 * 90) * 90 does not. Sums may wrap around, but end within 181 * 181.
PANEL_LIMITS = float(ZERO), 181 - 0.5 * (2 * MOST_WORDS) ** 0.5

HAS_PANELS = "+avx2" in FEATURES
# The instructions that add neighbouring products of bytes and of 16-bit numbers, by their names in each set.
_BYTE_PRODUCTS = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx512.pmaddubs.w.512"
_SHORT_PRODUCTS = "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx512.pmaddw.d.512"
_AHEAD = 2  # items whose vectors are fetched early
_INT = ir.IntType(32)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_INTS = ir.VectorType(_INT, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


@njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"}, _nrt=False)
def code_rows(
    rows: Array, columns: Array, limits: tuple[float, float], scaled: Array, codes: Array, terms: Array
) -> None:
    """Code `(rows - mean) * gains` into the zeros of `codes` and of `terms`, which is [terms, rows].

    `columns` has the mean, the gains, and the mean of the rows that these are multiplied with. `scaled` is a
    row of zeros as wide as the codes, to work in. A row that is not finite gets an infinite bound.
    """
    width = rows.shape[1]
    rounding = (width + 64) * 2.0**-23  # of a product in float32, at most, for each unit of its terms
    cycle = WORD * -(-codes.shape[1] // (WORD * MOST_WORDS))
    for row in range(len(rows)):
        offset = 1e-30  # for products that underflow
        squares = 0.0
        for column in range(width):
            centred = rows[row, column] - columns[0, column]
            shared = centred * columns[2, column]
            of_means = columns[0, column] * columns[2, column] / 2  # the other side has the other half
            offset += shared + of_means + rounding * (abs(shared) + abs(of_means))
            scaled[column] = centred * columns[1, column]
            squares += scaled[column] ** 2
        if not squares < np.inf:
            terms[OFFSET, row] = np.inf
            continue
        scale = 1e-30
        for first in range(0, cycle, 2):
            summed = largest = 0.0
            for column in range(first, codes.shape[1], cycle):
                left = abs(scaled[np.uint64(column)])
                right = abs(scaled[np.uint64(column + 1)])
                summed += left * left + right * right
                largest = max(largest, max(left, right))
            scale = max(scale, largest / limits[0], summed**0.5 / limits[1])
        inverse = 1 / scale
        residue = 0.0
        for column in range(width):
            code = np.rint(scaled[column] * inverse)
            codes[row, column] = np.int32(code)
            residue += (scaled[column] - code * scale) ** 2
        length = squares**0.5 + residue**0.5 + 1e-30
        terms[SCALE, row] = scale
        terms[LENGTH, row] = length
        terms[ERROR, row] = residue**0.5 + rounding * length
        terms[OFFSET, row] = offset


def _pair_sums(builder: Any, names: tuple[str, str], kind: Any, left: Any, right: Any) -> Any:
    """Apply an instruction to all lanes. Without AVX-512, it takes half of them at a time."""

    def call(name: str, result: Any, *sides: Any) -> Any:
        shape = ir.FunctionType(result, [side.type for side in sides])
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), sides)

    def picked(first: Any, second: Any, places: range) -> Any:
        return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(places))(list(places)))

    if "+avx512bw" in FEATURES:
        return call(names[1], kind, left, right)
    half = ir.VectorType(kind.element, kind.count // 2)
    low, high = (
        call(names[0], half, picked(left, left, places), picked(right, right, places))
        for places in (range(kind.count), range(kind.count, 2 * kind.count))
    )
    return picked(low, high, range(kind.count))


@intrinsic
def _mark_reaching(
    typing: Any, codes: Any, terms: Any, places: Any, panel: Any, panel_terms: Any, marks: Any
) -> Any:
    """Give each of the first `ROWS` places a mark, with a bit for each query whose bar its bound reaches.

    The `panel` has the queries' words, and then each round's first sums, which take `ZERO` away.
    """

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if not HAS_PANELS:  # the processor lacks the instructions, and is given no panel
            return
        codes, terms, places, panel, panel_terms, marks = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, values, strict=True)
        )
        index = context.get_value_type(types.intp)

        def address(array: Any, row: Any, kind: Any) -> Any:
            start = builder.mul(row, builder.extract_value(array.strides, 0))
            return cgutils.pointer_add(builder, array.data, start, kind.as_pointer())

        def load(array: Any, row: Any, kind: Any, column: Any = index(0)) -> Any:  # noqa: B008
            cell = builder.gep(address(array, row, kind), [column], source_etype=kind)
            return builder.load(cell, align=4, typ=kind)

        def add_to(variable: Any, value: Any) -> None:
            builder.store(builder.add(builder.load(variable), value), variable)

        def multiply_add(left: Any, right: Any, total: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=["contract"]), total, flags=["contract"])

        items = [load(places, index(row), index) for row in range(ROWS)]
        words = builder.udiv(builder.extract_value(codes.shape, 1), index(WORD))
        rounds = builder.sub(builder.extract_value(panel.shape, 0), words)
        sums = [cgutils.alloca_once(builder, _SHORTS) for _ in items]
        totals = [cgutils.alloca_once_value(builder, _INTS(None)) for _ in items]
        with cgutils.for_range(builder, rounds) as turn:
            for own in sums:
                builder.store(load(panel, builder.add(words, turn.index), _SHORTS), own)
            with cgutils.for_range_slice(builder, turn.index, words, rounds) as (word, _):
                queries = load(panel, word, _BYTES)
                for item, own in zip(items, sums, strict=True):
                    copies = builder.bitcast(repeated(builder, load(codes, item, _INT, word)), _BYTES)
                    add_to(own, _pair_sums(builder, _BYTE_PRODUCTS, _SHORTS, copies, queries))
            ones = _SHORTS([1] * _SHORTS.count)
            for own, total in zip(sums, totals, strict=True):
                add_to(total, _pair_sums(builder, _SHORT_PRODUCTS, _INTS, builder.load(own), ones))
        for row, item in enumerate(items):
            own = [repeated(builder, load(terms, index(term), ir.FloatType(), item)) for term in range(BAR)]
            other = [load(panel_terms, index(term), _FLOATS) for term in range(BAR + 1)]
            bound = builder.fadd(own[OFFSET], other[OFFSET])
            bound = multiply_add(own[ERROR], other[LENGTH], bound)
            bound = multiply_add(own[LENGTH], other[ERROR], bound)
            coded = builder.fmul(builder.sitofp(builder.load(totals[row]), _FLOATS), other[SCALE])
            reaching = builder.fcmp_unordered(">=", multiply_add(coded, own[SCALE], bound), other[BAR])
            bits = builder.zext(builder.bitcast(reaching, ir.IntType(LANES)), _INT)
            builder.store(bits, address(marks, index(row), _INT))

    return types.void(codes, terms, places, panel, panel_terms, marks), lowering


@njit(inline="always")
def _coded_product(query_codes: Array, query: int, codes: Array, row: int) -> np.int32:
    total = np.int32(0)
    for column in range(codes.shape[1]):
        total = np.int32(total + np.int32(query_codes[query, column]) * np.int32(codes[row, column]))
    return total


@njit(
    nogil=True,
    cache=True,
    error_model="numpy",
    _nrt=False,
    includes=[sign_scan.__file__, simd.__file__, top_k.__file__],
)
def offer_coded(
    items: tuple[Array, Array, Array, Array],
    places: Array,
    queries: tuple[Array, Array, Array, Array],
    hidden: Array,
    bounds: Array,
    added: Array,
    marks: Array,
    best: Array,
    found: Array,
) -> None:
    """Offer each query's empty heap the items at `places`, which end in `ROWS` spare ones. See `top_k`.

    `items` has the vectors, and the item, codes and terms of each place. `queries` has the vectors, their
    codes, their panels if there are any, and their terms with a row for the bars.
    `added` is empty, or has [queries, items] scores to add, and then there are no panels.
    `marks` is room for a `TILE`.
    """
    item_vectors, order, codes, terms = items
    query_vectors, query_codes, panels, query_terms = queries
    lanes = LANES if len(panels) else 1
    for query in range(query_terms.shape[1]):
        query_terms[BAR, query] = -np.inf
    count = len(places) - ROWS
    first = 0
    while first < count:
        # The bars rise quickly at first, and a tile is compared with those at its start.
        size = min(ROWS * (1 + first // 64), TILE, count - first)
        for lead in range(0, len(best), lanes):
            own = query_terms[:, lead:]
            if len(panels):
                panel = panels[lead // LANES]
                for place in range(0, size, ROWS):
                    _mark_reaching(codes, terms, places[first + place :], panel, own, marks[place:])
            else:
                first_sum = 0
                for column in range(codes.shape[1]):
                    first_sum -= ZERO * query_codes[lead, column]
                for place in range(size):
                    row = np.uint64(places[first + place])
                    total = np.int32(first_sum + _coded_product(query_codes, lead, codes, row))
                    bound = np.float32(total) * own[SCALE, 0] * terms[SCALE, row]
                    bound += terms[ERROR, row] * own[LENGTH, 0] + terms[LENGTH, row] * own[ERROR, 0]
                    bound += terms[OFFSET, row] + own[OFFSET, 0]
                    if len(added):
                        extra = added[lead, order[row]]
                        bound += extra + np.float32(1e-6) * abs(extra)
                    marks[place] = not bound < own[BAR, 0]  # a NaN rules nothing out
            # The marks that have a bit move to the front, each with its place above its bits.
            used = (1 << min(lanes, len(best) - lead)) - 1
            marked = 0
            for place in range(size):
                reaching = marks[place] & used
                marks[np.uint64(marked)] = reaching | (place << LANES)
                marked += reaching != 0
            for number in range(-_AHEAD, marked):
                if number + _AHEAD < marked:
                    coming = order[places[first + (marks[number + _AHEAD] >> LANES)]]
                    for column in range(0, item_vectors.shape[1], LANES):
                        prefetch(item_vectors, coming, column)
                reaching = marks[number] & used if number >= 0 else 0
                while reaching:
                    query = lead + lowest_bit(reaching)
                    reaching &= reaching - 1
                    item = order[places[first + (marks[number] >> LANES)]]
                    score = product(query_vectors[query], item_vectors[item])
                    if len(added):
                        score += added[query, item]
                    if is_worse(best[query, 0], found[query, 0], score, item) and not holds(
                        hidden[bounds[query] : bounds[query + 1]], item
                    ):
                        replace_worst(best, found, query, best.shape[1], score, item)
                        query_terms[BAR, query] = best[query, 0]
        first += size
