"""Matrix products on rows that are given by address: sums of weight rows for sparse sources, GEMM for dense ones.

Both add the terms of each result in ascending order of source, so which one runs never changes a bit.
Widths and strides here are in bytes, unless they count sources.
"""

from typing import Any

import numpy as np
from numba import carray, uint64

from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import VECTOR, internal, record_type
from snn.kernels.cpu.simd import broadcast, fma, load, splat, store

_DEPTH = 256  # sources per GEMM block: that many vectors of weights stay in the L1 cache
_ROWS = 120  # rows per GEMM block: that many stay in the L2 cache

TASK = record_type("targets count width add a value ends depth a_step b b_row b_strip")
"""With a `depth`, a GEMM, and `a` lists the left rows. Without, a sum of events, and `a` lists their rows."""


@internal
def scatter(target: int, width: int, wiring: int, sources: int, index: Any, value: Any, events: int) -> None:
    """One row's product with weights that `Connectivity.compress` packed."""
    for j in range(0, width, VECTOR):
        store(target + j, splat(0.0))
    columns = wiring + 4 * (sources + 1)
    weights = columns + 4 * simd.read_int(columns - 4)
    for e in range(events):
        for s in range(simd.read_int(wiring + 4 * index[e]), simd.read_int(wiring + 4 * index[e] + 4)):
            out = target + 4 * simd.read_int(columns + 4 * s)
            simd.write_float(out, simd.read_float(out) + value[e] * simd.read_float(weights + 4 * s))


@internal
def _gather(
    targets: Any, top: int, bottom: int, left: int, right: int, add: bool, terms: Any, value: Any, ends: Any
) -> None:
    """`targets[r] (+)= sum of value[e] * the row at terms[e]`, over row `r`'s events.

    All targets take one strip of columns before the next, so that the strip of weights stays in the cache.
    """
    wide, zero = right - (right - left) % (4 * VECTOR), splat(0.0)
    for j in range(left, wide, 4 * VECTOR):
        first = ends[top - 1] if top else 0
        for r in range(uint64(top), uint64(bottom)):
            out, a, b, c, d = targets[r] + j, zero, zero, zero, zero
            if add:
                a, b, c, d = load(out), load(out + VECTOR), load(out + 2 * VECTOR), load(out + 3 * VECTOR)
            for e in range(uint64(first), uint64(ends[r])):
                x, at = splat(value[e]), terms[e] + j
                a, b = fma(x, load(at), a), fma(x, load(at + VECTOR), b)
                c, d = fma(x, load(at + 2 * VECTOR), c), fma(x, load(at + 3 * VECTOR), d)
            store(out, a)
            store(out + VECTOR, b)
            store(out + 2 * VECTOR, c)
            store(out + 3 * VECTOR, d)
            first = ends[r]
    for j in range(wide, right, VECTOR):
        first = ends[top - 1] if top else 0
        for r in range(uint64(top), uint64(bottom)):
            a = load(targets[r] + j) if add else zero
            for e in range(uint64(first), uint64(ends[r])):
                a = fma(splat(value[e]), load(terms[e] + j), a)
            store(targets[r] + j, a)
            first = ends[r]


@internal
def _gemm(targets: Any, first: int, count: int, left: int, right: int, add: bool, a: Any, task: Any) -> None:
    """`targets[r] (+)= sum over k of a[r][k] * b[k]`, for rows `first` to `count`.

    Six rows by one vector at a time fill 12 of AVX2's 16 registers.
    """
    zero, last, a_step, b_row = splat(0.0), count - 1, task.a_step, task.b_row
    for k in range(0, task.depth, _DEPTH):
        steps = min(_DEPTH, task.depth - k)
        for j in range(left, right, VECTOR):
            r = first
            while r < count:
                # Two rows are too few to hide the latency of an addition, so the last eight go as two fours.
                rows = 4 if count - r == 8 else min(count - r, 6)
                r1, r2, r3 = min(r + 1, last), min(r + 2, last), min(r + 3, last)  # rows past the end repeat the last
                r4, r5 = min(r + 4, last), min(r + 5, last)
                t0, t1, t2, t3, t4, t5 = targets[r], targets[r1], targets[r2], targets[r3], targets[r4], targets[r5]
                a0, a1, a2, a3, a4, a5 = a[r], a[r1], a[r2], a[r3], a[r4], a[r5]
                c0 = c1 = c2 = c3 = c4 = c5 = zero
                if add or k:
                    c0, c1, c2 = load(t0 + j), load(t1 + j), load(t2 + j)
                    c3, c4, c5 = load(t3 + j), load(t4 + j), load(t5 + j)
                x, y = k * a_step, task.b + k * b_row + j // VECTOR * task.b_strip
                if rows > 4:
                    for _ in range(steps):
                        w = load(y)
                        c0, c1 = fma(broadcast(a0 + x), w, c0), fma(broadcast(a1 + x), w, c1)
                        c2, c3 = fma(broadcast(a2 + x), w, c2), fma(broadcast(a3 + x), w, c3)
                        c4, c5 = fma(broadcast(a4 + x), w, c4), fma(broadcast(a5 + x), w, c5)
                        x, y = x + a_step, y + b_row
                    store(t5 + j, c5)
                    store(t4 + j, c4)
                elif rows > 2:
                    for _ in range(steps):
                        w = load(y)
                        simd.prefetch(y + VECTOR)
                        c0, c1 = fma(broadcast(a0 + x), w, c0), fma(broadcast(a1 + x), w, c1)
                        c2, c3 = fma(broadcast(a2 + x), w, c2), fma(broadcast(a3 + x), w, c3)
                        x, y = x + a_step, y + b_row
                else:
                    for _ in range(steps):
                        w = load(y)
                        simd.prefetch(y + VECTOR)
                        c0, c1 = fma(broadcast(a0 + x), w, c0), fma(broadcast(a1 + x), w, c1)
                        x, y = x + a_step, y + b_row
                if rows > 2:
                    store(t3 + j, c3)
                    store(t2 + j, c2)
                store(t1 + j, c1)
                store(t0 + j, c0)
                r += rows


@internal
def _share(size: int, unit: int, part: int, parts: int) -> int:
    """Where a part starts, in whole units."""
    return min((size + unit - 1) // unit * part // parts * unit, size)


def multiply(address: int, part: int, parts: int) -> None:
    """Do one part of the task at `address`: a range of rows or of columns, whichever it has more of."""
    task = carray(simd.pointer(address), 1, TASK)[0]
    count, add = task.count, task.add != 0
    targets, a = carray(simd.pointer(task.targets), count, np.int64), carray(simd.pointer(task.a), count, np.int64)
    top, bottom, left, right = 0, count, 0, task.width
    if parts > 1 and 4 * count > right:
        top, bottom = _share(count, np.int64(6), part, parts), _share(count, np.int64(6), part + 1, parts)
    elif parts > 1:
        strip = VECTOR if task.depth else 4 * VECTOR
        left, right = _share(right, strip, part, parts), _share(right, strip, part + 1, parts)
    if task.depth:
        for first in range(top, bottom, _ROWS):
            _gemm(targets, first, min(first + _ROWS, bottom), left, right, add, a, task)
    else:
        value, ends = carray(simd.pointer(task.value), 1, np.float32), carray(simd.pointer(task.ends), 1, np.int64)
        _gather(targets, top, bottom, left, right, add, a, value, ends)
