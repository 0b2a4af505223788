"""Reads rows of sources, given by address: lists their events, or copies them as floats."""

from typing import Any

import numba
from numba import uint64

from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import inlined, internal
from snn.kernels.cpu.simd import load, splat, store

BOOLEANS, FLOATS = 0, 4
"""A row's `item` is one of these, or 1 for counts in bytes."""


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

    Booleans get no `value`. Spikes are random, so a branch on them is mispredicted. Neither pass has one: the first
    keeps the nonzero words of bits, and the second takes one bit from them at each turn.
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
    if item != BOOLEANS:
        for r in range(count):
            for e in range(uint64(ends[r - 1] if r else 0), uint64(ends[r])):
                value[e] = _read(rows[r], index[e], item)
    return True


@internal
def sort_by_source(
    rows: Any,
    count: int,
    sources: int,
    item: int,
    index: Any,
    value: Any,
    ends: Any,
    terms: Any,
    weights: Any,
    starts: Any,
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
        row = rows[r]
        for e in range(uint64(first), uint64(ends[r])):
            k = uint64(index[e])
            slot = uint64(starts[k])
            terms[slot], starts[k] = row, slot + uint64(1)
            if item != BOOLEANS:
                weights[slot] = value[e]
        first = ends[r]


@internal
def copy_rows(targets: Any, rows: Any, count: int, sources: int, item: int, cells: int, add: bool, gap: int) -> None:
    """`targets[r] (+)= rows[r]` as floats, with vectors `gap` bytes apart. A single source is copied to every cell."""
    for r in range(count):
        out, row, whole = targets[r], rows[r], sources - sources % 16
        for k in range(0, whole, 16):
            x = load(row + 4 * k) if item == FLOATS else simd.load_bytes(row + k)
            if item == BOOLEANS:
                x = simd.where(simd.lt(splat(0.0), x), splat(1.0), x)
            store(out, simd.add(x, load(out)) if add else x)
            out += gap
        for k in range(whole, sources):
            y = _read(row, k, item)
            simd.write_float(out, y + simd.read_float(out) if add else y)
            out += 4
        if sources < cells:
            x = splat(simd.read_float(targets[r]))
            for k in range((cells + 15) // 16):
                store(targets[r] + k * gap, x)
