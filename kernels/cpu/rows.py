"""Reads rows of sources, given by address: lists their events, or copies them as floats."""

from typing import Any

import numba
import numpy as np
from numba import uint64

from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal
from snn.kernels.cpu.processor import HAS_BYTE_COMPRESS
from snn.kernels.cpu.records import BITS, BOOLEANS, FLOATS
from snn.kernels.cpu.simd import load, splat, store

_AHEAD_ROWS = 8  # inputs come from main memory, so each row is asked for this long before it is read


@inlined
def read_element(row: int, k: int, element: int) -> Any:
    """Source `k` of the row at an address, as a float."""
    if element == FLOATS:
        return simd.read_float(row + 4 * k)
    byte = simd.read_byte(row + k)
    return numba.float32(min(byte, 1) if element == BOOLEANS else byte)  # some libraries store true as 255


@inlined
def read_index(array: int, size: int, k: int) -> np.int64:
    """Element `k` of an array of integers of `size` bytes."""
    if size == 1:
        return np.int64(simd.read_byte(array + k))
    return np.int64(simd.read_short(array + 2 * k)) if size == 2 else np.int64(simd.read_int(array + 4 * k))


@inlined
def _read_vector(row: int, k: int, element: int) -> Any:
    """Sources `[k, k + 16)`, as floats."""
    x = load(row + 4 * k) if element == FLOATS else simd.load_bytes(row + k)
    return simd.where(simd.lt(splat(0.0), x), splat(1.0), x) if element == BOOLEANS else x


@inlined
def nonzero_bits(row: int, k: int, sources: int, element: int) -> int:
    """Which of sources `[k, k + 64)` are not zero, as bits. Overlapping loads keep it from reading past the row."""
    if sources >= 64:
        at = min(k, sources - 64)
        return simd.high_bits(simd.floats64(row + 4 * at) if element == FLOATS else simd.bytes64(row + at), k - at)
    bits = 0
    if sources >= 16:
        for j in range(0, sources, 16):
            at = min(j, sources - 16)
            bits |= (simd.floats16(row + 4 * at) if element == FLOATS else simd.bytes16(row + at)) << at
    else:
        for j in range(sources):
            bits |= (read_element(row, j, element) != 0) << j
    return bits


@inlined
def _list_by_compressing(lists: Any, rows: Any, count: int, sources: int, element: int, limit: int) -> bool:
    """One instruction lists the places of up to 8 events in a word of bits."""
    index, total, size = lists.index.ctypes.data, 0, max(element, 1)
    for r in range(count):
        row, later = rows[r], rows[min(r + _AHEAD_ROWS, count - 1)]
        for k in range(0, sources, 64):
            simd.prefetch(later + k * size)
            bits = nonzero_bits(row, k, sources, element)
            simd.list_bits(index + 8 * total, bits, k)
            end = total + simd.count_bits(bits)
            while total + 8 < end:
                total += 8
                bits &= -2 << (simd.read_word(index + 8 * total - 8) - k)
                simd.list_bits(index + 8 * total, bits, k)
            total = end
        lists.ends[r] = total
        if total > limit:
            return False
    return True


@inlined
def _list_bit_by_bit(lists: Any, rows: Any, count: int, sources: int, element: int, limit: int) -> bool:
    """The first pass keeps the nonzero words of bits, and the second takes one bit from them at each turn."""
    index, words, firsts = lists.index, lists.terms, lists.firsts
    total, n, size = 0, uint64(0), max(element, 1)
    for r in range(count):
        row, later = rows[r], rows[min(r + _AHEAD_ROWS, count - 1)]
        for k in range(0, sources, 64):
            simd.prefetch(later + k * size)
            bits = nonzero_bits(row, k, sources, element)
            words[n], firsts[n] = bits, k
            n += uint64(bits != 0)
            total += simd.count_bits(bits)
        lists.ends[r] = total
        if total > limit:
            return False
    n, bits = uint64(0), words[0]
    for e in range(uint64(total)):
        index[e] = firsts[n] + simd.lowest_bit(bits)
        following = words[n + uint64(1)]
        bits &= bits - 1
        n += uint64(bits == 0)
        bits = simd.or_else(bits, following)
    return True


_list_events = _list_by_compressing if HAS_BYTE_COMPRESS else _list_bit_by_bit


@internal
def find_events(lists: Any, rows: Any, count: int, sources: int, element: int, limit: int) -> bool:
    """Lists the nonzero entries of `count` rows, in `lists.index` and `lists.value`. Gives up past `limit`.

    Row `r` has the events before `lists.ends[r]`. Booleans get no `value`. `lists.index` needs 8 entries to spare.
    Spikes are random, so a branch on each of them would be mispredicted, and neither way of listing them has one.
    """
    if not _list_events(lists, rows, count, sources, element, limit):
        return False
    index, value, ends = lists.index, lists.value, lists.ends
    if element != BOOLEANS:
        for r in range(count):
            for e in range(uint64(ends[r - 1] if r else 0), uint64(ends[r])):
                value[e] = read_element(rows[r], index[e], element)
    return True


@internal
def list_spikes(index: Any, row: int, sources: int, element: int) -> int:
    """Lists the spikes in one row of bits or booleans, and returns their number. `index` needs 512 entries to spare.

    It looks at 64 words of bits at a time, and visits only those that are not zero.
    """
    count, words = uint64(0), (sources + 63) // 64
    for first in range(0, words, 64):
        found = 0
        for k in range(first, min(first + 64, words), 8 if element == BITS else 1):
            seen = simd.words8(row + 8 * k) if element == BITS else nonzero_bits(row, 64 * k, sources, element) != 0
            found |= seen << (k - first)
        while found:
            k, found = first + simd.lowest_bit(found), found & (found - 1)
            bits = simd.read_word(row + 8 * k) if element == BITS else nonzero_bits(row, 64 * k, sources, element)
            while bits:
                index[count] = 64 * k + simd.lowest_bit(bits)
                count, bits = count + uint64(1), bits & (bits - 1)
    while count and index[count - uint64(1)] >= sources:  # a row's padding can hold anything
        count -= uint64(1)
    return int(numba.int64(count))


@inlined
def list_row(lists: Any, row: int, sources: int, element: int) -> int:
    """Lists the events in one row of any element, and returns their number. `event_value` gives their values."""
    if element <= BOOLEANS:
        return list_spikes(lists.index, row, sources, element)
    lists.spare[0] = row
    find_events(lists, lists.spare, np.int64(1), sources, element, sources)
    return lists.ends[0]


@inlined
def event_value(lists: Any, event: int, element: int) -> Any:
    return np.float32(1) if element <= BOOLEANS else lists.value[event]


@internal
def sort_by_source(lists: Any, count: int, sources: int, element: int) -> None:
    """Regroups the listed events by source, with a counting sort. Source `k` then has those before `lists.spare[k]`.

    Each becomes the address of its row of `lists.targets`, in `lists.terms`, and its value, in `lists.sorted_value`.
    """
    rows, index, value, ends = lists.targets, lists.index, lists.value, lists.ends
    terms, weights, starts = lists.terms, lists.sorted_value, lists.spare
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
            if element != BOOLEANS:
                weights[slot] = value[e]
        first = ends[r]


@inlined
def clear_row(row: int, cells: int) -> None:
    """Zeroes a row of floats, with its padding."""
    for k in range(0, 4 * cells, VECTOR):
        store(row + k, splat(0.0))


@internal
def copy_rows(targets: Any, rows: Any, count: int, sources: int, element: int, cells: int, add: bool, gap: int) -> None:
    """`targets[r] (+)= rows[r]` as floats, with vectors `gap` bytes apart. A single source is copied to every cell."""
    for r in range(count):
        out, row, whole = targets[r], rows[r], sources - sources % 16
        if sources < cells:
            x = splat(read_element(row, 0, element))
            for k in range((cells + 15) // 16):
                store(out + k * gap, simd.add(x, load(out + k * gap)) if add else x)
            continue
        for k in range(0, whole, 16):
            x = _read_vector(row, k, element)
            store(out, simd.add(x, load(out)) if add else x)
            out += gap
        for k in range(whole, sources):
            y = read_element(row, k, element)
            simd.write_float(out, y + simd.read_float(out) if add else y)
            out += 4


@internal
def copy_floats(out: int, row: int, sources: int, element: int) -> None:
    """Copies one row as floats, touching nothing past its end or that of the copy."""
    for first in range(0, sources if sources >= 16 else 0, 16):
        k = min(first, sources - 16)
        store(out + 4 * k, _read_vector(row, k, element))
    for k in range(sources if sources < 16 else 0):
        simd.write_float(out + 4 * k, read_element(row, k, element))


@inlined
def as_floats(row: int, sources: int, element: int, room: int) -> int:
    """The address of a row as floats: its own, or that of a copy in `room`."""
    if element == FLOATS:
        return row
    copy_floats(room, row, sources, element)
    return room
