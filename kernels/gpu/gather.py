"""The products of sparse links that read a value for every connection, and their weight gradient.

Over CSR by target, a gather is the product from an input or a continuous signal. Over CSR by source it is the
transpose. A thread adds a row's terms one by one, so no result depends on the tile, the batch or the chunk.

Values are read from a copy *by cell*, shaped (width, time, batch), where a connection's loads are contiguous.
"""

from collections.abc import Sequence
from enum import StrEnum, auto
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.engine import Buffers
from snn.kernels.fused.padding import ceil_div
from snn.kernels.fused.passes import Buffer, Pass
from snn.kernels.gpu import csr
from snn.kernels.gpu.launch import Kernel
from snn.kernels.gpu.table import Launch, Table, address, span

_VALUES, _STEPS, _SHIFT, _FIRST_LINK, _OUT, _ADD, _FIELDS = (tl.constexpr(csr.OWN_FIELDS + i) for i in range(7))


class _Holds(StrEnum):
    BY_CELL = auto()


class Gathered(NamedTuple):
    """A link in a launch. Links with the same `out` must be neighbours, and the first of them says whether to add."""

    connections: csr.Csr
    """With a row for each column of `out`."""
    weights: Tensor
    values: Tensor
    """By cell. At step `t`, the quickest connections read its step `t + shift`."""
    shift: int
    out: Tensor
    """(time, batch, padded width)."""
    add: bool


def by_cell(buffer: Buffer) -> Buffer:
    """The name of a buffer's copy by cell."""
    return Buffer(_Holds.BY_CELL, buffer)


def copy_by_cell(work: Pass, buffers: Buffers, buffer: Buffer, written: slice = slice(None)) -> Tensor:
    """A buffer's copy by cell. It is made from the steps that are `written`, and stays with the chunk's buffers."""
    if by_cell(buffer) not in buffers:
        rows = buffers[buffer][:, :, : work.widths[buffer]].permute(2, 0, 1)
        buffers[by_cell(buffer)] = copy = rows.new_empty(rows.shape, dtype=torch.float32)
        copy[:, written] = rows[:, written]
    return buffers[by_cell(buffer)]


def drop_copies(buffers: Buffers) -> None:
    for buffer in [buffer for buffer in buffers if buffer.holds is _Holds.BY_CELL]:
        del buffers[buffer]


@triton.jit
def _gather(
    table: tl.tensor,
    begin: tl.tensor,
    length: tl.tensor,
    vectors: tl.tensor,
    place: tl.tensor,
    links: tl.tensor,
    blocks: tl.tensor,
    LINKS: tl.constexpr,
    INDEX_SIZE: tl.constexpr,
    DELAY_SIZE: tl.constexpr,
    BACKWARD: tl.constexpr,
    VECTOR: tl.constexpr,
    CELLS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program sums all links into CELLS columns of one result, for LANES rows, each a step of a sample.

    The batch comes as a number of `vectors`, from which the compiler knows that it may load VECTOR floats at once.
    """
    first, end, steps = span(table, begin, length)
    if BACKWARD:
        first, end = steps - end, steps - first
    batch, block = vectors.to(tl.int64) * VECTOR, tl.program_id(0) % blocks
    row = first * batch + tl.program_id(0) // blocks * LANES + tl.arange(0, LANES)[None, :]
    present = row < end * batch
    last = csr.last_link(table + place, links, block, _FIELDS, LINKS)
    own = table + place + last * _FIELDS
    cells = tl.load(own + csr.ROWS)
    cell = (block - tl.load(own + csr.FIRST_BLOCK)) * CELLS + tl.arange(0, CELLS)[:, None]
    total = tl.zeros((CELLS, LANES), tl.float32)
    for i in range(tl.load(own + _FIRST_LINK).to(tl.int32), last + 1):
        record = table + place + i * _FIELDS
        link, starts = csr.arrays(record), address(record + csr.STARTS, tl.int64)
        start, stop = tl.load(starts + cell, cell < cells, 0), tl.load(starts + cell + 1, cell < cells, 0)
        # The hint of alignment would be lost on the result of a call, such as one of `address`.
        aligned = tl.multiple_of(tl.load(record + _VALUES).to(tl.pointer_type(tl.float32)), 16)
        values = aligned + tl.load(record + _SHIFT) * batch + row
        stride = tl.load(record + _STEPS) * batch
        for along in range(0, tl.max(stop - start), 8):
            for j in tl.static_range(8):  # so many loads are in flight at once
                k = start + along + j
                index, delay, weight = csr.connections(link, k, k < stop, INDEX_SIZE, DELAY_SIZE)
                x = tl.load(
                    values + (index * stride + (delay if BACKWARD else -delay) * batch), (k < stop) & present, 0
                )
                total = tl.fma(x, tl.broadcast_to(weight, (CELLS, LANES)), total)
    out, inside = address(own + _OUT, tl.float32) + row * ((cells + 15) // 16 * 16) + cell, (cell < cells) & present
    tl.store(out, total + tl.load(out, inside & (tl.load(own + _ADD) != 0), 0), inside)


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
        target = tl.load(targets + k, k < stop, 0).to(tl.int64)
        if targets.dtype.element_ty == tl.int16:
            target &= 0xFFFF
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


@cache
def _gather_kernel(backward: bool, lanes: int, vector: int, **formats: int) -> Kernel:
    # A thread has one vector. Programs are small, so that a few thousand cells fill the chip.
    tile = {"VECTOR": vector, "CELLS": 64 * vector // lanes, "LANES": lanes}
    return Kernel(_gather, formats | {"BACKWARD": backward} | tile, num_warps=2, num_stages=1)


@cache
def _correlate_kernel(targets: torch.dtype, delays: torch.dtype | None) -> Kernel:
    """A kernel is compiled for the types of its first arguments, so each has its own."""
    return Kernel(
        _correlate, {"DELAYED": delays is not None, "CONNECTIONS": 16, "LANES": 64}, num_warps=4, num_stages=1
    )


def gather(table: Table, links: Sequence[Gathered], length: int, batch: int, backward: bool) -> Launch:
    """The launch that does these links for `length` steps. A `backward` one counts from the end."""
    lanes = 1 if length * batch < 4 else 8 if length * batch <= 16 else 32
    vector = 1 if batch % 4 else 4
    kernel = _gather_kernel(backward, lanes, vector, **csr.formats([link.connections for link in links]))
    entries, blocks, first_link, first_block = [], 0, 0, 0
    for i, (connections, weights, values, shift, out, _) in enumerate(links):
        if not i or out is not links[i - 1].out:
            first_link, first_block = i, blocks
            blocks += ceil_div(connections.rows, kernel.constants["CELLS"])
        entries += connections.fields(first_block, weights)
        entries += [values, values.shape[1], shift, first_link, out, int(links[first_link].add)]
    integers = length, batch // vector, table.add(entries), len(links), blocks
    return Launch(kernel, blocks * ceil_div(length * batch, lanes), integers)


def product(link: Gathered, backward: bool) -> None:
    """One link's product or transpose over a whole chunk."""
    steps, batch, _ = link.out.shape
    table = Table(steps, link.out.device)
    launch = gather(table, [link], steps, batch, backward)
    launch(table.on_device(), 0)


def weight_gradient(connections: csr.Csr, x: Tensor, shift: int, d_drive: Tensor, steps: int) -> Tensor:
    """The gradient of each connection of CSR by source, over so many steps of `x` and `d_drive` by cell."""
    starts, targets, delays = connections.starts, connections.indices, connections.delays
    kernel = _correlate_kernel(targets.dtype, None if delays is None else delays.dtype)
    out, batch = x.new_empty(len(targets)), x.shape[2]
    if pieces := ceil_div(len(targets), connections.rows * kernel.constants["CONNECTIONS"]):
        tensors = starts, targets, targets if delays is None else delays, x, d_drive, out
        kernel(connections.rows * pieces, *tensors, steps * batch, batch, shift, pieces, x.stride(0), d_drive.stride(0))
    return out
