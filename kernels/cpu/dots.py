"""Chosen entries of a matrix product, each as one dot product. This is known as a sampled product, or SDDMM.

An entry belongs to a row and a column. Long dot products are cut into panels, so that a panel of one column's weights
stays in registers for all of its entries, and the same panel of all the rows stays in the L1 cache.
Addresses and lengths are in bytes.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from snn.kernels.cpu import instructions as write
from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import VECTOR, internal
from snn.kernels.cpu.processor import HAS_AVX512
from snn.kernels.cpu.records import record_type
from snn.kernels.cpu.simd import read_word
from snn.kernels.cpu.tiles import PRECISIONS, multiply_add, offset, one_of
from snn.kernels.fused.padding import LANES
from snn.kernels.private.numba import cgutils

LENGTHS = (4, 8, 12, 16) if HAS_AVX512 else (2, 4, 6)
"""The vectors that a panel may have: multiples of the first."""
_CHAINS = 2 if HAS_AVX512 else 1  # separate sums, so that none waits for its last addition
_AHEAD = 2  # how many columns before their use the weights are fetched


class Dots(NamedTuple):
    """`targets[r][c] += a[r] . b[c]`, for each listed column `c` and each of its chosen rows `r`."""

    method: int
    """As in `products.Task`."""
    targets: int
    """The list of the addresses of `rows` rows."""
    rows: int
    columns: int
    """The list of the columns that have a chosen row."""
    chosen: int
    """The list of each such column's rows, as the bits of a word."""
    listed: int
    """The length of both lists, which have a few entries to spare."""
    a: int
    """(panels, rows, length), contiguous."""
    b: int
    """(panels, all columns, length), contiguous."""
    b_panel: int
    panels: int
    length: int
    """So many vectors as one of `LENGTHS`. Past the end of a dot product, both operands hold zeros."""
    pairs: bool
    """Whether the operands hold pairs of bfloat16 values."""


DOTS = record_type(Dots)


def _total(builder: Any, x: Any) -> Any:
    """The sum of a vector's lanes, by adding its halves again and again."""
    while half := x.type.count // 2:
        x = builder.fadd(*(write.lanes(builder, x, x, range(first, first + half)) for first in (0, half)))
    return builder.extract_element(x, write.I32(0))


def _column(vectors: int, pairs: bool, builder: Any, *arguments: Any) -> None:
    """Adds one panel's dot products to a column's entries. At least one row is `chosen`."""
    weights, later, chosen, a, targets, column = arguments
    held = [write.load(builder, offset(builder, weights, v, VECTOR)) for v in range(vectors)]
    for v in range(vectors):
        write.prefetch(builder, offset(builder, later, v, VECTOR))
    left, loop, done = cgutils.alloca_once_value(builder, chosen), *(builder.append_basic_block() for _ in range(2))
    builder.branch(loop)
    builder.position_at_end(loop)
    bits = builder.load(left)
    r = builder.cttz(bits, ir.IntType(1)(1))
    row, sums = write.opaque(builder, offset(builder, a, r, vectors * VECTOR)), [write.constant(0.0)] * _CHAINS
    for v, weight in enumerate(held):
        x = write.load(builder, offset(builder, row, v, VECTOR))
        sums[v % _CHAINS] = multiply_add(builder, weight, x, sums[v % _CHAINS], pairs)
    target = offset(builder, write.load(builder, offset(builder, targets, r, 8), write.I64), column, 4)
    total = _total(builder, reduce(builder.fadd, sums))
    write.store(builder, target, builder.fadd(write.load(builder, target, ir.FloatType()), total))
    builder.store(bits := builder.and_(bits, builder.sub(bits, write.I64(1))), left)
    builder.cbranch(cgutils.is_not_null(builder, bits), loop, done)
    builder.position_at_end(done)


def _choices(builder: Any, out: Any, flags: Any, rows: Any, first: Any) -> None:
    """For 16 columns from `first`, writes a word whose bit `r` is the byte, 0 or 1, of row `r` in the list `flags`."""
    words = ir.VectorType(write.I64, LANES)
    slot = cgutils.alloca_once_value(builder, write.constant(0, words))
    with cgutils.for_range(builder, rows) as loop:
        last_first = builder.sub(builder.sub(rows, write.I64(1)), loop.index)
        row = write.load(builder, offset(builder, flags, last_first, 8), write.I64)
        found = builder.zext(write.load(builder, builder.add(row, first), ir.VectorType(write.I8, LANES)), words)
        builder.store(builder.add(builder.shl(builder.load(slot), write.constant(1, words)), found), slot)
    write.store(builder, out, builder.load(slot))


_add_column = one_of({2 * v + p: partial(_column, v, p) for v in LENGTHS for p in PRECISIONS}, 6)
_write_choices = write.define(types.void, (types.int64,) * 4, _choices)


@internal
def choose(task: Any, flags: int, columns: int) -> int:
    """Fills the task's lists from a list of rows of padded bytes. Returns how many entries are chosen."""
    listed, entries = 0, 0
    for first in range(0, columns, LANES):
        words = task.chosen + 8 * first
        _write_choices(words, flags, task.rows, first)
        for k in range(min(LANES, columns - first)):
            bits = read_word(words + 8 * k)
            simd.write_word(task.chosen + 8 * listed, bits)
            simd.write_word(task.columns + 8 * listed, first + k)
            listed += bits != 0
            entries += simd.count_bits(bits)
    task.listed = listed
    return entries


@internal
def add_dots(task: Any, part: int, parts: int) -> None:
    """Does one part of the listed columns."""
    first, end = task.listed * part // parts, task.listed * (part + 1) // parts
    targets, columns, chosen, length = task.targets, task.columns, task.chosen, task.length
    case = 2 * (length // VECTOR) + task.pairs
    for panel in range(task.panels):
        a, b = task.a + panel * task.rows * length, task.b + panel * task.b_panel
        for n in range(first, end):
            column, later = read_word(columns + 8 * n), read_word(columns + 8 * (n + _AHEAD))
            _add_column(case, (b + column * length, b + later * length, read_word(chosen + 8 * n), a, targets, column))
