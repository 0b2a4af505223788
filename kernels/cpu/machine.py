"""The CPU time loop. It is compiled once, and runs any pass from tables that describe it.

Each thread takes a slice of the batch, a tile of samples at a time, through blocks of steps that fit the cache.
Threads write far apart, since a core that prefetches past its own rows takes them from the core that is using them.
Only the updates are generated for a network; they are called by address.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import carray, njit

from snn.kernels.cpu import sharing, simd
from snn.kernels.cpu.lowlevel import VECTOR, inlined, internal, record_type
from snn.kernels.cpu.products import TASK
from snn.kernels.cpu.rows import BOOLEANS, FLOATS, copy_rows, find_events, sort_by_source
from snn.kernels.cpu.transposes import COLUMN, TURNED_ROWS, turn
from snn.kernels.cpu.wiring import scatter

UPDATE, SPARSE, DENSE, WIRED, COPY, OUTER, TURNED = range(7)
"""Products are SPARSE if their sources may be mostly zero, TURNED if their weights are, and WIRED if both are."""

EACH_BLOCK, EACH_STEP, ENTRY, EXIT = range(4)
"""When a phase runs. The last two are once for a tile."""

DENSE_SHARE = 0.42
"""With more than this share of nonzero sources, GEMM is faster than adding rows, if those are long."""
_FINDING = 3 * VECTOR  # finding an event takes as long as adding a row of this many bytes

BUFFER = record_type("address item plane time batch sample thread ring")
"""Strides in bytes. `batch` steps within a tile, and `sample` and `thread` find a tile's start. A ring keeps
step `t` in row `t % ring`. With a negative `time`, a tile's steps follow each other without a gap."""
PORT = record_type("buffer shift plane")
OPERATION = record_type("code port function sources cells add")
"""Ports, from `port` on: an update's own, or a product's target, source and weight (for OUTER, gradient)."""
PHASE = record_type("first last when")
JOB = record_type(
    "ticket finished idle address slices batch tile block start stop backward unwritten buffers ports port_count "
    "operations phases phase_count workspace workspace_size rows events offers multiply give_way"
)
"""The first three count, from zero. `unwritten` means that the gradients hold no sums yet. `multiply` and `give_way`
are addresses of functions; without the second, no thread waits to help another."""


class Lists(NamedTuple):
    """A thread's working lists for one product."""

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


def workspace_bytes(block: int, ports: int, rows: int, events: int, dense: int) -> int:
    """A thread's port addresses, then its `Lists`."""
    return (8 * (block + 1) * ports + 32 * rows + 32 * events) // VECTOR * VECTOR + 3 * VECTOR + dense


@njit(inline="always")
def _lists(address: int, rows: int, events: int, offer: int) -> Lists:
    by_row = carray(simd.pointer(address), (4, rows), np.int64)
    integers = carray(simd.pointer(address + 32 * rows), (3, events), np.int64)
    floats = carray(simd.pointer(address + 32 * rows + 24 * events), (2, events), np.float32)
    end = (address + 32 * rows + 32 * events + VECTOR - 1) // VECTOR * VECTOR
    task = carray(simd.pointer(end), 1, TASK)
    targets, sources, ends, spare = by_row[0], by_row[1], by_row[2], by_row[3]
    return Lists(
        targets,
        sources,
        ends,
        spare,
        integers[0],
        integers[1],
        integers[2],
        floats[0],
        floats[1],
        task,
        end + 2 * VECTOR,
        offer,
    )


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
def _multiply_turned(job: Any, op: Any, count: int, wiring: int, add: bool, lists: Lists) -> None:
    """A product with packed weights. The rows become columns, whose sums are events."""
    task, connections = lists.task[0], simd.read_word(wiring + 8 * op.cells - 8)
    terms, sums = wiring + 8 * op.cells, lists.dense + (op.sources + 8) * COLUMN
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
def _multiply(job: Any, op: Any, count: int, item: int, matrix: int, pitch: int, add: bool, lists: Lists) -> None:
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

    # One row has no weights to reuse, so GEMM would gain nothing.
    limit = sources if count == 1 else int(count * sources * DENSE_SHARE * width / (width + _FINDING))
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


def work(address: int) -> None:
    """Run slices of the job at `address` until none is left, then help the threads that still run one."""
    job = carray(simd.pointer(address), 1, JOB)[0]
    buffers = carray(simd.pointer(job.buffers), job.port_count, BUFFER)
    ports = carray(simd.pointer(job.ports), job.port_count, PORT)
    operations = carray(simd.pointer(job.operations), job.port_count, OPERATION)
    phases = carray(simd.pointer(job.phases), job.phase_count, PHASE)
    mode = simd.swap_float_mode(simd.FLUSH_DENORMALS)
    for _ in range(job.slices):
        thread = simd.fetch_add(address, 1)
        if thread >= job.slices:
            break
        # at[step, port] is the address of the tile's first sample. Its last row holds the strides between samples.
        base = job.workspace + thread * job.workspace_size
        at = carray(simd.pointer(base), (job.block + 1, job.port_count), np.int64)
        lists = _lists(base + 8 * at.size, job.rows, job.events, job.offers + thread * sharing.OFFER_BYTES)
        end, unwritten = job.batch * (thread + 1) // job.slices, job.unwritten != 0
        for sample in range(job.batch * thread // job.slices, end, job.tile):
            samples = min(job.tile, end - sample)
            for done in range(0, job.stop - job.start, job.block):
                steps = min(job.block, job.stop - job.start - done)
                t = job.stop - done - steps if job.backward else job.start + done
                for p in range(job.port_count):
                    port = ports[p]
                    buffer = buffers[port.buffer]
                    origin = buffer.address + port.plane * buffer.plane
                    origin += sample * buffer.sample + thread * buffer.thread
                    row = (t + port.shift) % buffer.ring if buffer.ring else t - job.start + port.shift
                    time = buffer.time if buffer.time >= 0 else samples * buffer.batch
                    for step in range(steps):
                        at[step, p] = origin + row * time
                        row = 0 if row + 1 == buffer.ring else row + 1
                    at[job.block, p] = buffer.batch

                for phase in phases:
                    span, last = steps if phase.when == EACH_BLOCK else 1, steps
                    if phase.when >= ENTRY:
                        last = int(done == 0 if phase.when == ENTRY else done + steps == job.stop - job.start)
                    for i in range(0, last, span):
                        first = steps - span - i if job.backward else i
                        for o in range(phase.first, phase.last):
                            op = operations[o]
                            p = op.port
                            if op.code == UPDATE:
                                addresses = base + 8 * (first * job.port_count + p)
                                strides = base + 8 * (job.block * job.port_count + p)
                                simd.call(op.function, addresses, strides, samples, op.cells)
                                continue
                            for step in range(span):
                                for b in range(samples):
                                    lists.targets[step * samples + b] = at[first + step, p] + b * at[job.block, p]
                                    lists.rows[step * samples + b] = at[first + step, p + 1] + b * at[job.block, p + 1]
                            item, count = buffers[ports[p + 1].buffer].item, span * samples
                            add = op.add != 0 and not (op.code == OUTER and unwritten)
                            if op.code == COPY:
                                gap = np.int64(VECTOR)
                                copy_rows(lists.targets, lists.rows, count, op.sources, item, op.cells, add, gap)
                            elif op.code == TURNED:
                                _multiply_turned(job, op, count, at[0, p + 2], add, lists)
                            else:
                                _multiply(job, op, count, item, at[0, p + 2], at[job.block, p + 2], add, lists)
                unwritten = False
        simd.fetch_add(address + sharing.FINISHED, 1)
    if job.give_way:
        sharing.help_others(job)
    simd.swap_float_mode(mode)
