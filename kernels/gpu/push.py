"""The event-driven product of sparse links: each spike adds its row of weights to a ring buffer of future drive.

The sums are int64 in fixed point. Integer addition is associative, so atomic adds give the same bits in any order.
The unit is a power of two, which follows from a bound on the sums that never leaves the device.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.padding import ceil_div, power_of_two
from snn.kernels.gpu import csr
from snn.kernels.gpu.launch import HALF, Kernel
from snn.kernels.gpu.table import Launch, Table, address, span

_SPIKES, _SPREAD, _SUMS, _PITCH, _RING, _BOUND, _FIELDS = (tl.constexpr(csr.OWN_FIELDS + i) for i in range(7))
_SPIKE_BITS = tl.constexpr(8 * HALF.itemsize)


class Pushed(NamedTuple):
    """A link in a launch."""

    connections: csr.Csr
    """By source."""
    weights: Tensor
    spikes: Tensor
    """(time, batch, padded sources). Row `shift + t` reaches the quickest connections at step `t`."""
    shift: int
    sums: Tensor
    """(ring, batch, padded cells) int64. Step `t` is row `t % ring`. It holds a chunk, or window + spread."""
    bound: Tensor
    """From `bound_of`, for all the links that add to these sums."""


def bound_of(weights: Iterable[Tensor]) -> Tensor:
    """No sum of some of these weights is larger than this, but for its own rounding."""
    norms = [torch.linalg.vector_norm(weight, 1) for weight in weights]
    return norms[0] if len(norms) == 1 else torch.stack(norms).sum()


@triton.jit
def _exponent(bound: tl.tensor) -> tl.tensor:
    """That of the bound as float32 stores it, raised if need be until the unit and its inverse are normal floats."""
    return tl.maximum(tl.load(bound).to(tl.int32, bitcast=True) >> 23 & 255, 61)


@triton.jit
def unit(bound: tl.tensor) -> tl.tensor:
    """The value of a sum of 1. The bound is under 2^61 units. If it is not finite, this and the drive are NaN."""
    exponent = _exponent(bound)
    return tl.where(exponent == 255, 0x7FC00000, (exponent - 60) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale(bound: tl.tensor) -> tl.tensor:
    """The inverse of the unit."""
    return ((314 - _exponent(bound)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _push(
    table: tl.tensor,
    begin: tl.tensor,
    length: tl.tensor,
    batch: tl.tensor,
    place: tl.tensor,
    links: tl.tensor,
    blocks: tl.tensor,
    LINKS: tl.constexpr,
    INDEX_SIZE: tl.constexpr,
    DELAY_SIZE: tl.constexpr,
    SOURCES: tl.constexpr,
    PICKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes SOURCES of a link, at one step of one sample, in PICKS equal parts.

    It picks the next spike of each part, and pushes those rows together, LANES connections of each at a time.
    """
    first, end, steps = span(table, begin, length)
    block, row = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    t, sample = first + row // batch, row % batch
    record = table + place + csr.last_link(table + place, links, block, _FIELDS, LINKS) * _FIELDS
    sources = tl.load(record + csr.ROWS).to(tl.int32)
    source = (block - tl.load(record + csr.FIRST_BLOCK).to(tl.int32)) * SOURCES
    source += tl.arange(0, PICKS)[:, None] * (SOURCES // PICKS) + tl.arange(0, SOURCES // PICKS)[None, :]
    spikes = address(record + _SPIKES, tl.bfloat16 if _SPIKE_BITS == 16 else tl.float32)
    spikes += (t.to(tl.int64) * batch + sample) * ((sources + 15) // 16 * 16)
    present = (source < sources) & (t < end) & (t + tl.load(record + _SPREAD) >= 0)
    waiting = tl.where(tl.load(spikes + source, present, 0).to(tl.float32) != 0, source, -1)
    picked = tl.max(waiting, 1)[:, None]
    link, starts = csr.arrays(record), address(record + csr.STARTS, tl.int64)
    pitch, ring = tl.load(record + _PITCH), tl.load(record + _RING).to(tl.int32)
    sums = address(record + _SUMS, tl.int64) + sample * pitch
    inverse_unit = scale(address(record + _BOUND, tl.float32))
    now = tl.where(t < 0, t, t % ring)
    while tl.max(picked) >= 0:
        start, stop = tl.load(starts + picked, picked >= 0, 0), tl.load(starts + picked + 1, picked >= 0, 0)
        for along in range(0, tl.max(stop - start), LANES):
            k = start + along + tl.arange(0, LANES)[None, :]
            cell, delay = csr.connections(link, k, k < stop, INDEX_SIZE, DELAY_SIZE)
            weight = csr.weights(link, k, k < stop, 1)[0]
            slot = now + delay
            slot = tl.where(slot < ring, slot, slot - ring)
            arrives = (k < stop) & (delay >= -t) & (delay < steps - t)
            term = (weight * inverse_unit).to(tl.int64)
            tl.atomic_add(sums + slot * (batch * pitch) + cell, term, arrives, "relaxed")
        picked = tl.max(tl.where(waiting < picked, waiting, -1), 1)[:, None]


@triton.jit
def _to_floats(
    sums: tl.tensor, bound: tl.tensor, out: tl.tensor, size_stride: tl.tensor, ADD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    drive = tl.load(sums + at, at < size_stride, 0).to(tl.float32) * unit(bound)
    if ADD:
        drive += tl.load(out + at, at < size_stride, 0)
    tl.store(out + at, drive, at < size_stride)


@cache
def _push_kernel(lanes: int, **formats: int) -> Kernel:
    # Long rows come one or two at a time. Short ones come eight at a time, so that their loads overlap.
    tile = {"SOURCES": 512 if lanes >= 512 else 256, "PICKS": min(1024 // lanes, 8), "LANES": lanes}
    return Kernel(_push, formats | tile, num_warps=4, num_stages=1)


@cache
def _floats_kernel(add: bool) -> Kernel:
    return Kernel(_to_floats, {"ADD": add, "BLOCK": 1024}, num_warps=4)


def push(table: Table, links: Sequence[Pushed], length: int, batch: int) -> Launch:
    """The launch that pushes the spikes of `length` steps. Steps before 0 are history: only what is late arrives."""
    longest = max(ceil_div(link.weights.shape[0], link.connections.rows) for link in links)
    kernel = _push_kernel(min(power_of_two(max(longest, 32)), 1024), **csr.formats([x.connections for x in links]))
    entries, blocks = [], 0
    for connections, weights, spikes, shift, sums, bound in links:
        entries += connections.fields(blocks, weights)
        first_row = spikes.data_ptr() + shift * spikes.stride(0) * spikes.itemsize
        entries += [first_row, connections.spread, sums, sums.shape[2], sums.shape[0], bound]
        blocks += ceil_div(connections.rows, kernel.constants["SOURCES"])
    return Launch(kernel, blocks * length * batch, (length, batch, table.add(entries), len(links), blocks))


def push_from_history(links: Sequence[Pushed], end: int, steps: int) -> None:
    """Pushes the history that can still arrive, and steps `[0, end)`, in one launch."""
    spread, sums = max(link.connections.spread for link in links), links[0].sums
    if spread + end:
        table = Table(steps, sums.device)
        launch = push(table, links, spread + end, sums.shape[1])
        launch(table.on_device(), -spread)


def product(connections: csr.Csr, weights: Tensor, spikes: Tensor, shift: int, out: Tensor, add: bool) -> None:
    """One link's drive over a whole chunk, into contiguous rows."""
    link = Pushed(connections, weights, spikes, shift, torch.zeros_like(out, dtype=torch.int64), bound_of([weights]))
    push_from_history([link], len(out), len(out))
    kernel = _floats_kernel(add)
    kernel(ceil_div(out.numel(), kernel.constants["BLOCK"]), link.sums, link.bound, out, out.numel())
