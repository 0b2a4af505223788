"""Chooses how a product of listed rows is done, and prepares its operands in a thread's own memory."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray, njit
from numba.extending import register_jitable

from snn.kernels.cpu import sharing, simd
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal
from snn.kernels.cpu.products import TASK
from snn.kernels.cpu.rows import BOOLEANS, FLOATS, copy_rows, find_events, sort_by_source
from snn.kernels.cpu.transposes import COLUMN, TURNED_ROWS, turn
from snn.kernels.cpu.wiring import scatter

UPDATE, SPARSE, DENSE, WIRED, COPY, OUTER, TURNED = range(7)
"""Products are SPARSE if their sources may be mostly zero, TURNED if their weights are, and WIRED if both are."""

_DENSE_SHARE = 0.42  # with more nonzero sources than this, GEMM is faster than adding rows, if those are long
_FINDING = 3  # finding an event takes as long as adding this many vectors


class Lists(NamedTuple):
    """A thread's working lists for one product. `firsts` lies over the values, and `dense` over all lists of events."""

    targets: Any
    rows: Any
    ends: Any
    spare: Any
    index: Any
    terms: Any
    firsts: Any
    value: Any
    sorted_value: Any
    task: Any
    dense: int
    """The address of room for dense copies of a block's rows."""
    offer: int


@register_jitable
def most_events(rows: int, sources: int, cells: int) -> int:
    """Past this many, a product is a GEMM. One row has no weights to reuse, so it would gain nothing."""
    vectors = (cells + 15) // 16
    return sources if rows == 1 else int(rows * sources * _DENSE_SHARE * vectors / (vectors + _FINDING))


def workspace_bytes(block: int, ports: int, rows: int, events: int, dense: int) -> int:
    """A thread's port addresses, then its `Lists`."""
    return ((8 * (block + 1) * ports + 32 * rows + max(24 * events, dense)) // VECTOR + 4) * VECTOR


@njit(inline="always")
def lists_at(address: int, rows: int, events: int, offer: int) -> Lists:
    by_row = carray(simd.pointer(address), (4, rows), np.int64)
    end = (address + 32 * rows + VECTOR - 1) // VECTOR * VECTOR
    task, room = carray(simd.pointer(end), 1, TASK), end + 2 * VECTOR
    integers = carray(simd.pointer(room), (3, events), np.int64)
    floats = carray(simd.pointer(room + 16 * events), (2, events), np.float32)
    targets, sources, ends, spare = by_row[0], by_row[1], by_row[2], by_row[3]
    index, terms, firsts = integers[0], integers[1], integers[2]
    return Lists(targets, sources, ends, spare, index, terms, firsts, floats[0], floats[1], task, room, offer)


@internal
def _pack(rows: Any, count: int, sources: int, item: int, address: int, pitch: int, gap: int, spare: Any) -> None:
    """Copy scattered rows to floats at `address`: rows lie `pitch` bytes apart, and their vectors `gap` bytes."""
    for r in range(count):
        spare[r] = address + r * pitch
    copy_rows(spare, rows, count, sources, item, sources, np.bool_(False), gap)


@inlined
def _submit(job: Any, lists: Lists, targets: Any, count: int, a: int, terms: int) -> None:
    """Run a product that adds `terms` rows in all."""
    task = lists.task[0]
    task.targets, task.count, task.a = targets.ctypes.data, count, a
    sharing.multiply(job, lists.offer, lists.task.ctypes.data, terms * task.width, max(count, task.width // 4))


@internal
def multiply_turned(job: Any, op: Any, count: int, wiring: int, add: bool, lists: Lists) -> None:
    """A product with packed weights. The rows become columns, whose sums are events."""
    task, connections = lists.task[0], simd.read_word(wiring + 8 * op.cells - 8)
    terms, sums = wiring + 8 * op.cells, lists.dense + (op.sources + 7) // 8 * 8 * COLUMN
    task.depth, task.add, task.ends, task.b, task.value = 0, add, wiring, lists.dense, terms + 8 * connections
    for k in range(op.cells):
        lists.spare[k] = sums + k * COLUMN
    for first in range(0, count, TURNED_ROWS):
        end = min(first + TURNED_ROWS, count)
        task.width = (end - first + 15) // 16 * VECTOR
        turn(lists.rows, first, end, op.sources, lists.dense, np.bool_(False))
        if add:
            turn(lists.targets, first, end, op.cells, sums, np.bool_(False))
        _submit(job, lists, lists.spare, op.cells, terms, connections)
        turn(lists.targets, first, end, op.cells, sums, np.bool_(True))


@internal
def multiply(job: Any, op: Any, count: int, item: int, matrix: int, pitch: int, add: bool, lists: Lists) -> None:
    """A product or outer product of the listed rows."""
    targets, rows, ends, spare, index, terms, firsts, value, sorted_value, tasks, dense, _ = lists
    sources, width, task = op.sources, (op.cells + 15) // 16 * VECTOR, tasks[0]
    task.width, task.add, valued = width, add, np.int64(item != BOOLEANS)
    if op.code == WIRED:
        for r in range(count):
            spare[0] = rows[r]
            find_events(spare, np.int64(1), sources, item, sources, index, value, ends, terms, firsts)
            scatter(targets[r], width, matrix, sources, index, valued * value.ctypes.data, ends[0])
        return

    limit = most_events(count, sources, op.cells)
    if (op.code != DENSE or count == 1) and find_events(
        rows, count, sources, item, limit, index, value, ends, terms, firsts
    ):
        events, task.depth, task.value, task.ends = ends[count - 1], 0, valued * value.ctypes.data, ends.ctypes.data
        if op.code == OUTER:
            sort_by_source(targets, count, sources, item, index, value, ends, terms, sorted_value, spare)
            count, task.b, task.value = 0, 0, valued * sorted_value.ctypes.data
            for k in range(sources):
                targets[count], ends[count] = matrix + k * pitch, spare[k]
                count += spare[k] > (spare[k - 1] if k else 0) or not add
        else:
            task.b = matrix
            for e in range(np.uint64(events)):
                terms[e] = index[e] * pitch
        _submit(job, lists, targets, count, terms.ctypes.data, events)
    elif op.code == OUTER:
        # Both operands are read down a strip of columns, so each strip is made contiguous.
        strip, row = (count | 1) * VECTOR, np.int64(VECTOR)
        task.depth, task.a_step, task.b_row, task.b_strip = count, row, row, strip
        task.b = dense + (sources + 15) // 16 * strip
        _pack(rows, count, sources, item, dense, row, strip, spare)
        _pack(targets, count, width // 4, np.int64(FLOATS), task.b, row, strip, spare)
        for k in range(sources):
            targets[k], rows[k] = matrix + k * pitch, dense + k // 16 * strip + k % 16 * 4
        _submit(job, lists, targets, sources, rows.ctypes.data, count * sources)
    else:
        task.depth, task.a_step, task.b, task.b_row, task.b_strip = sources, 4, matrix, pitch, VECTOR
        if item != FLOATS:
            _pack(rows, count, sources, item, dense, ((sources + 15) // 16 | 1) * VECTOR, np.int64(VECTOR), spare)
        _submit(job, lists, targets, count, (rows if item == FLOATS else spare).ctypes.data, count * sources)
