"""Pooling on the GPU. Its kernels read spikes as they are stored, and write the drive or the gradient in place."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.engine import Buffers, rows_of
from snn.kernels.fused.padding import ceil_div
from snn.kernels.fused.passes import LinkOperation, Pass, Product, View
from snn.kernels.gpu.launch import Kernel
from snn.kernels.gpu.links.base import GpuLink

_BLOCK = tl.constexpr(512)


@triton.jit
def _places(
    time_stride: tl.tensor,
    sample_stride: tl.tensor,
    batch: tl.tensor,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Any:
    """This program's row, where that starts in the source, and its entries of the result, with their coordinates."""
    size: tl.constexpr = CHANNELS * HEIGHT * WIDTH
    across: tl.constexpr = (size + _BLOCK - 1) // _BLOCK
    row = (tl.program_id(0) // across).to(tl.int64)
    k = tl.program_id(0) % across * _BLOCK + tl.arange(0, _BLOCK)
    start, out = row // batch * time_stride + row % batch * sample_stride, row * ((size + 15) // 16 * 16) + k
    return row, start, out, k < size, k // (HEIGHT * WIDTH), k // WIDTH % HEIGHT, k % WIDTH


@triton.jit
def _pool(
    loose_x: tl.tensor,
    out: tl.tensor,
    time_stride: tl.tensor,
    sample_stride: tl.tensor,
    batch: tl.tensor,
    SHAPE: tl.constexpr,
    OUT: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    DIVISOR: tl.constexpr,
    ADD: tl.constexpr,
    BOOLEAN: tl.constexpr,
    WINNERS: tl.constexpr,
) -> None:
    """A DIVISOR of 0 means the maximum. WINNERS stores which source of its window that is, counting line by line."""
    _, start, at, inside, c, y, x = _places(time_stride, sample_stride, batch, OUT[0], OUT[1], OUT[2])
    corner = loose_x + start + (c * SHAPE[1] + y * STRIDE[0]) * SHAPE[2] + x * STRIDE[1]
    result = tl.full((_BLOCK,), 0.0 if DIVISOR else float("-inf"), tl.float32)
    winner = tl.zeros((_BLOCK,), tl.int32)
    for k in range(SIZE[0] * SIZE[1]):
        source = tl.load(corner + k // SIZE[1] * SHAPE[2] + k % SIZE[1], inside, 0).to(tl.float32)
        if BOOLEAN:  # some libraries store true as 255
            source = tl.minimum(source, 1.0)
        if DIVISOR:
            result += source
        else:
            wins = (source > result) | (source != source)  # as in PyTorch, a NaN wins
            result, winner = tl.where(wins, source, result), tl.where(wins, k, winner)
    if DIVISOR > 1:
        result = tl.div_rn(result, tl.full((_BLOCK,), DIVISOR, tl.float32))
    if ADD:
        result += tl.load(out + at, inside, 0)
    if WINNERS:
        tl.store(out + at, winner, inside)
    else:
        tl.store(out + at, result, inside)


@triton.jit
def _unpool(
    d_drive: tl.tensor,
    winners: tl.tensor,
    out: tl.tensor,
    SHAPE: tl.constexpr,
    OUT: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    DIVISOR: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Each source gathers from the windows that hold it, so nothing is added atomically."""
    row, _, at, inside, c, y, x = _places(0, 0, 1, SHAPE[0], SHAPE[1], SHAPE[2])
    start = row * ((OUT[0] * OUT[1] * OUT[2] + 15) // 16 * 16)
    total = tl.zeros((_BLOCK,), tl.float32)
    for up in range((SIZE[0] + STRIDE[0] - 1) // STRIDE[0]):
        for back in range((SIZE[1] + STRIDE[1] - 1) // STRIDE[1]):
            line, column = y // STRIDE[0] - up, x // STRIDE[1] - back
            i, j = y - line * STRIDE[0], x - column * STRIDE[1]
            holds = inside & (line >= 0) & (line < OUT[1]) & (column >= 0) & (column < OUT[2])
            holds = holds & (i < SIZE[0]) & (j < SIZE[1])
            window = start + (c * OUT[1] + line) * OUT[2] + column
            if DIVISOR == 0:
                holds = holds & (tl.load(winners + window, holds, 0) == i * SIZE[1] + j)
            total += tl.load(d_drive + window, holds, 0)
    if DIVISOR > 1:
        total = tl.div_rn(total, tl.full((_BLOCK,), DIVISOR, tl.float32))
    if ADD:
        total += tl.load(out + at, inside, 0)
    tl.store(out + at, total, inside)


@cache
def _kernel(function: Any, source_type: torch.dtype, **constants: Any) -> Kernel:
    """A kernel is compiled for one type of source, which is therefore part of the key."""
    return Kernel(function, constants, num_warps=4)


class GpuPool2d(GpuLink):
    def describe(self, work: Pass, operation: LinkOperation, stepwise: bool) -> str:
        return "each source gathers from its windows" if work.backward else f"the {self.kind.operation} of each window"

    def product(
        self, work: Pass, product: Product, weight: None, buffers: Buffers, window: tuple[int, int] | None
    ) -> None:
        start, stop = window or (0, len(buffers[product.target]))
        x, out = (rows_of(work, buffers, view, start, stop) for view in (product.source, View(product.target)))
        if not work.backward:
            return self._pool(x, out, product.add)
        winners = x
        if product.at:
            winners = torch.empty_strided(x.shape, x.stride(), dtype=torch.int32, device=x.device)
            self._pool(rows_of(work, buffers, product.at, start, stop), winners, False)
        _kernel(_unpool, x.dtype, **self._constants(product.add))(_programs(out), x, winners, out)

    def _pool(self, x: Tensor, out: Tensor, add: bool) -> None:
        boolean, winners = x.dtype == torch.bool, out.dtype == torch.int32
        kernel = _kernel(_pool, x.dtype, **self._constants(add), BOOLEAN=boolean, WINNERS=winners)
        kernel(_programs(out), x.view(torch.uint8) if boolean else x, out, x.stride(0), x.stride(1), x.shape[1])

    def _constants(self, add: bool) -> dict[str, Any]:
        kind = self.kind
        sizes = {"SHAPE": kind.shape, "OUT": kind.out_shape, "SIZE": kind.size, "STRIDE": kind.stride}
        return sizes | {"DIVISOR": kind.divisor * kind.linear, "ADD": add}


def _programs(out: Tensor) -> int:
    return out.shape[0] * out.shape[1] * ceil_div(out.shape[2], _BLOCK.value)
