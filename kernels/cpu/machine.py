"""The CPU time loop. It is compiled once, and runs any pass from tables that describe it.

Each thread takes a slice of the batch, a tile of samples at a time, through blocks of steps that fit the cache.
Threads write far apart, since a core that prefetches past its own rows takes them from the core that is using them.
Only the updates are generated for a network; they are called by address.
"""

import numpy as np
from numba import carray

from snn.kernels.cpu import sharing, simd
from snn.kernels.cpu.lowlevel import VECTOR, record_type
from snn.kernels.cpu.operands import COPY, OUTER, TURNED, UPDATE, lists_at, multiply, multiply_turned
from snn.kernels.cpu.rows import copy_rows

EACH_BLOCK, EACH_STEP, ENTRY, EXIT = range(4)
"""When a phase runs. The last two are once for a tile."""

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
        lists = lists_at(base + 8 * at.size, job.rows, job.events, job.offers + thread * sharing.OFFER_BYTES)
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
                                multiply_turned(job, op, count, at[0, p + 2], add, lists)
                            else:
                                multiply(job, op, count, item, at[0, p + 2], at[job.block, p + 2], add, lists)
                unwritten = False
        simd.fetch_add(address + sharing.FINISHED, 1)
    if job.give_way:
        sharing.help_others(job)
    simd.swap_float_mode(mode)
