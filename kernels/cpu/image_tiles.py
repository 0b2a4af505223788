"""The innermost loops of convolution and pooling, as LLVM IR. Addresses, offsets and strides are in bytes."""

from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types

from snn.kernels.cpu import instructions as write
from snn.kernels.cpu.instructions import FLOAT_LANES, I8, I32, I64, INT_LANES
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.simd import FLOAT_VECTOR, MASK
from snn.kernels.cpu.tiles import Sums, least, offset, one_of
from snn.kernels.fused.padding import LANES
from snn.kernels.private.numba import cgutils

TILE_ROWS, TILE_VECTORS, MOST_VECTORS = (8, 2, 12) if binding.get_host_cpu_features().get("avx512f") else (6, 1, 6)
"""The sums that the registers hold: a tile of a GEMM, and the longest run of `add_runs`."""
_EVENS = ir.Constant(INT_LANES, list(range(0, 2 * LANES, 2)))
_ZIPS = [ir.Constant(INT_LANES, [half + i // 2 + i % 2 * LANES for i in range(LANES)]) for half in (0, LANES // 2)]
"""The shuffles that interleave the first halves of two vectors, and their second halves."""


def _entry(builder: Any, table: Any, index: Any) -> Any:
    return write.load(builder, offset(builder, table, index, 8), I64)


def _first_lanes(builder: Any, count: Any) -> Any:
    count = builder.trunc(least(builder, count, I64(LANES)), I32)
    first = builder.insert_element(write.constant(0, INT_LANES), count, I32(0))
    counts = builder.shuffle_vector(first, first, write.constant(0, INT_LANES))
    return builder.icmp_signed("<", ir.Constant(INT_LANES, list(range(LANES))), counts)


def _load_lanes(builder: Any, address: Any, mask: Any) -> Any:
    pointer = builder.inttoptr(address, FLOAT_LANES.as_pointer())
    return write.llvm(builder, f"masked.load.v{LANES}f32.p0", FLOAT_LANES, pointer, I32(1), mask, write.constant(0.0))


def _store_lanes(builder: Any, address: Any, x: Any, mask: Any, add: bool) -> None:
    x = builder.fadd(x, _load_lanes(builder, address, mask)) if add else x
    pointer = builder.inttoptr(address, FLOAT_LANES.as_pointer())
    write.llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), x, pointer, I32(1), mask)


def _gemm(vectors: int, builder: Any, *arguments: Any) -> None:
    out, out_rows, out_columns, rows, a, a_rows, a_terms, depth, b, b_row, add = arguments
    last = builder.sub(rows, I64(1))  # rows past it repeat it, and are not stored
    lefts = [builder.add(a, _entry(builder, a_rows, least(builder, I64(i), last))) for i in range(TILE_ROWS)]
    lefts = [write.opaque(builder, left) for left in lefts]
    sums = Sums(builder, [out] * (TILE_ROWS * vectors), I64(0))
    with cgutils.for_range(builder, depth) as loop:
        term, row = _entry(builder, a_terms, loop.index), offset(builder, b, loop.index, b_row)
        rights = [write.load(builder, offset(builder, row, v, VECTOR)) for v in range(vectors)]
        for i, left in enumerate(lefts):
            factor = write.broadcast(builder, builder.add(left, term))
            for v, right in enumerate(rights):
                sums.add(i * vectors + v, factor, right)
    columns = [builder.add(out, _entry(builder, out_columns, v)) for v in range(vectors)]
    with builder.if_else(cgutils.is_not_null(builder, add)) as branches:
        for adding, branch in zip((True, False), branches, strict=True):
            with branch:
                for i in range(TILE_ROWS):
                    with builder.if_then(builder.icmp_signed("<", I64(i), rows), likely=True):
                        row = _entry(builder, out_rows, i)
                        for v, column in enumerate(columns):
                            at, total = builder.add(column, row), builder.load(sums.slots[i * vectors + v])
                            write.store(builder, at, builder.fadd(total, write.load(builder, at)) if adding else total)


def _add_runs(vectors: int, builder: Any, *arguments: Any) -> None:
    out, out_offsets, out_line, source, source_offsets, source_line, values, events, lines = arguments
    with cgutils.for_range(builder, events) as event:
        first_out = builder.add(out, _entry(builder, out_offsets, event.index))
        first_source = builder.add(source, _entry(builder, source_offsets, event.index))
        factor = write.broadcast(builder, offset(builder, values, event.index, 4))
        with cgutils.for_range(builder, lines) as line:
            into = write.opaque(builder, offset(builder, first_out, line.index, out_line))
            run = write.opaque(builder, offset(builder, first_source, line.index, source_line))
            sums = Sums(builder, [offset(builder, into, v, VECTOR) for v in range(vectors)], I64(1))
            for v in range(vectors):
                sums.add(v, factor, write.load(builder, offset(builder, run, v, VECTOR)))
            sums.store()


def _sum_runs(
    vectors: int, builder: Any, out: Any, source: Any, offsets: Any, values: Any, first: Any, end: Any
) -> None:
    sums = Sums(builder, [offset(builder, out, v, VECTOR) for v in range(vectors)], I64(1))
    with cgutils.for_range(builder, end, first) as event:
        run = write.opaque(builder, builder.add(source, _entry(builder, offsets, event.index)))
        factor = write.broadcast(builder, offset(builder, values, event.index, 4))
        for v in range(vectors):
            sums.add(v, factor, write.load(builder, offset(builder, run, v, VECTOR)))
    sums.store()


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """16 x 16 floats, by four perfect shuffles."""
    for _ in range(4):
        rows = [builder.shuffle_vector(rows[i], rows[i + 8], half) for i in range(8) for half in _ZIPS]
    return rows


def _to_pixels(
    builder: Any, planes: Any, plane_stride: Any, channels: Any, pixels: Any, image: Any, places: Any
) -> None:
    mask, last = _first_lanes(builder, pixels), builder.sub(channels, I64(1))
    addresses = (offset(builder, planes, least(builder, I64(c), last), plane_stride) for c in range(LANES))
    vectors = _transposed(builder, [_load_lanes(builder, address, mask) for address in addresses])
    for i in reversed(range(LANES)):  # places past the last pixel repeat it, so it must be written after them
        write.store(builder, builder.add(image, _entry(builder, places, i)), vectors[i])


def _to_planes(add: bool, builder: Any, *arguments: Any) -> None:
    planes, plane_stride, channels, pixels, image, places = arguments
    vectors = [write.load(builder, builder.add(image, _entry(builder, places, i))) for i in range(LANES)]
    mask = _first_lanes(builder, pixels)
    for c, vector in enumerate(_transposed(builder, vectors)):
        with builder.if_then(builder.icmp_signed("<", I64(c), channels), likely=True):
            _store_lanes(builder, offset(builder, planes, c, plane_stride), vector, mask, add)


def _load_evens(builder: Any, address: Any) -> Any:
    first, second = (write.load(builder, offset(builder, address, v, VECTOR)) for v in range(2))
    return builder.shuffle_vector(first, second, _EVENS)


def _even_spikes(builder: Any, address: Any) -> Any:
    pairs = write.load(builder, address, ir.VectorType(I8, 2 * LANES))
    evens = builder.shuffle_vector(pairs, pairs, _EVENS)
    return builder.icmp_unsigned("!=", evens, write.constant(0, evens.type))


def _store_pairs(builder: Any, address: Any, evens: Any, odds: Any, pairs: Any) -> None:
    for v, half in enumerate(_ZIPS):
        mask = _first_lanes(builder, offset(builder, I64(-v * LANES), pairs, 2))
        _store_lanes(
            builder, offset(builder, address, v, VECTOR), builder.shuffle_vector(evens, odds, half), mask, False
        )


def _load_spaced(builder: Any, address: Any, stride: Any) -> Any:
    vector = write.constant(0.0)
    for i in range(LANES):
        x = write.load(builder, offset(builder, address, i, stride), ir.FloatType())
        vector = builder.insert_element(vector, x, I32(i))
    return vector


gemm = one_of({v: partial(_gemm, v) for v in range(1, TILE_VECTORS + 1)}, 11)
"""Up to `TILE_ROWS` rows of a GEMM whose left operand and result are given by tables of offsets, by so many vectors:

`out[out_rows[r] + out_columns[v]] (+)= the sum over k of a[a_rows[r] + a_terms[k]] * b[k * b_row + v * VECTOR]`.
Results are added one after the other, so they may overlap.
"""
add_runs = one_of({v: partial(_add_runs, v) for v in range(1, MOST_VECTORS + 1)}, 9)
"""For each event `e`, adds `values[e]` times so many vectors at `source_offsets[e]` to those at `out_offsets[e]`.

It does so for several lines, which are `source_line` and `out_line` apart.
"""
sum_runs = one_of({v: partial(_sum_runs, v) for v in range(1, MOST_VECTORS + 1)}, 6)
"""As `add_runs` for one line, where all events add to the same vectors, which therefore stay in registers."""
TO_PLANES, ADD_TO_PLANES, TO_PIXELS = range(3)
turn = one_of(
    {TO_PLANES: partial(_to_planes, False), ADD_TO_PLANES: partial(_to_planes, True), TO_PIXELS: _to_pixels}, 6
)
"""Copies up to 16 channels of up to 16 pixels between planes and a channels-last image, whose pixels are listed."""

_INTEGER = types.int64
load_evens = write.define(FLOAT_VECTOR, (_INTEGER,), _load_evens)
even_spikes = write.define(MASK, (_INTEGER,), _even_spikes)
load_spaced = write.define(FLOAT_VECTOR, (_INTEGER, _INTEGER), _load_spaced)
load_first = write.define(FLOAT_VECTOR, (_INTEGER, _INTEGER), lambda b, at, n: _load_lanes(b, at, _first_lanes(b, n)))
store_first = write.define(
    types.void,
    (_INTEGER, FLOAT_VECTOR, _INTEGER),
    lambda b, at, x, n: _store_lanes(b, at, x, _first_lanes(b, n), False),
)
"""These two touch only the first so many floats of a vector."""
store_pairs = write.define(types.void, (_INTEGER, FLOAT_VECTOR, FLOAT_VECTOR, _INTEGER), _store_pairs)
"""Interleaves two vectors, and stores the first so many pairs."""
