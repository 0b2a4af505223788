"""Plastic links on the CPU. Their work follows the spikes: only the connections of a cell that fired are visited.

A weight is read when its spike arrives, so nothing goes into a ring buffer. Each step looks back, for every delay, at
the spikes that were sent that long ago. A rule is compiled as a group's update is. The weights and signals of a cell's
connections are gathered into rows, the update runs on those, and the new weights are scattered back.
"""

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numba import carray
from torch import Tensor

from snn.kernels.cpu import simd
from snn.kernels.cpu.links.base import CpuLink, Routine, strip_edges
from snn.kernels.cpu.lowlevel import VECTOR, inlined, with_arrays
from snn.kernels.cpu.records import BITS, BUFFER, JOB, OPERATION, VIEW, record_type
from snn.kernels.cpu.rows import clear_row, event_value, list_row, read_index
from snn.kernels.cpu.workspace import Needed, open_call
from snn.kernels.fused.padding import LANES
from snn.kernels.links.plastic import Index, Plastic
from snn.kernels.links.sparse import Sparse, index_type
from snn.kernels.program import KernelError

_BATCH = 256  # connections that are gathered at a time
_ROW = 4 * _BATCH
_FETCHED_BYTES = 1024
_AHEAD = 4  # events whose connections are fetched while an earlier one is at work
_SPIKES, _WEIGHTS, _STRUCTURE, _SIGNALS = range(4)
"""The places of a weight update's views. The signals of the cell that fired come first, then those of the cells at the
other end, and then the rule's constants."""


class Listing(NamedTuple):
    """The addresses of the arrays that list the connections by one key. Memory traffic decides the speed, so each
    array is as narrow as it can be, and 0 stands for one that is not needed."""

    starts: int
    """Each key's first entry."""
    places: int
    """Each entry's weight, as a uint32 index. Without them, the entries are in the order of the weights."""
    cells: int
    """The cell at each entry's other end."""
    cell_bytes: int
    delays: int
    """As int32."""
    width: int
    strips: int
    spread: int
    """The keys run over `spread + 1` delays, then `width` cells that can fire, then `strips`."""


LISTING = record_type(Listing)
_BY_ARRIVAL, _BY_TARGET = range(2)
"""A link's structure is two listings. The first is by delay, source and strip, and the second by target alone."""


@inlined
def _place(places: int, e: int) -> Any:
    """The offset of entry `e`'s weight, in bytes from the first weight."""
    return 4 * (np.int64(np.uint32(simd.read_int(places + 4 * e))) if places else e)


@inlined
def _fetch(start: int, stop: int) -> None:
    """Asks for the first few cache lines of this memory. The processor follows a longer run by itself."""
    for line in range(start & -VECTOR, min(stop, start + _FETCHED_BYTES), VECTOR):
        simd.prefetch(line)


@inlined
def _row(call: Any, view: int, sample: int) -> int:
    """The address of a sample's row in one of the operation's views, at the present step."""
    return simd.row_address(call.addresses + 8 * view, call.strides + 8 * view, sample)


@with_arrays
def _buffer(call: Any, view: int) -> Any:
    """The record of the buffer behind one of the operation's views."""
    job, operation = carray(simd.pointer(call.job), 1, JOB)[0], carray(simd.pointer(call.operation), 1, OPERATION)[0]
    place = carray(simd.pointer(job.views), job.view_count, VIEW)[operation.first_view + view].buffer
    return carray(simd.pointer(job.buffers), job.view_count, BUFFER)[place]


@inlined
def _entries(listing: Any, cell: int, delay: int, strip: int) -> tuple[int, int]:
    """The range of entries for a spike that this cell fired `delay` steps ago."""
    key = (delay * listing.width + cell) * listing.strips + (strip if listing.strips > 1 else 0)
    return simd.read_word(listing.starts + 8 * key), simd.read_word(listing.starts + 8 * key + 8)


@inlined
def _fetch_ahead(listing: Any, cells: Any, event: int, events: int, delay: int, strip: int, weights: int) -> None:
    """Asks for the entries of later events, as work on `event` begins. `cells` lists the cell of each event."""
    for later in range(event + _AHEAD if event else 0, min(event + _AHEAD + 1, events)):
        first, end = _entries(listing, cells[later], delay, strip)
        _fetch(listing.cells + listing.cell_bytes * first, listing.cells + listing.cell_bytes * end)
        memory = listing.places if listing.places else weights
        _fetch(memory + 4 * first, memory + 4 * end)


@inlined
def _deliver(drive: int, spikes: Any, weights: int, places: int, cells: int, size: int, first: int, end: int) -> None:
    for e in range(first, end):
        out, weight = drive + 4 * read_index(cells, size, e), simd.read_float(weights + _place(places, e))
        simd.write_float(out, simd.fma_float(spikes, weight, simd.read_float(out)))


def _product(address: int) -> None:
    call, lists = open_call(address)
    listing = carray(simd.pointer(call.structure), 2, LISTING)[_BY_ARRIVAL]
    step_bytes, places, cells = _buffer(call, np.int64(1)).time_stride, listing.places, listing.cells
    for sample in range(call.rows):
        clear_row(lists.targets[sample], call.cells)
        drive, weights = lists.targets[sample] - 4 * call.first_cell, call.weight + sample * call.weight_stride
        for delay in range(listing.spread + 1):
            events = list_row(lists, lists.sources[sample] - delay * step_bytes, listing.width, call.element)
            for event in range(events):
                _fetch_ahead(listing, lists.index, event, events, delay, call.strip, weights)
                first, end = _entries(listing, lists.index[event], delay, call.strip)
                spikes = event_value(lists, event, call.element)
                if listing.cell_bytes == 2 and not places:  # The usual case gets a loop without branches.
                    _deliver(drive, spikes, weights, np.int64(0), cells, np.int64(2), first, end)
                else:
                    _deliver(drive, spikes, weights, places, cells, listing.cell_bytes, first, end)


@inlined
def _lay_out_rows(call: Any, lists: Any, operation: Any) -> Any:
    """Makes the table of addresses that the rule is called with, and returns its own address.

    The table lists a row for the weights, one for the spike count, one for each signal, and then the constants. It and
    those rows lie in `lists.terms`, which is free once the events have been listed.
    """
    table, count = np.int64(lists.terms.ctypes.data), 2 + operation.own_signals + operation.other_signals
    rows = (table + 8 * (count + operation.constants) + VECTOR - 1) & -VECTOR
    for k in range(count):
        simd.write_word(table + 8 * k, rows + k * _ROW)
    for k in range(count, count + operation.constants):
        simd.write_word(table + 8 * k, simd.read_word(call.addresses + 8 * (_SIGNALS + k - 2)))
    return table


@inlined
def _repeat(row: int, value: Any, count: int) -> None:
    for k in range(0, 4 * count, VECTOR):
        simd.store(row + k, simd.splat(value))


@inlined
def _gather_signal(row: int, signal: int, step_bytes: int, listing: Any, start: int, count: int) -> None:
    """Fills `row` with a signal of the cells at the other end of these entries, from as long ago as their delays."""
    cells, size, delays = listing.cells, listing.cell_bytes, listing.delays
    if size == 2 and not delays:  # The usual case gets a loop without branches.
        for n in range(count):
            simd.write_float(row + 4 * n, simd.read_float(signal + 4 * read_index(cells, np.int64(2), start + n)))
        return
    for n in range(count):
        ago = simd.read_int(delays + 4 * (start + n)) * step_bytes if delays else 0
        simd.write_float(row + 4 * n, simd.read_float(signal + 4 * read_index(cells, size, start + n) - ago))


@inlined
def _apply_rule(
    call: Any, operation: Any, listing: Any, table: int, sample: int, event: tuple[int, Any, int], first: int, end: int
) -> None:
    """Changes the entries `[first, end)`. `event` is the cell that fired, its spikes, and how many steps ago."""
    (cell, spikes, delay), rows, weights = event, simd.read_word(table), _row(call, _WEIGHTS, sample)
    own, most, places = operation.own_signals, min(end - first, _BATCH), listing.places
    _repeat(rows + _ROW, spikes, most)
    for k in range(own):
        signal = _row(call, _SIGNALS + k, sample) - (delay * _buffer(call, _SIGNALS + k).time_stride if delay else 0)
        _repeat(rows + (2 + k) * _ROW, simd.read_float(signal + 4 * cell), most)
    for start in range(first, end, _BATCH):
        count = min(_BATCH, end - start)
        # Weights that lie side by side are moved as whole vectors. The last few are moved one by one, because the
        # weights after them may belong to another thread.
        whole = 0 if places else count & -LANES
        for n in range(0, whole, LANES):
            simd.store(rows + 4 * n, simd.load(weights + 4 * (start + n)))
        for n in range(whole, count):
            simd.write_float(rows + 4 * n, simd.read_float(weights + _place(places, start + n)))
        for k in range(own, own + operation.other_signals):
            step_bytes = _buffer(call, _SIGNALS + k).time_stride if listing.delays else 0
            _gather_signal(rows + (2 + k) * _ROW, _row(call, _SIGNALS + k, sample), step_bytes, listing, start, count)
        simd.call(operation.rule, table, table, 1, count)
        for n in range(0, whole, LANES):
            simd.store(weights + 4 * (start + n), simd.load(rows + 4 * n))
        for n in range(whole, count):
            simd.write_float(weights + _place(places, start + n), simd.read_float(rows + 4 * n))


def _update_weights(address: int) -> None:
    """Applies a rule at each spike that has arrived, or at each spike of the strip's own cells."""
    call, lists = open_call(address)
    operation = carray(simd.pointer(call.operation), 1, OPERATION)[0]
    on_source, spikes = operation.on_source, _buffer(call, np.int64(_SPIKES))
    listing = carray(simd.pointer(_row(call, _STRUCTURE, 0)), 2, LISTING)[_BY_ARRIVAL if on_source else _BY_TARGET]
    element = spikes.element
    # Bits are read in whole cache lines, so the search for the target's spikes may start a little before the strip.
    # What it finds there belongs to another thread, and is passed over below.
    lowest = 0 if on_source else call.first_cell & -8 * VECTOR
    width = listing.width if on_source else call.first_cell + call.cells - lowest
    skipped = lowest // 8 if element == BITS else lowest * max(element, 1)
    for sample in range(call.samples):
        for delay in range(listing.spread + 1):
            row = _row(call, _SPIKES, sample) - delay * spikes.time_stride + skipped
            events = list_row(lists, row, width, element)
            table = _lay_out_rows(call, lists, operation) if events else 0
            for event in range(events):
                lists.index[event] += lowest
            for event in range(events):
                _fetch_ahead(listing, lists.index, event, events, delay, call.strip, _row(call, _WEIGHTS, sample))
                cell = lists.index[event]
                first, end = _entries(listing, cell, delay, call.strip)
                if first < end and (on_source or cell >= call.first_cell):
                    fired = cell, event_value(lists, event, element), delay
                    _apply_rule(call, operation, listing, table, sample, fired, first, end)


def _needs(values: int, rows: int, sources: int, cells: int) -> Needed:
    """The lists must hold the events of either side, and `_lay_out_rows` for so many signals and constants."""
    events, gathered = 2 * max(sources, cells) + 1024, (values + 3) * (_ROW + 8) // 8
    return Needed(1, max(events, gathered))


def weight_update(values: int) -> Routine:
    """The routine that applies a rule, which reads so many signals and constants."""
    return Routine("its rule on the connections of each spike", _update_weights, partial(_needs, values))


_PRODUCT = Routine(
    "the connections of each arriving spike, with each sample's weights",
    _product,
    partial(_needs, 0),
    splits=True,
    hoist=False,
)


class CpuPlastic(CpuLink):
    def product(self) -> Routine:
        return _PRODUCT

    def structure(self, strips: int, weight: None) -> Tensor:
        known = _structures.setdefault(self.kind.connections, {})
        if strips not in known:  # another thread may get there first, and its job may be reading those arrays
            known.setdefault(strips, _listings(self.kind, strip_edges(self.cells, strips)))
        return known[strips][0]


_Structure = tuple[Tensor, list[np.ndarray | None]]
"""The records of the two listings, and the arrays that they point to."""
_structures: WeakKeyDictionary[Sparse, dict[int, _Structure]] = WeakKeyDictionary()
"""By the number of strips."""


def _listings(kind: Plastic, edges: list[int]) -> _Structure:
    connections, kept = kind.connections, []
    if connections.count >= 2**32:
        raise KernelError(f"a plastic link on the CPU has at most {2**32 - 1:,} connections, not {connections.count:,}")

    def address(array: np.ndarray | None) -> int:
        kept.append(array)
        return 0 if array is None else array.ctypes.data

    def arrays(
        index: Index, cells: np.ndarray, width: int, delays: np.ndarray | None
    ) -> tuple[int, int, int, int, int]:
        """The first fields of a `Listing`. `cells` is each connection's other end, in a group of `width` cells."""
        in_order = (np.diff(index.order) > 0).all()
        cells = cells[index.order].astype(index_type(width))
        return (
            address(index.starts),
            address(None if in_order else index.order.astype(np.uint32)),
            address(cells),
            cells.itemsize,
            address(None if delays is None else delays[index.order].astype(np.int32)),
        )

    sources, targets = connections.sources, connections.cells
    by_arrival = arrays(kind.by_arrival(edges), connections.targets, targets, None)  # a target's signals never lag
    by_target = arrays(kind.connections.by_target(), kind.connections.source_of_each(), sources, connections.delays)
    records = Listing(*by_arrival, sources, len(edges) - 1, kind.spread), Listing(*by_target, targets, 1, 0)
    return torch.tensor(records, device="cpu").flatten(), kept
