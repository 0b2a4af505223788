"""Chosen entries of a matrix product, each as one dot product. This is known as a sampled product, or SDDMM.

An entry belongs to a row and a column. A column's entries are done four at a time, which share the loads of its
weights. Long dot products are cut into panels, so that one panel of all the rows stays in the L1 cache.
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

GROUP = 4
"""Entries at a time."""
UNROLLED = 2 if HAS_AVX512 else 1
"""Vectors at a time, each with sums of its own, so that no sum waits for its last addition."""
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
    """A multiple of `UNROLLED` vectors. Past the end of a dot product, both operands hold zeros."""
    pairs: bool
    """Whether the operands hold pairs of bfloat16 values."""


DOTS = record_type(Dots)


def _totals(builder: Any, sums: list[Any]) -> Any:
    """One vector of the totals of four vectors. Each step adds halves, of two vectors at once while there are two."""

    def fold(a: Any, b: Any, half: int, count: int) -> Any:
        places = [i for i in range(count) if not i & half]
        return builder.fadd(*(write.lanes(builder, a, b, [i + shift for i in places]) for shift in (0, half)))

    x = fold(fold(sums[0], sums[1], 8, 2 * LANES), fold(sums[2], sums[3], 8, 2 * LANES), 4, 2 * LANES)
    x = fold(x, x, 2, LANES)
    return fold(x, x, 1, LANES // 2)


def _group(pairs: bool, builder: Any, *arguments: Any) -> None:
    """Adds the dot products of `weights` with four rows to four floats. A row may repeat, with its float."""
    weights, later, length, rows, targets = *arguments[:3], arguments[3:7], arguments[7:]
    slots = [[cgutils.alloca_once_value(builder, write.constant(0.0)) for _ in range(UNROLLED)] for _ in rows]
    with cgutils.for_range_slice(builder, write.I64(0), length, write.I64(UNROLLED * VECTOR)) as (j, _):
        j = write.opaque(builder, j)  # one offset for all rows, where LLVM would advance an address for each
        for v in range(UNROLLED):
            write.prefetch(builder, offset(builder, builder.add(later, j), v, VECTOR))
            w, *xs = (write.load(builder, offset(builder, builder.add(at, j), v, VECTOR)) for at in (weights, *rows))
            for x, slot in zip(xs, slots, strict=True):
                builder.store(multiply_add(builder, w, x, builder.load(slot[v]), pairs), slot[v])
    totals = _totals(builder, [reduce(builder.fadd, map(builder.load, slot)) for slot in slots])
    olds = [write.load(builder, target, ir.FloatType()) for target in targets]
    for i, (target, old) in enumerate(zip(targets, olds, strict=True)):
        write.store(builder, target, builder.fadd(old, builder.extract_element(totals, write.I32(i))))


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


_add_group = one_of({int(pairs): partial(_group, pairs) for pairs in PRECISIONS}, 3 + 2 * GROUP)
_write_choices = write.define(types.void, (types.int64,) * 4, _choices)


@internal
def choose(task: Any, flags: int, columns: int) -> int:
    """Fills the task's lists from a list of rows of padded bytes. Returns how many groups of entries there are."""
    listed, groups = 0, 0
    for first in range(0, columns, LANES):
        words = task.chosen + 8 * first
        _write_choices(words, flags, task.rows, first)
        for k in range(min(LANES, columns - first)):
            bits = read_word(words + 8 * k)
            simd.write_word(task.chosen + 8 * listed, bits)
            simd.write_word(task.columns + 8 * listed, first + k)
            listed += bits != 0
            groups += (simd.count_bits(bits) + GROUP - 1) // GROUP
    task.listed = listed
    return groups


@internal
def add_dots(task: Any, part: int, parts: int) -> None:
    """Does one part of the listed columns. The choice is random, so nothing here branches on it."""
    first, end = task.listed * part // parts, task.listed * (part + 1) // parts
    targets, columns, chosen, length, pairs = task.targets, task.columns, task.chosen, task.length, task.pairs
    for panel in range(task.panels):
        a, b = task.a + panel * task.rows * length, task.b + panel * task.b_panel
        n, bits = first, read_word(chosen + 8 * first)
        while n < end:
            column, later = read_word(columns + 8 * n), read_word(columns + 8 * (n + _AHEAD))
            second = bits & (bits - 1)
            third = second & (second - 1)
            fourth = third & (third - 1)
            # A group that is not full repeats its first row.
            p, q = simd.lowest_bit(bits), simd.lowest_bit(simd.or_else(second, bits))
            r, s = simd.lowest_bit(simd.or_else(third, bits)), simd.lowest_bit(simd.or_else(fourth, bits))
            rows = a + p * length, a + q * length, a + r * length, a + s * length
            t, u = read_word(targets + 8 * p) + 4 * column, read_word(targets + 8 * q) + 4 * column
            v, w = read_word(targets + 8 * r) + 4 * column, read_word(targets + 8 * s) + 4 * column
            _add_group(pairs, (b + column * length, b + later * length, length, *rows, t, u, v, w))
            bits, following = fourth & (fourth - 1), read_word(chosen + 8 * n + 8)
            n += bits == 0
            bits = simd.or_else(bits, following)
