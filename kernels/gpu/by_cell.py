"""Copies of buffers *by cell*: float32, shaped (width, time, batch), so that a connection's loads are contiguous."""

from enum import StrEnum, auto
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.fused.engine import Buffers
from snn.kernels.fused.padding import ceil_div
from snn.kernels.fused.passes import Buffer, Pass
from snn.kernels.gpu.launch import Kernel

_TILE = 64


class _Holds(StrEnum):
    BY_CELL = auto()


def by_cell(buffer: Buffer) -> Buffer:
    """The name of a buffer's copy by cell."""
    return Buffer(_Holds.BY_CELL, buffer)


def copy_by_cell(work: Pass, buffers: Buffers, buffer: Buffer, written: slice = slice(None)) -> Tensor:
    """A buffer's copy by cell. It is made from the steps that are `written`, and stays with the chunk's buffers."""
    if by_cell(buffer) not in buffers:
        rows = buffers[buffer]
        buffers[by_cell(buffer)] = copy = rows.new_empty((work.widths[buffer], *rows.shape[:2]), dtype=torch.float32)
        transpose(rows[written], copy[:, written])
    return buffers[by_cell(buffer)]


def drop_copies(buffers: Buffers) -> None:
    for buffer in [buffer for buffer in buffers if buffer.holds is _Holds.BY_CELL]:
        del buffers[buffer]


@triton.jit
def _transpose(
    loose_x: tl.tensor,
    loose_copy: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    time_stride: tl.tensor,
    batch_stride: tl.tensor,
    cell_stride: tl.tensor,
    BOOLEAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile passes through shared memory, so that both the loads and the stores are contiguous. PyTorch's are not."""
    across = (width + TILE - 1) // TILE
    row = tl.program_id(0) // across * TILE + tl.arange(0, TILE)[:, None]
    cell = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < rows) & (cell < width)
    x = tl.load(loose_x + row // batch * time_stride + row % batch * batch_stride + cell, inside, 0).to(tl.float32)
    if BOOLEAN:
        x = tl.minimum(x, 1.0)  # some libraries store true as 255
    tl.store(loose_copy + cell * cell_stride + row, x, inside)


@cache
def _kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(_transpose, {"BOOLEAN": dtype == torch.bool, "TILE": _TILE}, num_warps=8)


def transpose(x: Tensor, copy: Tensor) -> None:
    """Writes (time, batch, width or more) values with unit stride along the width to those steps of a copy by cell."""
    width, steps, batch = copy.shape
    if programs := ceil_div(steps * batch, _TILE) * ceil_div(width, _TILE):
        values = x.view(torch.uint8) if x.dtype == torch.bool else x
        _kernel(x.dtype)(programs, values, copy, steps * batch, batch, width, *x.stride()[:2], copy.stride(0))
