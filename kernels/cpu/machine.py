"""The CPU time loop. It is compiled once, and runs any pass from the records that describe it.

Each thread takes a slice of the batch, a tile of samples at a time, through blocks of steps that fit the cache.
Threads write far apart, since a core that prefetches past its own rows takes them from the core that is using them.
The machine knows no neuron and no kind of link: it calls their functions by address.
"""

import numpy as np
from numba import carray

from snn.kernels.cpu import sharing, simd
from snn.kernels.cpu.records import BUFFER, CALL, JOB, OPERATION, PACKED, PHASE, SLICES_FINISHED, VIEW, When, Work
from snn.kernels.cpu.workspace import lists_at


def work(address: int) -> None:
    """Run slices of the job at `address` until none is left, then help the threads that still run one."""
    job = carray(simd.pointer(address), 1, JOB)[0]
    buffers = carray(simd.pointer(job.buffers), job.view_count, BUFFER)
    views = carray(simd.pointer(job.views), job.view_count, VIEW)
    operations = carray(simd.pointer(job.operations), job.view_count, OPERATION)
    phases = carray(simd.pointer(job.phases), job.phase_count, PHASE)
    mode = simd.swap_float_mode(simd.FLUSH_DENORMALS)
    for _ in range(job.slices):
        thread = simd.fetch_add(address, 1)
        if thread >= job.slices:
            break
        # at[step, view] is the address of the tile's first sample. Its last row holds the strides between samples.
        base = job.workspace + thread * job.workspace_bytes
        at = carray(simd.pointer(base), (job.block + 1, job.view_count), np.int64)
        call_address = base + 8 * at.size
        call, lists = carray(simd.pointer(call_address), 1, CALL)[0], lists_at(call_address, job)
        call.job, call.offer = address, job.offers + thread * sharing.OFFER_BYTES
        end, first_gradients = job.batch * (thread + 1) // job.slices, job.first_gradients != 0
        for sample in range(job.batch * thread // job.slices, end, job.tile):
            samples = min(job.tile, end - sample)
            for done in range(0, job.stop - job.start, job.block):
                steps = min(job.block, job.stop - job.start - done)
                t = job.stop - done - steps if job.backward else job.start + done
                for v in range(job.view_count):
                    view = views[v]
                    buffer = buffers[view.buffer]
                    origin = buffer.address + view.plane * buffer.plane_stride
                    origin += sample * buffer.sample_stride + thread * buffer.thread_stride
                    row = (t + view.shift) % buffer.ring if buffer.ring else t - job.chunk_start + view.shift
                    stride = samples * buffer.row_stride if buffer.time_stride == PACKED else buffer.time_stride
                    for step in range(steps):
                        at[step, v] = origin + row * stride
                        row = 0 if row + 1 == buffer.ring else row + 1
                    at[job.block, v] = buffer.row_stride

                for phase in phases:
                    span, last = steps if phase.when == When.EACH_BLOCK else 1, steps
                    if phase.when >= When.FIRST:
                        last = int(done == 0 if phase.when == When.FIRST else done + steps == job.stop - job.start)
                    for i in range(0, last, span):
                        first = steps - span - i if job.backward else i
                        for o in range(phase.first, phase.end):
                            op = operations[o]
                            v = op.first_view
                            if op.work == Work.UPDATE:
                                addresses = base + 8 * (first * job.view_count + v)
                                strides = base + 8 * (job.block * job.view_count + v)
                                simd.call(op.function, addresses, strides, samples, op.cells)
                                continue
                            for step in range(span):
                                for b in range(samples):
                                    r = step * samples + b
                                    lists.targets[r] = at[first + step, v] + b * at[job.block, v]
                                    lists.sources[r] = at[first + step, v + 1] + b * at[job.block, v + 1]
                            call.rows, call.sources, call.cells = span * samples, op.sources, op.cells
                            call.element = buffers[views[v + 1].buffer].element
                            call.weight, call.weight_stride = at[0, v + 2], at[job.block, v + 2]
                            call.add = op.add != 0 and not (op.work == Work.WEIGHT_GRADIENT and first_gradients)
                            simd.call(op.function, call_address, 0, 0, 0)
                first_gradients = False
        simd.fetch_add(address + SLICES_FINISHED, 1)
    if job.give_way:
        sharing.help_others(job)
    simd.swap_float_mode(mode)
