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

from snn.kernels.fused.padding import ceil_div, padded, power_of_two
from snn.kernels.gpu.launch import HALF, Kernel, multiprocessors, shared_bytes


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
    BOOLEAN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    across: tl.constexpr = (PITCH + BN - 1) // BN
    row = tl.program_id(0) // across * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(0) % across * BN + tl.arange(0, BN)[None, :]
    source = loose_x + row // batch * time_stride + row % batch * batch_stride + column
    x = tl.load(source, (row < rows) & (column < WIDTH), 0).to(tl.float32)
    if BOOLEAN:
        x = tl.minimum(x, 1.0)  # some libraries store true as 255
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
    part_rows: tl.tensor,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    OUTER: tl.constexpr,
    FLOAT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """`out = halves @ floats`, or if OUTER `out[piece] = halves.T @ floats` over that piece's `span` rows.

    It forms the transpose, because only a product's left operand, here the split floats, can come from registers.
    """
    source_pitch: tl.constexpr = (SOURCES + 15) // 16 * 16
    target_pitch: tl.constexpr = (TARGETS + 15) // 16 * 16
    float_pitch: tl.constexpr = target_pitch if OUTER else TARGETS  # signals are padded; weights are not
    out_pitch: tl.constexpr = TARGETS if OUTER else target_pitch
    across: tl.constexpr = (TARGETS + BN - 1) // BN
    n = tl.program_id(0) % across * BN + tl.arange(0, BN)[:, None]
    if OUTER:
        down: tl.constexpr = (SOURCES + BM - 1) // BM
        piece = (tl.program_id(0) // (across * down)).to(tl.int64)
        m = tl.program_id(0) // across % down * BM + tl.arange(0, BM)
        depth = tl.minimum(span, rows - piece * span).to(tl.int32)
        halves += piece * span * source_pitch + m[:, None]
        floats += piece * span * float_pitch
        out += piece * SOURCES * TARGETS
        readable, writable = m < source_pitch, m < SOURCES
    else:
        m = tl.program_id(0) // across * BM + tl.arange(0, BM)
        depth = SOURCES
        halves += m.to(tl.int64)[:, None] * source_pitch
        readable, writable = m < rows, m < rows

    # The leading products have few bits, so summing them apart from the rest loses almost nothing.
    leading, rest = tl.zeros((BN, BM), tl.float32), tl.zeros((BN, BM), tl.float32)
    for part in tl.static_range(3 if FLOAT else 1):
        reach = depth if part == 0 else tl.where(tl.load(inexact) != 0, depth, 0)
        first = halves + part * part_rows.to(tl.int64) * source_pitch
        for start in range(0, reach, BK):
            k = start + tl.arange(0, BK)[None, :]
            if OUTER:
                x = tl.trans(tl.load(first + k.to(tl.int64) * source_pitch, readable[:, None] & (k < depth), 0))
            else:
                x = tl.trans(tl.load(first + k, readable[:, None] & (k < source_pitch), 0))
            y = tl.load(floats + k.to(tl.int64) * float_pitch + n, (k < depth) & (n < float_pitch), 0)
            high, middle, low = _split(y)
            if part == 0:
                leading = tl.dot(high.to(x.dtype), x, leading)
                rest = tl.dot(low.to(x.dtype), x, rest)
            else:
                rest = tl.dot(high.to(x.dtype), x, rest)
            if part < 2:
                rest = tl.dot(middle.to(x.dtype), x, rest)
    total = tl.fma(leading, 1.0, rest)  # a plain sum may be folded into a product, and then round differently
    tl.store(out + m.to(tl.int64)[None, :] * out_pitch + n, total, writable[None, :] & (n < out_pitch))


@cache
def _parts_kernel(width: int, dtype: torch.dtype) -> Kernel:
    columns = min(power_of_two(padded(width)), 256)
    constants = {
        "WIDTH": width,
        "PITCH": padded(width),
        "FLOAT": dtype == torch.float32,
        "BOOLEAN": dtype == torch.bool,
    }
    return Kernel(_to_parts, constants | {"BM": 4096 // columns, "BN": columns}, num_warps=4)


@cache
def _matmul_kernel(sources: int, targets: int, outer: bool, floats: bool, device: torch.device) -> Kernel:
    # Chips with less shared memory also hold both operands in registers, which leaves room for half the rows.
    most = 128 if shared_bytes(device) > 200 << 10 else 64
    rows = min(power_of_two(padded(sources)), most) if outer else most
    columns = min(power_of_two(padded(targets)), 128)
    constants = {"SOURCES": sources, "TARGETS": targets, "OUTER": outer, "FLOAT": floats}
    tile = {"BM": rows, "BN": columns, "BK": 32}
    return Kernel(_matmul, constants | tile, num_warps=8 if rows * columns > 64 * most else 4, num_stages=3)


def to_parts(x: Tensor, width: int) -> Parts:
    """Booleans, bytes or float32 with unit stride along the width, as halves."""
    steps, batch, _ = x.shape
    floats = x.dtype == torch.float32
    values = x.new_empty((3 if floats else 1, steps, batch, padded(width)), dtype=HALF)
    inexact = x.new_zeros(1, dtype=torch.int32) if floats else None
    kernel = _parts_kernel(width, x.dtype)
    x = x.view(torch.uint8) if x.dtype == torch.bool else x
    programs = ceil_div(steps * batch, kernel.constants["BM"]) * ceil_div(width, kernel.constants["BN"])
    kernel(programs, x, values, values if inexact is None else inexact, steps * batch, batch, x.stride(0), x.stride(1))
    return Parts(values, inexact, width)


def _launch(kernel: Kernel, programs: int, x: Parts, shift: int, *args: Tensor | int) -> None:
    _, steps, batch, _ = x.values.shape
    halves = x.values[0, shift] if shift else x.values
    kernel(programs, halves, halves if x.inexact is None else x.inexact, *args, steps * batch)


def product(x: Parts, shift: int, weight: Tensor, out: Tensor) -> None:
    """`out[t] = x[t + shift] @ weight`, for a contiguous weight."""
    rows, targets = out.shape[0] * out.shape[1], weight.shape[1]
    kernel = _matmul_kernel(x.width, targets, False, x.inexact is not None, out.device)
    programs = ceil_div(rows, kernel.constants["BM"]) * ceil_div(targets, kernel.constants["BN"])
    _launch(kernel, programs, x, shift, weight, out, rows, 0)


def outer(x: Parts, shift: int, d_drive: Tensor, steps: int, targets: int) -> Tensor:
    """The sum over `steps` of `x[t + shift].T @ d_drive[t]`, in a fixed order."""
    rows = steps * d_drive.shape[1]
    kernel = _matmul_kernel(x.width, targets, True, x.inexact is not None, d_drive.device)
    tiles = ceil_div(x.width, kernel.constants["BM"]) * ceil_div(targets, kernel.constants["BN"])
    # Enough pieces to fill the chip. Tensor cores round sums toward zero, which also limits a piece's length.
    chip = multiprocessors(d_drive.device)
    pieces = max(chip // tiles, ceil_div(rows, 16384))
    if chip // 2 < tiles * pieces < chip * 7 // 8:
        pieces = 2 * chip // tiles
    span = ceil_div(rows, pieces * 64) * 64
    pieces = ceil_div(rows, span)
    out = d_drive.new_empty(pieces, x.width, targets)
    _launch(kernel, pieces * tiles, x, shift, d_drive, out, rows, span)
    return out.sum(0) if pieces > 1 else out[0]
