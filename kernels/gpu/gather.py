"""The products of lists of connections that read a value for every connection, from a copy by cell.

Over CSR by target, a gather is the product from an input or a continuous signal. Over CSR by source it is the
transpose. A thread adds a row's terms one by one, so no result depends on the tile, the batch or the chunk.

A connection with a learnable delay has two *taps*: one weight for its delay's whole steps, and one for a step more.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.padding import ceil_div
from snn.kernels.gpu import csr
from snn.kernels.gpu.launch import Kernel, multiprocessors
from snn.kernels.gpu.table import Launch, Table, address, span

_VALUES, _STEPS, _SHIFT, _FIRST_LINK, _OUT, _ADD, _FIELDS = (tl.constexpr(csr.OWN_FIELDS + i) for i in range(7))
_RUNS = 16, 4  # steps that a thread may take. The sums of 16 fill 64 of its registers
_LEAST_BATCH_FOR_RUNS = 8  # floats in a memory sector. With fewer, a run's loads would waste most of each
REGISTERS = 128
"""For each thread, so that 16 warps run at once. Unasked, the compiler takes up to 255, or 64 and spills."""


class Gathered(NamedTuple):
    """A link in a launch. Links with the same `out` must be neighbours, and the first of them says whether to add."""

    connections: csr.Csr
    """With a row for each column of `out`."""
    weights: Tensor
    """As from `csr.weighted`. All links of a launch have the same number of taps."""
    values: Tensor
    """By cell. At step `t`, the quickest connections read its step `t + shift`."""
    shift: int
    out: Tensor
    """(time, batch, padded width)."""
    add: bool


def vector_of(batch: int) -> int:
    """How many floats of a copy by cell a thread may load at once."""
    return 1 if batch % 4 else 4


@triton.jit
def zeros(COUNT: tl.constexpr, CELLS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """So many empty sums. Unlike those along an axis of one tensor, a tuple's items are sure to share a thread."""
    sums: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((CELLS, LANES), tl.float32),)
    return sums


@triton.jit
def _add_terms(totals: tl.tuple, values: tl.tensor, batch: tl.tensor, weights: tl.tuple, steps: tl.tensor) -> tl.tuple:
    """Adds a connection's terms to the totals of a run, for so many steps. Values and weights start at the earliest.

    Of two taps, one reads at the next step what the other has just read, so a run of n steps takes n + 1 loads.
    """
    sums: tl.tuple = ()
    x = tl.load(values, steps > 0, 0)
    for s in tl.static_range(len(totals)):
        total = tl.fma(x, weights[0], totals[s])
        values += batch
        if len(weights) == 2:
            x = tl.load(values, steps > s, 0)
            total = tl.fma(x, weights[1], total)
        else:
            tl.static_assert(len(totals) == 1, "only two taps gain from a run")
        sums += (total,)
    return sums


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
    TAPS: tl.constexpr,
    BACKWARD: tl.constexpr,
    VECTOR: tl.constexpr,
    STEPS: tl.constexpr,
    UNROLLED: tl.constexpr,
    CELLS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program sums all links into CELLS columns of one result, for LANES runs, each STEPS steps of a sample.

    The batch comes as a number of `vectors`, from which the compiler knows that it may load VECTOR floats at once.
    """
    first, end, steps = span(table, begin, length)
    if BACKWARD:
        first, end = steps - end, steps - first
    batch, block = vectors * VECTOR, tl.program_id(0) % blocks
    run = tl.program_id(0) // blocks * LANES + tl.arange(0, LANES)[None, :]
    # The compiler puts neighbouring lanes in neighbouring threads only if it can prove that their rows are contiguous.
    if STEPS == 1:
        step, row = first + run // batch, first * batch + run
    else:
        slots = batch if VECTOR > 1 else (batch + LANES - 1) // LANES * LANES
        step = first + run // slots * STEPS
        row = step * batch + run % slots
        if VECTOR == 1:
            step = tl.where(run % slots < batch, step, end)
    last = csr.last_link(table + place, links, block, _FIELDS, LINKS)
    own = table + place + last * _FIELDS
    cells = tl.load(own + csr.ROWS)
    cell = (block - tl.load(own + csr.FIRST_BLOCK)) * CELLS + tl.arange(0, CELLS)[:, None]
    totals = zeros(STEPS, CELLS, LANES)
    for i in range(tl.load(own + _FIRST_LINK).to(tl.int32), last + 1):
        record = table + place + i * _FIELDS
        link, starts = csr.arrays(record), address(record + csr.STARTS, tl.int64)
        start, stop = tl.load(starts + cell, cell < cells, 0), tl.load(starts + cell + 1, cell < cells, 0)
        # The hint of alignment would be lost on the result of a call, such as one of `address`.
        aligned = tl.multiple_of(tl.load(record + _VALUES).to(tl.pointer_type(tl.float32)), 16)
        values = aligned + tl.load(record + _SHIFT) * batch + row
        stride = tl.load(record + _STEPS) * batch
        for along in range(0, tl.max(stop - start), UNROLLED):
            for j in tl.static_range(UNROLLED):  # their loads are in flight at once
                k = start + along + j
                index, delay = csr.connections(link, k, k < stop, INDEX_SIZE, DELAY_SIZE)
                read = values + (index * stride + (delay if BACKWARD else -delay).to(tl.int64) * batch)
                weights = csr.weights(link, k, k < stop, TAPS)
                if TAPS == 2 and not BACKWARD:
                    read, weights = read - batch, (weights[1], weights[0])  # the late tap reads the earlier step
                totals = _add_terms(totals, read, batch, weights, tl.where(k < stop, end - step, 0))
    pitch, add = (cells + 15) // 16 * 16, tl.load(own + _ADD) != 0
    for s in tl.static_range(STEPS):
        out = address(own + _OUT, tl.float32) + (row + s * batch) * pitch + cell
        inside = (cell < cells) & (step + s < end)
        tl.store(out, totals[s] + tl.load(out, inside & add, 0), inside)


@cache
def _gather_kernel(backward: bool, taps: int, steps: int, lanes: int, vector: int, **formats: int) -> Kernel:
    # A thread has one vector. Programs of single steps are small, so that a few thousand cells fill the chip. Those
    # of runs have more cells, which find each other's values in the L1 cache where they have the same sources.
    warps = 2 if steps == 1 else 8
    tile = {"STEPS": steps, "UNROLLED": max(8 // steps, 1), "CELLS": 32 * warps * vector // lanes, "LANES": lanes}
    constants = {"TAPS": taps, "BACKWARD": backward, "VECTOR": vector}
    return Kernel(_gather, formats | constants | tile, num_warps=warps, num_stages=1, maxnreg=REGISTERS)


def _kernel_for(links: Sequence[Gathered], length: int, batch: int, backward: bool) -> Kernel:
    """Two taps take the longest run of steps that leaves a program for every multiprocessor."""
    lanes = 1 if length * batch < 4 else 8 if length * batch <= 16 else 32
    taps, formats = links[0].weights.dim(), csr.formats([link.connections for link in links])
    cells = max(link.connections.rows for link in links)
    for steps in _RUNS if taps == 2 and batch >= _LEAST_BATCH_FOR_RUNS else ():
        kernel = _gather_kernel(backward, taps, steps, lanes, vector_of(batch), **formats)
        programs = ceil_div(cells, kernel.constants["CELLS"]) * _tiles(kernel, length, batch)
        if steps <= length and programs >= multiprocessors(links[0].out.device):
            return kernel
    return _gather_kernel(backward, taps, 1, lanes, vector_of(batch), **formats)


def _tiles(kernel: Kernel, length: int, batch: int) -> int:
    """How many programs share the rows of a block of cells."""
    steps, lanes, vector = (kernel.constants[name] for name in ("STEPS", "LANES", "VECTOR"))
    slots = batch if steps == 1 or vector > 1 else ceil_div(batch, lanes) * lanes
    return ceil_div(ceil_div(length, steps) * slots, lanes)


def gather(table: Table, links: Sequence[Gathered], length: int, batch: int, backward: bool) -> Launch:
    """The launch that does these links for `length` steps. A `backward` one counts from the end."""
    kernel = _kernel_for(links, length, batch, backward)
    entries, blocks, first_link, first_block = [], 0, 0, 0
    for i, (connections, weights, values, shift, out, _) in enumerate(links):
        if not i or out is not links[i - 1].out:
            first_link, first_block = i, blocks
            blocks += ceil_div(connections.rows, kernel.constants["CELLS"])
        entries += connections.fields(first_block, weights)
        entries += [values, values.shape[1], shift, first_link, out, int(links[first_link].add)]
    integers = length, batch // vector_of(batch), table.add(entries), len(links), blocks
    return Launch(kernel, blocks * _tiles(kernel, length, batch), integers)


def product(link: Gathered, backward: bool) -> None:
    """One link's product or transpose over a whole chunk."""
    steps, batch, _ = link.out.shape
    table = Table(steps, link.out.device)
    launch = gather(table, [link], steps, batch, backward)
    launch(table.on_device(), 0)
