"""The CPU time loop. It is compiled once, and runs any pass from the records that describe it.

Threads divide a job in one of two ways. Usually each takes a slice of the batch, a tile of samples at a time, through
blocks of steps that fit the cache. With fewer samples than threads, each can take a strip of every group's cells
instead, and they meet whenever one needs the others' signals.
Threads write far apart, since a core that prefetches past its own rows takes them from the core that is using them.
The machine knows no neuron and no kind of link: it calls their functions by address.
"""

from typing import Any

import numpy as np
from numba import carray

from snn.kernels.cpu import sharing, simd
from snn.kernels.cpu.lowlevel import VECTOR, inlined, with_arrays
from snn.kernels.cpu.records import BITS, BUFFER, CALL, JOB, OPERATION, PACKED, PHASE, SLICES_FINISHED, VIEW, When, Work
from snn.kernels.cpu.workspace import lists_at

STRIP_BYTES = 256
"""Each strip counts the rounds that have been taken and finished, on cache lines of their own."""
_TAKEN, _FINISHED = 0, 128
_PATIENCE = 200  # turns, or a few microseconds, before a thread takes over a strip that nobody has started
_NAP_MICROSECONDS, _MOST_NAPS = 100, 512
_FETCHED_BITS = 8192
_OPERATION_BYTES = OPERATION.itemsize


def work(address: int) -> None:
    """Do this thread's part of the job at `address`."""
    job = carray(simd.pointer(address), 1, JOB)[0]
    mode = simd.swap_float_mode(simd.FLUSH_DENORMALS)
    if job.strips > 1:
        _run_strips(job)
    else:
        _run_slices(job)
    simd.swap_float_mode(mode)


@with_arrays
def _run_slices(job: Any) -> None:
    """Runs slices until none is left, then helps the threads that still run one."""
    for _ in range(job.slices):
        part = simd.fetch_add(job.address, 1)
        if part >= job.slices:
            break
        first, end = job.batch * part // job.slices, job.batch * (part + 1) // job.slices
        for sample in range(first, end, job.tile):
            for done in range(0, job.stop - job.start, job.block):
                fresh = job.first_gradients != 0 and sample == first and done == 0
                _run_window(job, part, sample, min(job.tile, end - sample), done, np.int64(0), job.phase_count, fresh)
        simd.fetch_add(job.address + SLICES_FINISHED, 1)
    if job.give_way:
        sharing.help_others(job)


@with_arrays
def _run_strips(job: Any) -> None:
    """Runs its own strip through each round, which is the work between two meetings, and waits for the other strips.

    It takes over a strip whose thread is late, so the job ends even if some threads never come. If a strip
    that has been taken is very late, its thread has lost its core to other work, and every round could be as slow.
    This thread then sleeps, for longer each time, and leaves its strip to the others.
    """
    phases = carray(simd.pointer(job.phases), job.phase_count, PHASE)
    own, rounds, helped, naps = simd.fetch_add(job.address, 1), 0, False, 1
    for done in range(0, job.stop - job.start, job.window):
        first = done * 0  # not a literal, for which Numba would compile `_run_window` again
        for end in range(1, job.phase_count + 1):
            if end < job.phase_count and not phases[end].meets:
                continue
            patience, helped = 0 if helped else _PATIENCE, False
            for k in range(job.strips):
                strip = (own + k) % job.strips
                counts, turns = job.rounds + strip * STRIP_BYTES, 0
                while simd.watch(counts + _FINISHED) <= rounds:
                    if (k == 0 or turns == patience) and simd.swap_if(counts + _TAKEN, rounds, rounds + 1):
                        _run_window(job, strip, np.int64(0), job.batch, done, first, end, np.bool_(False))
                        simd.publish(counts + _FINISHED, rounds + 1)
                        helped = k > 0
                    else:
                        turns += 1
                        simd.pause(turns)
                        if turns > _PATIENCE + job.longest_wait:
                            _stay_away(job, naps)
                            turns, naps = 0, min(4 * naps, _MOST_NAPS)
            first, rounds = end, rounds + 1
    simd.publish(job.address + SLICES_FINISHED, 1)


@inlined
def _stay_away(job: Any, naps: int) -> None:
    for _ in range(naps if job.sleep else 0):
        if not simd.watch(job.address + SLICES_FINISHED):
            simd.call(job.sleep, _NAP_MICROSECONDS, 0, 0, 0)


@with_arrays
def _run_window(job: Any, part: int, sample: int, samples: int, done: int, first: int, end: int, fresh: bool) -> None:
    """Runs phases `[first, end)` of the window that follows `done` steps, for one tile of a slice or a strip.

    `fresh` says that this part's sums of weight gradients hold nothing yet.
    """
    strip = part if job.strips > 1 else 0
    buffers = carray(simd.pointer(job.buffers), job.view_count, BUFFER)
    views = carray(simd.pointer(job.views), (job.strips, job.view_count), VIEW)[strip]
    operations = carray(simd.pointer(job.operations), (job.strips, job.operation_count), OPERATION)[strip]
    phases = carray(simd.pointer(job.phases), job.phase_count, PHASE)
    # at[step, view] is the address of the tile's first sample. Its last row holds the strides between samples.
    base = job.workspace + part * job.workspace_bytes
    at = carray(simd.pointer(base), (job.block + 1, job.view_count), np.int64)
    call_address = base + 8 * at.size
    call, lists = carray(simd.pointer(call_address), 1, CALL)[0], lists_at(call_address, job)
    call.job, call.offer, call.samples = job.address, job.offers + part * sharing.OFFER_BYTES, samples

    skipped = done % job.block  # of the block's steps, by earlier windows
    steps = min(job.block, job.stop - job.start - done + skipped)
    t = job.stop - done - steps if job.backward else job.start + done - skipped
    for v in range(job.view_count if first == 0 and skipped == 0 else 0):
        view = views[v]
        buffer = buffers[view.buffer]
        origin = buffer.address + view.plane * buffer.plane_stride + view.offset
        origin += sample * buffer.sample_stride + part * buffer.thread_stride
        row = (t + view.shift) % buffer.ring if buffer.ring else t - job.chunk_start + view.shift
        stride = samples * buffer.row_stride if buffer.time_stride == PACKED else buffer.time_stride
        for step in range(steps):
            at[step, v] = origin + row * stride
            row = 0 if row + 1 == buffer.ring else row + 1
        at[job.block, v] = buffer.row_stride

    steps = min(job.window, steps - skipped)
    for p in range(first if job.strips > 1 else end, end):  # what other cores wrote is far away, so ask for all of it
        for o in range(phases[p].first, phases[p].end):
            source = operations[o].first_view + 1
            if operations[o].work == Work.PRODUCT and buffers[views[source].buffer].element == BITS:
                for line in range(0, min(operations[o].sources, _FETCHED_BITS) // 8, VECTOR):
                    simd.prefetch(at[skipped, source] + line)
    for p in range(first, end):
        phase = phases[p]
        span, last = steps if phase.when == When.EACH_BLOCK else 1, steps
        if phase.when >= When.FIRST:
            last = int(done == 0 if phase.when == When.FIRST else done + steps == job.stop - job.start)
        for i in range(0, last, span):
            now = steps - span - i if job.backward else skipped + i
            for o in range(phase.first, phase.end):
                op = operations[o]
                v = op.first_view
                if op.cells == 0 or t + now < job.chunk_start - op.spread:
                    continue
                addresses = base + 8 * (now * job.view_count + v)
                strides = base + 8 * (job.block * job.view_count + v)
                if op.work == Work.UPDATE:
                    simd.call(op.function, addresses, strides, samples, op.cells)
                    continue
                call.strip, call.first_cell, call.cells = strip, op.first_cell, op.cells
                call.operation = job.operations + _OPERATION_BYTES * (strip * job.operation_count + o)
                if op.work == Work.WEIGHT_UPDATE:
                    call.addresses, call.strides = addresses, strides
                    simd.call(op.function, call_address, 0, 0, 0)
                    continue
                for step in range(span):
                    for b in range(samples):
                        r = step * samples + b
                        lists.targets[r] = at[now + step, v] + b * at[job.block, v]
                        lists.sources[r] = at[now + step, v + 1] + b * at[job.block, v + 1]
                call.rows, call.sources = span * samples, op.sources
                call.element = buffers[views[v + 1].buffer].element
                call.weight, call.weight_stride, call.structure = at[0, v + 2], at[job.block, v + 2], at[0, v + 3]
                call.add = op.add != 0 and not (op.work == Work.WEIGHT_GRADIENT and fresh)
                if op.work == Work.TRANSPOSE_AT:
                    call.at_element = buffers[views[v + 4].buffer].element
                    for r in range(call.rows):
                        lists.spare[r] = at[now + r // samples, v + 4] + r % samples * at[job.block, v + 4]
                if op.spread:
                    timed = views[v + 1 if job.backward and op.work == Work.PRODUCT else v]
                    call.step, call.ring = t + now + timed.shift, buffers[timed.buffer].ring
                    call.time_stride = buffers[timed.buffer].time_stride
                simd.call(op.function, call_address, 0, 0, 0)
