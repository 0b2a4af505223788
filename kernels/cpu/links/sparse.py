"""Sparse links on the CPU, over compressed sparse rows (CSR).

The product and the weight gradient are event-driven: they visit only the connections of the sources that are not zero.
A connection with a delay adds to a later row of its drive, which is then a ring buffer. A drive's terms are therefore
added in order of step, link and source, however its cells are divided among threads.
"""

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numba import carray
from torch import Tensor

from snn.kernels.cache import jit
from snn.kernels.cpu import memory, simd
from snn.kernels.cpu.links.base import CpuLink, Routine, strip_edges
from snn.kernels.cpu.lowlevel import VECTOR, inlined
from snn.kernels.cpu.records import BOOLEANS, record_type
from snn.kernels.cpu.rows import clear_row, find_events
from snn.kernels.cpu.transposes import rows_to_columns
from snn.kernels.cpu.workspace import Needed, list_later_rows, open_call
from snn.kernels.fused.padding import LANES, ceil_div, padded
from snn.kernels.links import Sparse

_AHEAD = 4  # events between the prefetch of a source's connections and their use
_PREFETCHED = 64  # connections of a source; the processor follows a longer row by itself
_MOST_COLUMN_BYTES = 64 << 20


class Structure(NamedTuple):
    """A `Sparse` as compiled code reads it: the addresses of its arrays, and the sizes of their elements."""

    starts: int
    """Where the connections from each source to each strip start. A source's strips follow each other."""
    strips: int
    targets: int
    target_bytes: int
    delays: int
    delay_bytes: int
    """0 if there are no delays."""
    spread: int
    connections: int


STRUCTURE = record_type(Structure)


@inlined
def _index(array: int, size: int, c: int) -> np.int64:
    """Element `c` of an array of integers of `size` bytes."""
    if size == 1:
        return np.int64(simd.read_byte(array + c))
    return np.int64(simd.read_short(array + 2 * c)) if size == 2 else np.int64(simd.read_int(array + 4 * c))


@inlined
def _connections(call: Any, csr: Any, source: int) -> tuple[int, int]:
    """The range of those from a source to the call's strip."""
    start = csr.starts + 8 * (source * csr.strips + call.strip)
    return simd.read_word(start), simd.read_word(start + 8)


@inlined
def _prefetch(call: Any, csr: Any, source: int) -> None:
    first, end = _connections(call, csr, source)
    end = min(end, first + _PREFETCHED)
    for array, size in (call.weight, 4), (csr.targets, csr.target_bytes), (csr.delays, csr.delay_bytes):
        for line in range((array + size * first) & -VECTOR, array + size * end, VECTOR):
            simd.prefetch(line)


@inlined
def _list_events(call: Any, lists: Any, csr: Any, r: int) -> int:
    """Lists the events of row `r`, and returns their number. They lie anywhere in memory, so it starts to fetch."""
    lists.spare[0] = lists.sources[r]
    find_events(lists, lists.spare, np.int64(1), call.sources, call.element, call.sources)
    events = lists.ends[0]
    for e in range(events):
        simd.prefetch(csr.starts + 8 * (lists.index[e] * csr.strips + call.strip))
    for e in range(min(events, _AHEAD)):
        _prefetch(call, csr, lists.index[e])
    if csr.spread and events:
        list_later_rows(call, r, lists.targets[r] - 4 * call.first_cell, csr.spread, lists.spare)
    return events


@inlined
def _deliver(call: Any, csr: Any, source: int, value: float, row: int, later: int, size: int, delay_size: int) -> None:
    """Adds a source's weights to their cells: in `row`, or with delays in the rows that are listed at `later`."""
    weights, targets, delays = call.weight, csr.targets, csr.delays
    first, end = _connections(call, csr, source)
    for c in range(first, end):
        out = simd.read_word(later + 8 * _index(delays, delay_size, c)) if delay_size else row
        out += 4 * _index(targets, size, c)
        simd.write_float(out, simd.fma_float(value, simd.read_float(weights + 4 * c), simd.read_float(out)))


def _product(address: int) -> None:
    call, lists = open_call(address)
    csr, later = carray(simd.pointer(call.structure), 1, STRUCTURE)[0], np.int64(lists.spare.ctypes.data)
    size, delay_size = csr.target_bytes, csr.delay_bytes
    for r in range(call.rows):
        if not call.add:
            clear_row(lists.targets[r], call.cells)
        row, events = lists.targets[r] - 4 * call.first_cell, _list_events(call, lists, csr, r)
        for e in range(events):
            if e + _AHEAD < events:
                _prefetch(call, csr, lists.index[e + _AHEAD])
            source, value = lists.index[e], np.float32(1) if call.element == BOOLEANS else lists.value[e]
            # The usual sizes are written out, so that each gets a loop without branches.
            if size == 2 and delay_size == 0:
                _deliver(call, csr, source, value, row, later, np.int64(2), np.int64(0))
            elif size == 2 and delay_size == 1:
                _deliver(call, csr, source, value, row, later, np.int64(2), np.int64(1))
            elif delay_size == 0:
                _deliver(call, csr, source, value, row, later, np.int64(4), np.int64(0))
            else:
                _deliver(call, csr, source, value, row, later, size, delay_size)


def _weight_gradient(address: int) -> None:
    """Each event adds, to each of its connections, the gradient of the drive where and when that connection arrives."""
    call, lists = open_call(address)
    csr = carray(simd.pointer(call.structure), 1, STRUCTURE)[0]
    sums, targets, size, delays, delay_size = call.weight, csr.targets, csr.target_bytes, csr.delays, csr.delay_bytes
    if not call.add:
        clear_row(sums, csr.connections)
    for r in range(call.rows):
        row, events = lists.targets[r], _list_events(call, lists, csr, r)
        for e in range(events):
            if e + _AHEAD < events:
                _prefetch(call, csr, lists.index[e + _AHEAD])
            value = np.float32(1) if call.element == BOOLEANS else lists.value[e]
            first, end = _connections(call, csr, lists.index[e])
            for c in range(first, end):
                if delay_size:
                    delay = _index(delays, delay_size, c)
                    if delay < -call.step:  # it arrived before the run began
                        continue
                    row = lists.spare[np.uint64(delay)]
                d_drive = simd.read_float(row + 4 * _index(targets, size, c))
                simd.write_float(sums + 4 * c, simd.fma_float(value, d_drive, simd.read_float(sums + 4 * c)))


def _transpose_by_row(address: int) -> None:
    """For each row and source, sums its connections' weights times the gradients that they read."""
    call, lists = open_call(address)
    csr = carray(simd.pointer(call.structure), 1, STRUCTURE)[0]
    weights, targets, size, delays, delay_size = call.weight, csr.targets, csr.target_bytes, csr.delays, csr.delay_bytes
    for r in range(call.rows):
        row = lists.sources[r]
        if csr.spread:
            list_later_rows(call, r, row, csr.spread, lists.spare)
        for source in range(call.cells):
            out = lists.targets[r] + 4 * source
            total = simd.read_float(out) if call.add else np.float32(0)
            first, end = _connections(call, csr, source)
            for c in range(first, end):
                if delay_size:
                    row = lists.spare[np.uint64(_index(delays, delay_size, c))]
                d_drive = simd.read_float(row + 4 * _index(targets, size, c))
                total = simd.fma_float(simd.read_float(weights + 4 * c), d_drive, total)
            simd.write_float(out, total)


@inlined
def _add_column(total: Any, c: int, arrays: Any, size: int, delay_size: int) -> Any:
    """`total`, plus the weight of connection `c` times the column of gradients that it reads."""
    weights, targets, delays, columns, tap_bytes = arrays
    column = columns + VECTOR * _index(targets, size, c)
    if delay_size:
        column += tap_bytes * _index(delays, delay_size, c)
    return simd.fma(simd.splat(simd.read_float(weights + 4 * c)), simd.load(column), total)


@inlined
def _sum_columns(call: Any, csr: Any, arrays: Any, sums: int, size: int, delay_size: int) -> None:
    """Adds each source's connections to its column of `sums`. Four sources take turns, to hide the FMA's latency."""
    for source in range(0, call.cells, 4):
        out, done = sums + source * VECTOR, 0
        if source + 4 <= call.cells:
            (i, j), (k, m) = _connections(call, csr, source), _connections(call, csr, source + 2)
            done = min(j - i, k - j, m - k, _connections(call, csr, source + 3)[1] - m)
            a, b = simd.load(out), simd.load(out + VECTOR)
            c, d = simd.load(out + 2 * VECTOR), simd.load(out + 3 * VECTOR)
            for n in range(done):
                a, b = _add_column(a, i + n, arrays, size, delay_size), _add_column(b, j + n, arrays, size, delay_size)
                c, d = _add_column(c, k + n, arrays, size, delay_size), _add_column(d, m + n, arrays, size, delay_size)
            simd.store(out, a)
            simd.store(out + VECTOR, b)
            simd.store(out + 2 * VECTOR, c)
            simd.store(out + 3 * VECTOR, d)
        for longer in range(source, min(source + 4, call.cells)):
            (first, end), total = _connections(call, csr, longer), simd.load(sums + longer * VECTOR)
            for n in range(first + done, end):
                total = _add_column(total, n, arrays, size, delay_size)
            simd.store(sums + longer * VECTOR, total)


def _transpose_by_column(address: int) -> None:
    """The same sums for 16 rows at once. The rows are transposed, so that a cell's gradients form one vector."""
    call, lists = open_call(address)
    csr = carray(simd.pointer(call.structure), 1, STRUCTURE)[0]
    tap_bytes = (call.sources + 15) // 16 * 16 * VECTOR
    arrays = call.weight, csr.targets, csr.delays, lists.room, tap_bytes
    sums, taps = lists.room + (csr.spread + 1) * tap_bytes, csr.spread + 1
    for first in range(0, call.rows, LANES):
        end = min(first + LANES, call.rows)
        for r in range(first, end if csr.spread else first):
            list_later_rows(call, r, lists.sources[r], csr.spread, lists.spare[(r - first) * taps :])
        for tap in range(taps):
            for r in range(first, end if csr.spread else first):
                lists.sources[r] = lists.spare[(r - first) * taps + tap]
            rows_to_columns(lists.sources, first, end, call.sources, lists.room + tap * tap_bytes, np.bool_(False))
        if call.add:
            rows_to_columns(lists.targets, first, end, call.cells, sums, np.bool_(False))
        else:
            clear_row(sums, LANES * call.cells)
        if csr.target_bytes == 2 and csr.delay_bytes == 0:
            _sum_columns(call, csr, arrays, sums, np.int64(2), np.int64(0))
        else:
            _sum_columns(call, csr, arrays, sums, csr.target_bytes, csr.delay_bytes)
        rows_to_columns(lists.targets, first, end, call.cells, sums, np.bool_(True))


def _event_needs(spread: int, rows: int, sources: int, cells: int) -> Needed:
    return Needed(spread + 1, 2 * sources + 64)


def _column_needs(spread: int, rows: int, sources: int, cells: int) -> Needed:
    return Needed(LANES * (spread + 1), 0, VECTOR * ((spread + 1) * padded(sources) + padded(cells)))


class CpuSparse(CpuLink):
    def __init__(self, kind: Sparse, sources: int, cells: int) -> None:
        super().__init__(kind, sources, cells)
        events, columns = partial(_event_needs, kind.spread), partial(_column_needs, kind.spread)
        self._product = Routine("the connections of each event, from CSR", _product, events, splits=True, hoist=False)
        self._gradient = Routine("the connections of each event, from CSR", _weight_gradient, events)
        self._by_row = Routine("each connection for each row, from CSR", _transpose_by_row, events)
        self._by_column = Routine("each connection once for 16 rows, from CSR", _transpose_by_column, columns)

    def product(self) -> Routine:
        return self._product

    def transpose(self, rows: int) -> Routine:
        columns, connections = (self.kind.spread + 1) * self.cells, self.kind.count
        cycles = ceil_div(rows, LANES) * (5 * (columns + self.sources) + 2 * connections)
        fits = columns * VECTOR <= _MOST_COLUMN_BYTES
        return self._by_column if fits and cycles < 3 * rows * connections else self._by_row

    def weight_gradient(self) -> Routine:
        return self._gradient

    def structure(self, strips: int) -> Tensor:
        known, kind = _structures.setdefault(self.kind, {}), self.kind
        if strips not in known:
            starts = kind.starts
            if strips > 1:
                starts = np.empty(self.sources * strips + 1, np.int64)
                if not _find_strips(kind.starts, kind.targets, np.array(strip_edges(self.cells, strips)), starts):
                    raise ValueError("the targets of a sparse link must ascend within each source")
            targets, delays = _located(kind.targets), _located(kind.delays)
            record = Structure(starts.ctypes.data, strips, *targets, *delays, kind.spread, kind.count)
            known[strips] = torch.tensor(record, device="cpu"), starts
        return known[strips][0]

    def gradient_sums(self, slices: int) -> Tensor:
        return memory.empty(slices, padded(self.kind.count + 1))

    def gradient(self, sums: Tensor) -> Tensor:
        return self.kind.unprepare(super().gradient(sums[:, : self.kind.count]))


def _located(array: np.ndarray | None) -> tuple[int, int]:
    """The address of an array and the size of its elements."""
    return (0, 0) if array is None else (array.ctypes.data, array.itemsize)


_structures: WeakKeyDictionary[Sparse, dict[int, tuple[Tensor, np.ndarray]]] = WeakKeyDictionary()
"""By the number of strips, with the starts that the record points to. All programs that have a kind share them."""


@jit
def _find_strips(starts: np.ndarray, targets: np.ndarray, edges: np.ndarray, out: np.ndarray) -> bool:
    """Fills `Structure.starts` for strips with these edges. Returns whether the targets ascend, as that needs."""
    strips, descents = len(edges) - 1, 0
    for source in range(len(starts) - 1):
        row = targets[starts[source] : starts[source + 1]]
        for c in range(len(row) - 1):
            descents += row[c + 1] < row[c]
        for strip in range(strips):
            out[source * strips + strip] = starts[source] + np.searchsorted(row, edges[strip])
    out[-1] = starts[-1]
    return descents == 0
