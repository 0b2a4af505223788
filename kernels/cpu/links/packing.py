"""Copies of a dense weight, laid out for the products that read it."""

from functools import partial

from torch import Tensor

from snn.kernels.cpu import memory
from snn.kernels.cpu.threads import compiled
from snn.kernels.cpu.transposes import transpose
from snn.kernels.native import run_native


def aligned_copy(weight: Tensor, *, transposed: bool) -> Tensor:
    """The matrix or its transpose, with each row starting on a cache line, and padded."""
    rows, columns = weight.shape[:: -1 if transposed else 1]
    copy = memory.empty(rows, memory.odd_pitch(columns))[:, :columns]
    return copy_transposed(copy, weight) if transposed else copy.copy_(weight)


def copy_transposed(copy: Tensor, weight: Tensor) -> Tensor:
    """`copy.copy_(weight.T)`, several times as fast. The rows of `copy` may have gaps between them."""
    if min(weight.shape) < 8:
        return copy.copy_(weight.T)
    source = weight.contiguous()
    arguments = copy.data_ptr(), 4 * copy.stride(0), source.data_ptr(), *source.shape
    run_native(partial(compiled(transpose, 5).ctypes, *arguments), (copy, source))
    return copy
