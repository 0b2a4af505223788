"""Whole-chunk products at float32 accuracy on tensor cores.

A float32 is the exact sum of three bfloat16 parts, and a spike needs only the first. So a product with spikes costs
three bfloat16 products, and one with other floats six. Whether a float input has lower parts is found on the device.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.engine import padded
from snn.kernels.gpu.launch import HALF, Kernel, multiprocessors

MODE = {"swap": True, "BM": 128, "BN": 128, "BK": 32, "warps": 8, "stages": 3}


class Parts(NamedTuple):
    """A (time, batch, width) signal as (1 or 3, time, batch, padded width) halves."""

    values: Tensor
    inexact: Tensor | None
    """One int32 that is nonzero if the lower parts matter."""
    width: int


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    high = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    rest = x - high
    middle = (rest.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high, middle, rest - middle


@triton.jit
def _to_parts(
    loose_x: tl.tensor,
    parts: tl.tensor,
    inexact: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    time_stride: tl.tensor,
    batch_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    FLOAT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    across: tl.constexpr = (PITCH + BN - 1) // BN
    row = tl.program_id(0) // across * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(0) % across * BN + tl.arange(0, BN)[None, :]
    source = loose_x + row // batch * time_stride + row % batch * batch_stride + column
    x = tl.load(source, (row < rows) & (column < WIDTH), 0).to(tl.float32)
    target, inside = parts + row.to(tl.int64) * PITCH + column, (row < rows) & (column < PITCH)
    if FLOAT:
        high, middle, low = _split(x)
        tl.store(target, high, inside)
        tl.store(target + rows.to(tl.int64) * PITCH, middle, inside)
        tl.store(target + rows.to(tl.int64) * PITCH * 2, low, inside)
        if tl.max((high != x).to(tl.int32)) > 0:
            tl.store(inexact, 1)
    else:
        tl.store(target, x, inside)


@triton.jit
def _matmul(
    halves: tl.tensor,
    inexact: tl.tensor,
    floats: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    part_stride: tl.tensor,
    SOURCES: tl.constexpr,
    SOURCE_PITCH: tl.constexpr,
    TARGETS: tl.constexpr,
    OUTER: tl.constexpr,
    FLOAT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SWAP: tl.constexpr,
) -> None:
    """`out = halves @ floats`, or if OUTER `out[piece] = halves.T @ floats` over that piece's `span` rows."""
    across: tl.constexpr = (TARGETS + BN - 1) // BN
    n = tl.program_id(0) % across * BN + tl.arange(0, BN)
    if OUTER:
        down: tl.constexpr = (SOURCES + BM - 1) // BM
        piece = tl.program_id(0) // (across * down)
        m = tl.program_id(0) // across % down * BM + tl.arange(0, BM)
        depth = tl.minimum(span, rows - piece * span)
        halves += (piece * span).to(tl.int64) * SOURCE_PITCH + m[:, None]
        floats += (piece * span).to(tl.int64) * TARGETS
        out += piece.to(tl.int64) * SOURCES * TARGETS
        readable, writable = m < SOURCE_PITCH, m < SOURCES
    else:
        m = tl.program_id(0) // across * BM + tl.arange(0, BM)
        depth = SOURCES
        halves += m.to(tl.int64)[:, None] * SOURCE_PITCH
        readable, writable = m < rows, m < rows

    # The leading products have few bits, so summing them apart from the rest loses almost nothing.
    if SWAP:
        leading = tl.zeros((BN, BM), tl.float32)
        rest = tl.zeros((BN, BM), tl.float32)
    else:
        leading = tl.zeros((BM, BN), tl.float32)
        rest = tl.zeros((BM, BN), tl.float32)
    for part in tl.static_range(3 if FLOAT else 1):
        reach = depth if part == 0 else tl.where(tl.load(inexact) != 0, depth, 0)
        first = halves + part * part_stride * SOURCE_PITCH
        for start in range(0, reach, BK):
            k = start + tl.arange(0, BK)
            if OUTER:
                x = tl.load(first + k.to(tl.int64)[None, :] * SOURCE_PITCH, readable[:, None] & (k < depth)[None, :], 0)
            else:
                x = tl.load(first + k[None, :], readable[:, None] & (k < SOURCE_PITCH)[None, :], 0)
            if SWAP:
                y = tl.load(
                    floats + k.to(tl.int64)[None, :] * TARGETS + n[:, None],
                    (k < depth)[None, :] & (n < TARGETS)[:, None],
                    0,
                )
                high, middle, low = _split(y)
                x = tl.trans(x)
                if part == 0:
                    leading = tl.dot(high.to(x.dtype), x, leading)
                    rest = tl.dot(low.to(x.dtype), x, rest)
                else:
                    rest = tl.dot(high.to(x.dtype), x, rest)
                if part < 2:
                    rest = tl.dot(middle.to(x.dtype), x, rest)
            else:
                y = tl.load(
                    floats + k.to(tl.int64)[:, None] * TARGETS + n[None, :],
                    (k < depth)[:, None] & (n < TARGETS)[None, :],
                    0,
                )
                high, middle, low = _split(y)
                if part == 0:
                    leading = tl.dot(x, high.to(x.dtype), leading)
                    rest = tl.dot(x, low.to(x.dtype), rest)
                else:
                    rest = tl.dot(x, high.to(x.dtype), rest)
                if part < 2:
                    rest = tl.dot(x, middle.to(x.dtype), rest)
    total = leading + rest
    if SWAP:
        total = tl.trans(total)
    tl.store(out + m.to(tl.int64)[:, None] * TARGETS + n[None, :], total, writable[:, None] & (n < TARGETS)[None, :])


@cache
def _parts_kernel(width: int, floats: bool) -> Kernel:
    columns = min(triton.next_power_of_2(padded(width)), 256)
    constants = {"WIDTH": width, "PITCH": padded(width), "FLOAT": floats, "BM": 4096 // columns, "BN": columns}
    return Kernel(_to_parts, constants, num_warps=4)


@cache
def _matmul_kernel(sources: int, targets: int, outer: bool, floats: bool) -> Kernel:
    tile = {
        "BM": min(triton.next_power_of_2(padded(sources)), MODE["BM"]) if outer else MODE["BM"],
        "BN": min(triton.next_power_of_2(targets), MODE["BN"]),
        "BK": MODE["BK"],
        "SWAP": MODE["swap"],
    }
    constants = {
        "SOURCES": sources,
        "SOURCE_PITCH": padded(sources),
        "TARGETS": targets,
        "OUTER": outer,
        "FLOAT": floats,
    }
    warps = MODE["warps"] if tile["BM"] * tile["BN"] > 8192 else 4
    return Kernel(_matmul, constants | tile, num_warps=warps, num_stages=MODE["stages"])


def to_parts(x: Tensor, width: int) -> Parts:
    """Bytes or float32 with unit stride along the width, as halves."""
    steps, batch, _ = x.shape
    floats = x.dtype == torch.float32
    values = x.new_empty((3 if floats else 1, steps, batch, padded(width)), dtype=HALF)
    inexact = x.new_zeros(1, dtype=torch.int32) if floats else None
    kernel = _parts_kernel(width, floats)
    programs = triton.cdiv(steps * batch, kernel.constants["BM"]) * triton.cdiv(width, kernel.constants["BN"])
    kernel(programs, x, values, values if inexact is None else inexact, steps * batch, batch, x.stride(0), x.stride(1))
    return Parts(values, inexact, width)


def _launch(
    kernel: Kernel, programs: int, x: Parts, shift: int, floats: Tensor, out: Tensor, rows: int, span: int
) -> None:
    _, steps, batch, _ = x.values.shape
    halves = x.values[0, shift] if shift else x.values
    kernel(programs, halves, halves if x.inexact is None else x.inexact, floats, out, rows, span, steps * batch)


def product(x: Parts, shift: int, weight: Tensor, out: Tensor) -> None:
    """`out[t] = x[t + shift] @ weight`, for a contiguous weight with padded columns."""
    rows, targets = out.shape[0] * out.shape[1], out.shape[2]
    kernel = _matmul_kernel(x.width, targets, False, x.inexact is not None)
    programs = triton.cdiv(rows, kernel.constants["BM"]) * triton.cdiv(targets, kernel.constants["BN"])
    _launch(kernel, programs, x, shift, weight, out, rows, 0)


def outer(x: Parts, shift: int, push: Tensor, steps: int) -> Tensor:
    """The sum over `steps` of `x[t + shift].T @ push[t]`, in a fixed order."""
    rows, targets = steps * push.shape[1], push.shape[2]
    kernel = _matmul_kernel(x.width, targets, True, x.inexact is not None)
    tiles = triton.cdiv(x.width, kernel.constants["BM"]) * triton.cdiv(targets, kernel.constants["BN"])
    # Enough pieces to fill the chip. Tensor cores round sums toward zero, which also limits a piece's length.
    pieces = max(multiprocessors(push.device) // tiles, triton.cdiv(rows, 8192))
    span = triton.cdiv(rows, pieces * 64) * 64
    pieces = triton.cdiv(rows, span)
    out = push.new_empty(pieces, x.width, targets)
    _launch(kernel, pieces * tiles, x, shift, push, out, rows, span)
    return out.sum(0) if pieces > 1 else out[0]
