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
from snn.kernels.cpu.rows import as_floats, clear_row, event_value, list_row, read_index
from snn.kernels.cpu.transposes import rows_to_columns
from snn.kernels.cpu.workspace import Needed, list_later_rows, open_call
from snn.kernels.fused.padding import LANES, ceil_div, padded
from snn.kernels.links import Sparse
from snn.kernels.native import may_be_repeated

_AHEAD = 512  # connections between a prefetch and its use
_CACHED = 1 << 18  # a link with no more connections stays in the cache, and needs no prefetch
_BATCH = 512  # delayed connections whose places in the ring buffer are fetched together
_MANY_ROWS = 256  # a call with fewer would not repay a scan of the weights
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
    one_to_one: bool
    """Whether source `k` reaches cell `k` and no other, without a spread."""


STRUCTURE = record_type(Structure)


@inlined
def _connections(call: Any, csr: Any, source: int) -> tuple[int, int]:
    """The range of those from a source to the call's strip."""
    start = csr.starts + 8 * (source * csr.strips + call.strip)
    return simd.read_word(start), simd.read_word(start + 8)


@inlined
def _list_events(call: Any, lists: Any, csr: Any, r: int) -> int:
    """Lists the events of row `r`, and the later rows that they reach. Returns the number of events."""
    events = lists.ends[0] = list_row(lists, lists.sources[r], call.sources, call.element)
    for e in range(events if csr.connections > _CACHED else 0):
        simd.prefetch(csr.starts + 8 * (lists.index[e] * csr.strips + call.strip))
    if csr.spread and events:
        list_later_rows(call, r, lists.targets[r] - 4 * call.first_cell, csr.spread, lists.spare)
    return events


@inlined
def _fetch_ahead(call: Any, lists: Any, csr: Any, fetched: int, ahead: int, weight_bytes: int) -> tuple[int, int]:
    """Prefetches the connections of the next events, which lie anywhere in memory.

    `fetched` counts the events that have been asked for, and `ahead` their connections that are not yet used.
    """
    while csr.connections > _CACHED and ahead < _AHEAD and fetched < lists.ends[0]:
        first, end = _connections(call, csr, lists.index[fetched])
        fetched, ahead, end = fetched + 1, ahead + end - first, min(end, first + 2 * _AHEAD)
        for array, size in (call.weight, weight_bytes), (csr.targets, csr.target_bytes), (csr.delays, csr.delay_bytes):
            for line in range((array + size * first) & -VECTOR, array + size * end if size else 0, VECTOR):
                simd.prefetch(line)
    return fetched, ahead


@inlined
def _add(out: int, value: float, weight: float) -> None:
    simd.write_float(out, simd.fma_float(value, weight, simd.read_float(out)))


@inlined
def _deliver(row: int, first: int, end: int, value: float, weights: int, step: int, targets: int, size: int) -> None:
    """Adds connections without delays to their cells. Their weights lie `step` bytes apart."""
    same, rest = simd.read_float(weights), end - (end - first) % 4
    for c in range(first, rest, 4):  # loads come before stores, which they would otherwise wait for
        i, j, k, m = (
            read_index(targets, size, c),
            read_index(targets, size, c + 1),
            read_index(targets, size, c + 2),
            read_index(targets, size, c + 3),
        )
        for n, cell in (0, i), (1, j), (2, k), (3, m):
            _add(row + 4 * cell, value, simd.read_float(weights + step * (c + n)) if step else same)
    for c in range(rest, end):
        _add(row + 4 * read_index(targets, size, c), value, simd.read_float(weights + step * c))


@inlined
def _locate(lists: Any, csr: Any, first: int, count: int, size: int, delay_size: int) -> None:
    """Lists, in `lists.terms`, where delayed connections arrive, and fetches those places all at once.

    A ring buffer is seldom in the nearest caches, and one addition after another would wait for each place in turn.
    """
    later, places, targets, delays = lists.spare, lists.terms, csr.targets, csr.delays
    for n in range(count):
        place = later[np.uint64(read_index(delays, delay_size, first + n))] + 4 * read_index(targets, size, first + n)
        places[np.uint64(n)] = place
        simd.prefetch(place)


@inlined
def _locate_any(lists: Any, csr: Any, first: int, count: int) -> None:
    if csr.target_bytes == 2 and csr.delay_bytes == 1:
        _locate(lists, csr, first, count, np.int64(2), np.int64(1))
    else:
        _locate(lists, csr, first, count, csr.target_bytes, csr.delay_bytes)


@inlined
def _deliver_later(lists: Any, csr: Any, first: int, end: int, value: float, weights: int, step: int) -> None:
    """Adds connections with delays to the ring buffer."""
    for start in range(first, end, _BATCH):
        count, places, weight = min(_BATCH, end - start), np.int64(lists.terms.ctypes.data), weights + step * start
        _locate_any(lists, csr, start, count)
        for n in range(0, count - 3, 4):
            at = places + 8 * n
            i, j, k, m = simd.read_word(at), simd.read_word(at + 8), simd.read_word(at + 16), simd.read_word(at + 24)
            for offset, place in (0, i), (1, j), (2, k), (3, m):
                _add(place, value, simd.read_float(weight + step * (n + offset)))
        for n in range(count - count % 4, count):
            _add(simd.read_word(places + 8 * n), value, simd.read_float(weight + step * n))


@inlined
def _multiply_cell_by_cell(call: Any, lists: Any) -> None:
    """The product of a one-to-one link from counts or floats. Few of those are zero, so it does not look for events."""
    step = call.weight_stride
    weights, whole = call.weight + step * call.first_cell, call.cells - call.cells % LANES
    for r in range(call.rows):
        out = lists.targets[r]
        x = as_floats(lists.sources[r] + call.first_cell * call.element, call.cells, call.element, lists.room)
        if not call.add:
            clear_row(out, call.cells)
        for k in range(0, 4 * whole, VECTOR):
            weight = simd.load(weights + k) if step else simd.splat(simd.read_float(weights))
            simd.store(out + k, simd.fma(simd.load(x + k), weight, simd.load(out + k)))
        for k in range(whole, call.cells):
            _add(out + 4 * k, simd.read_float(x + 4 * k), simd.read_float(weights + step * k))


def _product(address: int) -> None:
    call, lists = open_call(address)
    csr = carray(simd.pointer(call.structure), 1, STRUCTURE)[0]
    if csr.one_to_one and call.element > BOOLEANS:
        _multiply_cell_by_cell(call, lists)
        return
    weights, step, targets, size = call.weight, call.weight_stride, csr.targets, csr.target_bytes
    for r in range(call.rows):
        if not call.add:
            clear_row(lists.targets[r], call.cells)
        row, fetched, ahead = lists.targets[r] - 4 * call.first_cell, r * 0, r * 0
        for e in range(_list_events(call, lists, csr, r) if csr.connections else 0):
            first, end = _connections(call, csr, lists.index[e])
            fetched, ahead = _fetch_ahead(call, lists, csr, fetched, ahead - (end - first), step)
            value = event_value(lists, e, call.element)
            # The usual cases are written out, so that each gets a loop without branches.
            if csr.spread:
                _deliver_later(lists, csr, first, end, value, weights, step)
            elif size == 2 and step:
                _deliver(row, first, end, value, weights, np.int64(4), targets, np.int64(2))
            elif size == 2:
                _deliver(row, first, end, value, weights, np.int64(0), targets, np.int64(2))
            else:
                _deliver(row, first, end, value, weights, step, targets, np.int64(4))


def _weight_gradient(address: int) -> None:
    """Each event adds, to each of its connections, the gradient of the drive where and when that connection arrives."""
    call, lists = open_call(address)
    csr = carray(simd.pointer(call.structure), 1, STRUCTURE)[0]
    sums, targets, size = call.weight, csr.targets, csr.target_bytes
    if not call.add:
        clear_row(sums, csr.connections)
    for r in range(call.rows):
        row, fetched, ahead = lists.targets[r], r * 0, r * 0
        for e in range(_list_events(call, lists, csr, r)):
            first, end = _connections(call, csr, lists.index[e])
            fetched, ahead = _fetch_ahead(call, lists, csr, fetched, ahead - (end - first), np.int64(4))
            value = event_value(lists, e, call.element)
            if not csr.spread:
                for c in range(first, end):
                    _add(sums + 4 * c, value, simd.read_float(row + 4 * read_index(targets, size, c)))
                continue
            for start in range(first, end, _BATCH):
                _locate_any(lists, csr, start, min(_BATCH, end - start))
                for c in range(start, min(start + _BATCH, end)):
                    if call.step >= 0 or read_index(csr.delays, csr.delay_bytes, c) >= -call.step:  # within the run
                        _add(sums + 4 * c, value, simd.read_float(lists.terms[c - start]))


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
                    row = lists.spare[np.uint64(read_index(delays, delay_size, c))]
                d_drive = simd.read_float(row + 4 * read_index(targets, size, c))
                total = simd.fma_float(simd.read_float(weights + 4 * c), d_drive, total)
            simd.write_float(out, total)


@inlined
def _add_column(total: Any, c: int, arrays: Any, size: int, delay_size: int) -> Any:
    """`total`, plus the weight of connection `c` times the column of gradients that it reads."""
    weights, targets, delays, columns, tap_bytes = arrays
    column = columns + VECTOR * read_index(targets, size, c)
    if delay_size:
        column += tap_bytes * read_index(delays, delay_size, c)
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
    return Needed(spread + 1, 2 * sources + max(512, _BATCH))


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

    def structure(self, strips: int, weight: Tensor) -> Tensor:
        known, kind = _structures.setdefault(self.kind, {}), self.kind
        if strips not in known:
            starts = kind.starts
            if strips > 1:
                starts = np.empty(self.sources * strips + 1, np.int64)
                if not _find_strips(kind.starts, kind.targets, np.array(strip_edges(self.cells, strips)), starts):
                    raise ValueError("the targets of a sparse link must ascend within each source")
            targets, delays = _located(kind.targets), _located(kind.delays)
            record = Structure(
                starts.ctypes.data, strips, *targets, *delays, kind.spread, kind.count, _is_one_to_one(kind)
            )
            known.setdefault(strips, (torch.tensor(record, device="cpu"), starts))  # another thread may have been first
        return known[strips][0]

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        """Where all weights are equal, as in many circuits, the product reads only one, and a third of the bytes."""
        packed = super().packed_weight(routine, weight, rows)
        if routine is self._product and rows >= _MANY_ROWS and len(packed) and not may_be_repeated():
            values = packed.numpy()
            if values[0] == values[-1] and values.min() == values.max():
                return packed[:1].expand(len(packed))
        return packed

    def gradient_sums(self, slices: int) -> Tensor:
        return memory.empty(slices, padded(self.kind.count + 1))

    def gradient(self, sums: Tensor, weight: Tensor) -> Tensor:
        return self.kind.unprepare(super().gradient(sums[:, : self.kind.count], weight))


def _is_one_to_one(kind: Sparse) -> bool:
    if kind.spread or not kind.count == kind.sources == kind.cells:
        return False
    return all(np.array_equal(x[: kind.count], np.arange(kind.count)) for x in (kind.starts, kind.targets))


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
