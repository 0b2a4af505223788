"""The weight gradients of lists of connections: for each one, its source times its target's gradient, over all rows.

Both are read from copies by cell. Every sum has a fixed order.
"""

from functools import cache
from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.padding import ceil_div, power_of_two
from snn.kernels.gpu import csr
from snn.kernels.gpu.gather import REGISTERS, vector_of, zeros
from snn.kernels.gpu.launch import Kernel, multiprocessors

_PROGRAMS = 8  # for each multiprocessor, so that none is idle for long at the end
_LEAST_ROWS = 512  # for a program, which ends with a sum across its lanes


@triton.jit
def _index(indices: tl.tensor, k: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The other ends of connections `k`, as int64."""
    index = tl.load(indices + k, inside, 0).to(tl.int64)
    if indices.dtype.element_ty == tl.int16:
        index &= 0xFFFF
    return index


@triton.jit
def _correlate(
    starts: tl.tensor,
    targets: tl.tensor,
    delays: tl.tensor,
    x: tl.tensor,
    d_drive: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    shift: tl.tensor,
    pieces: tl.tensor,
    x_stride: tl.tensor,
    d_stride: tl.tensor,
    DELAYED: tl.constexpr,
    CONNECTIONS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """For each connection, the sum over rows of its source times `d_drive` at its target. Both are by cell.

    `pieces` programs share a source. The gradient is loaded only where the source is not zero.
    """
    source, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    stop = tl.load(starts + source + 1)
    for first in range(tl.load(starts + source) + piece * CONNECTIONS, stop, pieces * CONNECTIONS):
        k = first + tl.arange(0, CONNECTIONS)[:, None].to(tl.int64)
        target = _index(targets, k, k < stop)
        values = x + source.to(tl.int64) * x_stride + shift.to(tl.int64) * batch
        total = tl.zeros((CONNECTIONS, LANES), tl.float32)
        if DELAYED:
            back = tl.load(delays + k, k < stop, 0).to(tl.int64) * batch
        for done in range(0, rows, LANES):
            row = done + tl.arange(0, LANES)[None, :]
            if DELAYED:
                value = tl.load(values - back + row, (k < stop) & (row < rows), 0)
            else:
                value = tl.broadcast_to(tl.load(values + row, row < rows, 0), (CONNECTIONS, LANES))
            total = tl.fma(value, tl.load(d_drive + target * d_stride + row, (k < stop) & (value != 0), 0), total)
        tl.store(out + k, tl.sum(total, 1)[:, None], k < stop)


@triton.jit
def _correlate_taps(
    starts: tl.tensor,
    sources: tl.tensor,
    delays: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    d_drive: tl.tensor,
    out: tl.tensor,
    cells: tl.tensor,
    steps: tl.tensor,
    vectors: tl.tensor,
    shift: tl.tensor,
    x_steps: tl.tensor,
    d_steps: tl.tensor,
    groups: tl.tensor,
    pieces: tl.tensor,
    out_stride: tl.tensor,
    VECTOR: tl.constexpr,
    CONNECTIONS: tl.constexpr,
    CELLS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes CONNECTIONS into each of CELLS targets, and LANES rows in every `pieces * LANES`.

    A target's gradient is loaded once for all its connections. A source's value is loaded once for both taps: the
    late tap delivers it one step after the early one. Targets with the same sources find them in the L1 cache.
    """
    blocks = (cells + CELLS - 1) // CELLS
    block, rest = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    group, piece = rest % groups, rest // groups
    batch, rows = vectors * VECTOR, steps * vectors * VECTOR
    cell = block * CELLS + tl.arange(0, CELLS)[:, None]
    start = tl.load(starts + cell, cell < cells, 0)
    count = (tl.load(starts + cell + 1, cell < cells, 0) - start).to(tl.int32)
    d_cell = d_drive + cell.to(tl.int64) * d_steps * batch
    for along in range(group * CONNECTIONS, tl.max(count), groups * CONNECTIONS):
        left = count - along
        late_values: tl.tuple = ()
        for j in tl.static_range(CONNECTIONS):
            k, inside = start + along + j, j < left
            step = shift - 1 - tl.load(delays + k, inside, 0).to(tl.int32)
            late_values += (x + (_index(sources, k, inside) * x_steps + step) * batch,)
        early, late = zeros(CONNECTIONS, CELLS, LANES), zeros(CONNECTIONS, CELLS, LANES)
        # What the late tap delivers at a row, the early tap delivered a step before. So it needs one step more.
        for first in range(piece * LANES, rows + batch, pieces * LANES):
            row = first + tl.arange(0, LANES)[None, :]
            d_late = tl.load(d_cell + row, (left > 0) & (row < rows), 0)
            d_early = tl.load(d_cell + (row - batch), (left > 0) & (row >= batch) & (row < rows + batch), 0)
            next_early: tl.tuple = ()
            next_late: tl.tuple = ()
            for j in tl.static_range(CONNECTIONS):
                value = tl.load(late_values[j] + row, (j < left) & (row < rows + batch), 0)
                next_early += (tl.fma(value, d_early, early[j]),)
                next_late += (tl.fma(value, d_late, late[j]),)
            early, late = next_early, next_late
        for j in tl.static_range(CONNECTIONS):
            k, inside = start + along + j, j < left
            place = out + piece * 2 * out_stride + tl.load(order + k, inside, 0)
            tl.store(place, tl.sum(early[j], 1)[:, None], inside)
            tl.store(place + out_stride, tl.sum(late[j], 1)[:, None], inside)


@cache
def _correlate_kernel(targets: torch.dtype, delays: torch.dtype | None) -> Kernel:
    """A kernel is compiled for the types of its first arguments, so each has its own."""
    return Kernel(
        _correlate, {"DELAYED": delays is not None, "CONNECTIONS": 16, "LANES": 64}, num_warps=4, num_stages=1
    )


@cache
def _taps_kernel(vector: int, *types: torch.dtype) -> Kernel:
    # A thread has two sums of one vector for each connection. With eight connections, its registers would spill.
    tile = {"VECTOR": vector, "CONNECTIONS": 7, "CELLS": 8 * vector, "LANES": 32}
    return Kernel(_correlate_taps, tile, num_warps=8, num_stages=1, maxnreg=REGISTERS)


def weight_gradient(connections: csr.Csr, x: Tensor, shift: int, d_drive: Tensor, steps: int) -> Tensor:
    """The gradient of each connection of CSR by source, over so many steps of `x` and `d_drive` by cell."""
    starts, targets, delays = connections.starts, connections.indices, connections.delays
    kernel = _correlate_kernel(targets.dtype, None if delays is None else delays.dtype)
    out, batch = x.new_empty(len(targets)), x.shape[2]
    if pieces := ceil_div(len(targets), connections.rows * kernel.constants["CONNECTIONS"]):
        tensors = starts, targets, targets if delays is None else delays, x, d_drive, out
        kernel(connections.rows * pieces, *tensors, steps * batch, batch, shift, pieces, x.stride(0), d_drive.stride(0))
    return out


def tap_gradients(connections: csr.Csr, x: Tensor, shift: int, d_drive: Tensor, steps: int) -> Tensor:
    """The gradients of the early and the late taps of CSR by target, as (2, connections) in the kind's own order."""
    indices = connections.indices, cast(Tensor, connections.delays), cast(Tensor, connections.order)
    cells, count, batch = connections.rows, len(connections.indices), x.shape[2]
    if not count:
        return x.new_empty(2, 0)
    vector = vector_of(batch)
    kernel = _taps_kernel(vector, *(array.dtype for array in indices))
    groups = ceil_div(count, cells * kernel.constants["CONNECTIONS"])
    tiles = ceil_div(cells, kernel.constants["CELLS"]) * groups
    # With a power of two, as batches usually are, a program follows the same samples through time.
    wanted = ceil_div(_PROGRAMS * multiprocessors(x.device), tiles)
    pieces = power_of_two(min(wanted, ceil_div(steps * batch, _LEAST_ROWS)))
    out = x.new_empty(pieces, 2, count)
    integers = cells, steps, batch // vector, shift, x.shape[1], d_drive.shape[1], groups, pieces, count
    kernel(tiles * pieces, connections.starts, *indices, x, d_drive, out, *integers)
    return out.sum(0) if pieces > 1 else out[0]
