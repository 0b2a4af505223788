"""The innermost loops of convolution and pooling, as LLVM IR. Addresses, offsets and strides are in bytes."""

from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types

from snn.kernels.cpu import instructions as write
from snn.kernels.cpu.instructions import FLOAT_LANES, I32, I64, INT_LANES
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.simd import FLOAT_VECTOR
from snn.kernels.cpu.tiles import Sums, least, offset, one_of
from snn.kernels.fused.padding import LANES
from snn.kernels.private.numba import cgutils

TILE_ROWS, TILE_VECTORS = (8, 2) if binding.get_host_cpu_features().get("avx512f") else (6, 1)
"""The sums of a GEMM that the registers hold. The shape changes no bit."""
MOST_VECTORS = 12
"""The longest run that `add_runs` takes."""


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
    out, out_offsets, source, source_offsets, values, events = arguments
    with cgutils.for_range(builder, events) as loop:
        into = write.opaque(builder, builder.add(out, _entry(builder, out_offsets, loop.index)))
        run = write.opaque(builder, builder.add(source, _entry(builder, source_offsets, loop.index)))
        factor = write.broadcast(builder, offset(builder, values, loop.index, 4))
        for v in range(vectors):
            at, term = offset(builder, into, v, VECTOR), write.load(builder, offset(builder, run, v, VECTOR))
            write.store(builder, at, write.math(builder, "fmuladd", factor, term, write.load(builder, at)))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """16 x 16 floats, by four perfect shuffles."""
    halves = [ir.Constant(INT_LANES, [half + i // 2 + i % 2 * LANES for i in range(LANES)]) for half in (0, 8)]
    for _ in range(4):
        rows = [builder.shuffle_vector(rows[i], rows[i + 8], half) for i in range(8) for half in halves]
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
    return builder.shuffle_vector(first, second, ir.Constant(INT_LANES, list(range(0, 2 * LANES, 2))))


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
add_runs = one_of({v: partial(_add_runs, v) for v in range(1, MOST_VECTORS + 1)}, 6)
"""For each event `e`, adds `values[e]` times so many vectors at `source_offsets[e]` to those at `out_offsets[e]`."""
TO_PLANES, ADD_TO_PLANES, TO_PIXELS = range(3)
turn = one_of(
    {TO_PLANES: partial(_to_planes, False), ADD_TO_PLANES: partial(_to_planes, True), TO_PIXELS: _to_pixels}, 6
)
"""Copies up to 16 channels of up to 16 pixels between planes and a channels-last image, whose pixels are listed."""

_INTEGER = types.int64
load_evens = write.define(FLOAT_VECTOR, (_INTEGER,), _load_evens)
load_spaced = write.define(FLOAT_VECTOR, (_INTEGER, _INTEGER), _load_spaced)
load_first = write.define(FLOAT_VECTOR, (_INTEGER, _INTEGER), lambda b, at, n: _load_lanes(b, at, _first_lanes(b, n)))
store_first = write.define(
    types.void,
    (_INTEGER, FLOAT_VECTOR, _INTEGER),
    lambda b, at, x, n: _store_lanes(b, at, x, _first_lanes(b, n), False),
)
"""These two touch only the first so many floats of a vector."""
