"""Matrix products on rows that are given by address: sums of weight rows for sparse sources, GEMM for dense ones.

Both add the terms of each result in ascending order of source, so which one runs never changes a bit.
Widths and strides here are in bytes, unless they count sources.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from snn.kernels.cpu import dots, simd, tiles
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal
from snn.kernels.cpu.processor import HAS_AVX512
from snn.kernels.cpu.records import record_type
from snn.kernels.cpu.simd import read_word

_DEPTH = 1024  # sources per GEMM block
_ROWS = 120  # rows per GEMM block: that many stay in the L2 cache
_STRIPS = 4 if HAS_AVX512 else 1  # of 16 columns, which all rows take before the next ones


class Method(IntEnum):
    """How a task is done."""

    EVENTS = 0
    GEMM = 1
    BFLOAT16_GEMM = 2
    """Both operands hold pairs of bfloat16 values for neighbouring sources, and `depth` counts the pairs."""
    DOTS = 3
    """The task's memory holds a `dots.Dots` instead."""


class Task(NamedTuple):
    """`targets[r] (+)= a[r] @ b`, as a GEMM or as a sum of events. Threads can share it in parts."""

    method: Method
    targets: int
    """The list of the addresses of `rows` rows, each `width` long."""
    rows: int
    width: int
    add: bool
    a: int
    """For a GEMM, the list of the left rows' addresses. For events, the list of their rows' offsets from `b`."""
    value: int
    """The list of the events' values, or 0 if all are one."""
    ends: int
    """The list of where each target's events end."""
    depth: int
    """The number of sources of a GEMM."""
    a_step: int
    b: int
    b_row: int
    b_strip: int
    """From one strip of 16 columns of `b` to the next."""


TASK = record_type(Task)


@internal
def _gather(top: int, bottom: int, left: int, right: int, task: Any) -> None:
    """`targets[r] (+)= sum of value[e] * the row at b + a[e]`, over row `r`'s events.

    All targets take one strip of columns before the next, so that the strip of weights stays in the cache.
    """
    targets, ends, terms, values, add = task.targets, task.ends, task.a, task.value, task.add
    j = left
    while j < right:
        rest = min((right - j) // VECTOR, tiles.LONGEST_SUM)
        vectors = 16 if rest >= 16 else 8 if rest >= 8 else min(rest, 4)
        case = 2 * vectors + (values != 0)
        origin, first = task.b + j, read_word(ends + 8 * top - 8) if top else 0
        for r in range(top, bottom):
            target, later = read_word(targets + 8 * r), read_word(targets + 8 * min(r + 3, bottom - 1))
            end = read_word(ends + 8 * r)
            tiles.sparse(case, (target + j, later + j, origin, terms, values, first, end, add))
            first = end
        j += vectors * VECTOR


@inlined
def _tile_rows(left: int) -> int:
    """How many of the rows that are left to take next, so that the rest make whole tiles too."""
    fewest = (left + 5) // 6
    if left >= 5 * fewest:
        return 6 if left > 5 * fewest else 5
    return 6 if left > 7 else 5 if left == 7 else 3 if left == 3 else 2


@internal
def _gemm(top: int, bottom: int, left: int, right: int, task: Any) -> None:
    """`targets[r] (+)= sum over k of a[r][k] * b[k]`, for rows `top` to `bottom`."""
    first, last = left // VECTOR, right // VECTOR - 1
    precision = 64 if task.method == Method.BFLOAT16_GEMM else 0
    for k in range(0, task.depth, _DEPTH):
        steps, add, x, y = min(_DEPTH, task.depth - k), task.add | k, k * task.a_step, task.b + k * task.b_row
        for strip in range(first, last + 1, _STRIPS):
            r = top
            while r < bottom:
                rows = _tile_rows(bottom - r)
                vectors = (4 if last - strip > 1 else last - strip + 1) if HAS_AVX512 else 6 // rows
                if HAS_AVX512 or rows > 3 or (strip - first) % vectors == 0:
                    place = task.targets + 8 * r, task.a + 8 * r, bottom - 1 - r, strip, last
                    case = precision + 8 * rows + vectors
                    tiles.dense(case, (*place, x, task.a_step, y, task.b_row, task.b_strip, steps, add))
                r += rows


@internal
def _share(size: int, unit: int, part: int, parts: int) -> int:
    """Where a part starts, in whole units."""
    return min((size + unit - 1) // unit * part // parts * unit, size)


def multiply(address: int, part: int, parts: int) -> None:
    """Do one part of the task at `address`: a range of rows or of columns, whichever it has more of."""
    task = carray(simd.pointer(address), 1, TASK)[0]
    if task.method == Method.DOTS:
        dots.add_dots(carray(simd.pointer(address), 1, dots.DOTS)[0], part, parts)
        return
    count, is_gemm = task.rows, task.method != Method.EVENTS
    top, bottom, left, right = 0, count, 0, task.width
    if parts > 1 and 4 * count > right:
        top, bottom = _share(count, np.int64(6), part, parts), _share(count, np.int64(6), part + 1, parts)
    elif parts > 1:
        strip = _STRIPS * VECTOR if is_gemm else 4 * VECTOR
        left, right = _share(right, strip, part, parts), _share(right, strip, part + 1, parts)
    if is_gemm:
        for first in range(top, bottom, _ROWS):
            _gemm(first, min(first + _ROWS, bottom), left, right, task)
    else:
        _gather(top, bottom, left, right, task)
