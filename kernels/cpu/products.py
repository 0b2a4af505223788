"""Matrix products on rows that are given by address: sums of weight rows for sparse sources, GEMM for dense ones.

Both add the terms of each result in ascending order of source, so which one runs never changes a bit.
Widths and strides here are in bytes, unless they count sources.
"""

from typing import Any

import numba
from numba import uint64

from snn.kernels.cpu import simd
from snn.kernels.cpu.simd import fma, load, splat, store

VECTOR = 64
BOOLEANS, FLOATS = 0, 4
"""A row's `item` is one of these, or 1 for counts in bytes."""
_DEPTH = 256  # sources per GEMM block: that many vectors of weights stay in the L1 cache

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
internal = numba.njit(**_OPTIONS)
"""For functions that only compiled code calls."""
inlined = numba.njit(forceinline=True, **_OPTIONS)


@inlined
def _read(row: int, k: int, item: int) -> Any:
    if item == FLOATS:
        return simd.read_float(row + 4 * k)
    byte = simd.read_byte(row + k)
    return numba.float32(min(byte, 1) if item == BOOLEANS else byte)  # some libraries store true as 255


@inlined
def _nonzero(row: int, k: int, sources: int, item: int) -> int:
    """Which of sources `[k, k + 64)` are not zero, as bits. Overlapping loads keep it from reading past the row."""
    if sources >= 64:
        at = min(k, sources - 64)
        return simd.high_bits(simd.floats64(row + 4 * at) if item == FLOATS else simd.bytes64(row + at), k - at)
    bits = 0
    if sources >= 16:
        for j in range(0, sources, 16):
            at = min(j, sources - 16)
            bits |= (simd.floats16(row + 4 * at) if item == FLOATS else simd.bytes16(row + at)) << at
    else:
        for j in range(sources):
            bits |= (_read(row, j, item) != 0) << j
    return bits


@internal
def find_events(
    rows: Any,
    count: int,
    sources: int,
    item: int,
    limit: int,
    index: Any,
    value: Any,
    ends: Any,
    words: Any,
    firsts: Any,
) -> bool:
    """List the nonzero entries of `count` rows. Row `r` has those before `ends[r]`. Gives up past `limit`.

    Spikes are random, so a branch on them is mispredicted. Neither pass has one: the first keeps the nonzero words
    of bits, and the second takes one bit from them at each turn.
    """
    total, n = 0, uint64(0)
    for r in range(count):
        for k in range(0, sources, 64):
            bits = _nonzero(rows[r], k, sources, item)
            words[n], firsts[n] = bits, k
            n += uint64(bits != 0)
            total += simd.count_bits(bits)
        ends[r] = total
        if total > limit:
            return False
    n, bits = uint64(0), words[0]
    for e in range(uint64(total)):
        index[e] = firsts[n] + simd.lowest_bit(bits)
        following = words[n + uint64(1)]
        bits &= bits - 1
        n += uint64(bits == 0)
        bits = simd.or_else(bits, following)
    if item == BOOLEANS:
        for e in range(uint64(total)):
            value[e] = 1
    else:
        for r in range(count):
            for e in range(uint64(ends[r - 1] if r else 0), uint64(ends[r])):
                value[e] = _read(rows[r], index[e], item)
    return True


@internal
def gather(targets: Any, count: int, width: int, add: bool, terms: Any, value: Any, ends: Any) -> None:
    """`targets[r] (+)= sum of value[e] * the row at terms[e]`, over row `r`'s events.

    All targets take one strip of columns before the next, so that the strip of weights stays in the cache.
    """
    wide, zero = width - width % (4 * VECTOR), splat(0.0)
    for j in range(0, wide, 4 * VECTOR):
        first = 0
        for r in range(count):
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
    for j in range(wide, width, VECTOR):
        first = 0
        for r in range(count):
            a = load(targets[r] + j) if add else zero
            for e in range(uint64(first), uint64(ends[r])):
                a = fma(splat(value[e]), load(terms[e] + j), a)
            store(targets[r] + j, a)
            first = ends[r]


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
def gemm(
    targets: Any, count: int, width: int, add: bool, a: int, a_row: int, a_step: int, b: int, b_row: int, depth: int
) -> None:
    """`targets[r] (+)= sum over k of a[r, k] * b[k]`, six rows by one vector at a time: 12 of AVX2's 16 registers."""
    zero, last = splat(0.0), count - 1
    for k in range(0, depth, _DEPTH):
        steps = min(_DEPTH, depth - k)
        for j in range(0, width, VECTOR):
            for r in range(0, count, 6):
                # Rows past the end repeat the last one.
                r1, r2, r3, r4, r5 = (
                    min(r + 1, last),
                    min(r + 2, last),
                    min(r + 3, last),
                    min(r + 4, last),
                    min(r + 5, last),
                )
                t0, t1, t2, t3, t4, t5 = targets[r], targets[r1], targets[r2], targets[r3], targets[r4], targets[r5]
                c0 = c1 = c2 = c3 = c4 = c5 = zero
                if add or k:
                    c0, c1, c2 = load(t0 + j), load(t1 + j), load(t2 + j)
                    c3, c4, c5 = load(t3 + j), load(t4 + j), load(t5 + j)
                x, y = a + r * a_row + k * a_step, b + k * b_row + j
                o1, o2, o3, o4, o5 = (
                    (r1 - r) * a_row,
                    (r2 - r) * a_row,
                    (r3 - r) * a_row,
                    (r4 - r) * a_row,
                    (r5 - r) * a_row,
                )
                if count - r > 2:
                    for _ in range(steps):
                        w = load(y)
                        c0, c1 = fma(splat(simd.read_float(x)), w, c0), fma(splat(simd.read_float(x + o1)), w, c1)
                        c2, c3 = fma(splat(simd.read_float(x + o2)), w, c2), fma(splat(simd.read_float(x + o3)), w, c3)
                        c4, c5 = fma(splat(simd.read_float(x + o4)), w, c4), fma(splat(simd.read_float(x + o5)), w, c5)
                        x, y = x + a_step, y + b_row
                    store(t5 + j, c5)
                    store(t4 + j, c4)
                    store(t3 + j, c3)
                    store(t2 + j, c2)
                else:
                    for _ in range(steps):
                        w = load(y)
                        simd.prefetch(y + VECTOR)
                        c0, c1 = fma(splat(simd.read_float(x)), w, c0), fma(splat(simd.read_float(x + o1)), w, c1)
                        x, y = x + a_step, y + b_row
                store(t1 + j, c1)
                store(t0 + j, c0)


@internal
def copy_rows(targets: Any, rows: Any, count: int, sources: int, item: int, cells: int, add: bool) -> None:
    """`targets[r] (+)= rows[r]` as floats. A single source is copied to every cell."""
    for r in range(count):
        out, row, whole = targets[r], rows[r], sources - sources % 16
        for k in range(0, whole, 16):
            x = load(row + 4 * k) if item == FLOATS else simd.load_bytes(row + k)
            if item == BOOLEANS:
                x = simd.where(simd.lt(splat(0.0), x), splat(1.0), x)
            store(out + 4 * k, simd.add(x, load(out + 4 * k)) if add else x)
        for k in range(whole, sources):
            y = _read(row, k, item)
            simd.write_float(out + 4 * k, y + simd.read_float(out + 4 * k) if add else y)
        if sources < cells:
            x = splat(simd.read_float(out))
            for k in range(0, cells, 16):
                store(out + 4 * k, x)


@internal
def sort_by_source(
    rows: Any, count: int, sources: int, index: Any, value: Any, ends: Any, terms: Any, weights: Any, starts: Any
) -> None:
    """Regroup events by source, as (row address, value) pairs. Source `k` has those before `starts[k]`."""
    for k in range(sources):
        starts[k] = 0
    for e in range(ends[count - 1]):
        starts[uint64(index[e])] += 1
    total = 0
    for k in range(sources):
        starts[k], total = total, total + starts[k]
    first = 0
    for r in range(count):
        for e in range(uint64(first), uint64(ends[r])):
            k = uint64(index[e])
            slot = uint64(starts[k])
            terms[slot], weights[slot] = rows[r], value[e]
            starts[k] += 1
        first = ends[r]
