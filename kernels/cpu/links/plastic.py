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
from snn.kernels.cpu.records import BITS, BOOLEANS, BUFFER, JOB, OPERATION, VIEW, record_type
from snn.kernels.cpu.rows import clear_row, find_events, list_spikes
from snn.kernels.cpu.workspace import Needed, open_call
from snn.kernels.links.plastic import Plastic
from snn.kernels.links.sparse import Sparse

_BATCH = 256  # connections that are gathered at a time
_ROW = 4 * _BATCH
_SPIKES, _WEIGHTS, _STRUCTURE, _SIGNALS = range(4)
"""The places of a weight update's views. The signals of the cell that fired come first, then those of the cells at the
other end, and then the rule's constants."""


class Structure(NamedTuple):
    """The addresses of two lists of the connections. Each entry is an `_ENTRY`."""

    arrival_starts: int
    """By delay, source and strip."""
    arrivals: int
    target_starts: int
    by_target: int
    sources: int
    strips: int
    spread: int


STRUCTURE = record_type(Structure)
_ENTRY = np.dtype([("connection", np.int64), ("cell", np.int32), ("delay", np.int32)])
"""`cell` is the one at the other end."""
_ENTRY_BYTES = _ENTRY.itemsize


@inlined
def _place(entries: int, e: int) -> int:
    """Of an entry's weight, in bytes from the first weight."""
    return 4 * simd.read_word(entries + _ENTRY_BYTES * e)


@inlined
def _cell(entries: int, e: int) -> np.int64:
    return np.int64(simd.read_int(entries + _ENTRY_BYTES * e + 8))


@inlined
def _delay(entries: int, e: int) -> np.int64:
    return np.int64(simd.read_int(entries + _ENTRY_BYTES * e + 12))


@inlined
def _range(starts: int, key: int) -> tuple[int, int]:
    return simd.read_word(starts + 8 * key), simd.read_word(starts + 8 * key + 8)


@inlined
def _list_events(lists: Any, row: int, cells: int, element: int) -> int:
    if element <= BOOLEANS:
        return list_spikes(lists.index, row, cells, element)
    lists.spare[0] = row
    find_events(lists, lists.spare, np.int64(1), cells, element, cells)
    return lists.ends[0]


@inlined
def _value(lists: Any, event: int, element: int) -> Any:
    return np.float32(1) if element <= BOOLEANS else lists.value[event]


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


def _product(address: int) -> None:
    call, lists = open_call(address)
    index = carray(simd.pointer(call.structure), 1, STRUCTURE)[0]
    step_bytes = _buffer(call, np.int64(1)).time_stride
    for sample in range(call.rows):
        clear_row(lists.targets[sample], call.cells)
        drive, weights = lists.targets[sample] - 4 * call.first_cell, call.weight + sample * call.weight_stride
        for delay in range(index.spread + 1):
            sent = lists.sources[sample] - delay * step_bytes
            for event in range(_list_events(lists, sent, index.sources, call.element)):
                key = (delay * index.sources + lists.index[event]) * index.strips + call.strip
                (first, end), spikes = _range(index.arrival_starts, key), _value(lists, event, call.element)
                for e in range(first, end):
                    out, weight = drive + 4 * _cell(index.arrivals, e), weights + _place(index.arrivals, e)
                    simd.write_float(out, simd.fma_float(spikes, simd.read_float(weight), simd.read_float(out)))


@inlined
def _lay_out_rows(call: Any, lists: Any, operation: Any) -> tuple[int, int]:
    """Makes the table of addresses that the rule is called with. Returns its address, and that of the first row.

    The rows hold the weights, the spike count and the signals. They use a list that finding the events is done with.
    """
    table, count = np.int64(lists.terms.ctypes.data), 2 + operation.own_signals + operation.other_signals
    rows = (table + 8 * (count + operation.constants) + VECTOR - 1) & -VECTOR
    for k in range(count):
        simd.write_word(table + 8 * k, rows + k * _ROW)
    for k in range(count, count + operation.constants):
        simd.write_word(table + 8 * k, simd.read_word(call.addresses + 8 * (_SIGNALS + k - 2)))
    return table, rows


@inlined
def _repeat(row: int, value: Any, count: int) -> None:
    for k in range(0, 4 * count, VECTOR):
        simd.store(row + k, simd.splat(value))


@with_arrays
def _apply_rule(call: Any, lists: Any, sample: int, event: int, delay: int, entries: int, first: int, end: int) -> None:
    """Changes the connections `[first, end)` of `entries`, which are those of one event, `delay` steps ago."""
    operation = carray(simd.pointer(call.operation), 1, OPERATION)[0]
    (table, rows), weights = _lay_out_rows(call, lists, operation), _row(call, _WEIGHTS, sample)
    own, most = operation.own_signals, min(end - first, _BATCH)
    _repeat(rows + _ROW, _value(lists, event, call.element), most)
    for k in range(own):
        signal = _row(call, _SIGNALS + k, sample) - delay * _buffer(call, _SIGNALS + k).time_stride
        _repeat(rows + (2 + k) * _ROW, simd.read_float(signal + 4 * lists.index[event]), most)
    for start in range(first, end, _BATCH):
        count = min(_BATCH, end - start)
        for n in range(count):
            simd.write_float(rows + 4 * n, simd.read_float(weights + _place(entries, start + n)))
        for k in range(own, own + operation.other_signals):
            signal, step_bytes = _row(call, _SIGNALS + k, sample), _buffer(call, _SIGNALS + k).time_stride
            for n in range(count):
                at = signal + 4 * _cell(entries, start + n) - _delay(entries, start + n) * step_bytes
                simd.write_float(rows + (2 + k) * _ROW + 4 * n, simd.read_float(at))
        simd.call(operation.rule, table, table, 1, count)
        for n in range(count):
            simd.write_float(weights + _place(entries, start + n), simd.read_float(rows + 4 * n))


def _update_weights(address: int) -> None:
    """Applies a rule at each spike that has arrived, or at each spike of the strip's own cells."""
    call, lists = open_call(address)
    operation = carray(simd.pointer(call.operation), 1, OPERATION)[0]
    index = carray(simd.pointer(_row(call, _STRUCTURE, 0)), 1, STRUCTURE)[0]
    spikes = _buffer(call, np.int64(_SPIKES))
    call.element = element = spikes.element
    # Bits are read in whole cache lines, so the search may start a little before the strip.
    lowest = 0 if operation.on_source else call.first_cell & -8 * VECTOR
    width = index.sources if operation.on_source else call.first_cell + call.cells - lowest
    skipped = lowest // 8 if element == BITS else lowest * max(element, 1)
    for sample in range(call.samples):
        for delay in range(index.spread + 1 if operation.on_source else 1):
            row = _row(call, _SPIKES, sample) - delay * spikes.time_stride + skipped
            for event in range(_list_events(lists, row, width, element)):
                lists.index[event] = cell = lowest + lists.index[event]
                if operation.on_source:
                    key, entries = (delay * index.sources + cell) * index.strips + call.strip, index.arrivals
                    first, end = _range(index.arrival_starts, key)
                else:
                    (first, end), entries = _range(index.target_starts, cell), index.by_target
                if first < end and (operation.on_source or cell >= call.first_cell):
                    _apply_rule(call, lists, sample, event, delay, entries, first, end)


def _needs(values: int, rows: int, sources: int, cells: int) -> Needed:
    """For rules that read so many signals and constants."""
    return Needed(1, max(2 * max(sources, cells) + 1024, (values + 3) * (_ROW + 8) // 8))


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
        if strips not in known:
            arrays = _lists(self.kind, strip_edges(self.cells, strips))
            record = Structure(*(x.ctypes.data for x in arrays), self.sources, strips, self.kind.spread)  # type: ignore[call-arg]
            known.setdefault(strips, (torch.tensor(record, device="cpu"), arrays))  # another thread may have been first
        return known[strips][0]


_structures: WeakKeyDictionary[Sparse, dict[int, tuple[Tensor, tuple[np.ndarray, ...]]]] = WeakKeyDictionary()
"""By the number of strips, with the arrays that the record points to."""


def _lists(kind: Plastic, edges: list[int]) -> tuple[np.ndarray, ...]:
    """The arrays of a `Structure`."""

    def entries(order: np.ndarray, cells: np.ndarray, delays: np.ndarray | None) -> np.ndarray:
        listed = np.zeros(len(order), _ENTRY)
        listed["connection"], listed["cell"] = order, cells[order]
        if delays is not None:
            listed["delay"] = delays[order]
        return listed

    arrivals, by_target = kind.by_arrival(edges), kind.by_target()
    return (
        arrivals.starts,
        entries(arrivals.order, kind.connections.targets, None),  # a target's signals are never delayed
        by_target.starts,
        entries(by_target.order, kind.source_of_each(), kind.connections.delays),
    )
