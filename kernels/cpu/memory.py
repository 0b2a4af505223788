"""Memory for the CPU's buffers."""

import math

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.fused.padding import LANES, ceil_div

_HUGE_PAGE = 2 << 20
_HUGE_PAGES = 4 << 20  # NumPy asks for huge pages from this size on, which makes first touches far cheaper


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A contiguous tensor that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw = np.empty(size + VECTOR, np.uint8)
    skip = -raw.ctypes.data % VECTOR
    # Autograd would refuse in-place operations on a result that is a view.
    return torch.frombuffer(raw[skip : skip + size], dtype=dtype).view(shape).detach()


def scattered(*shape: int) -> Tensor:
    """Floats that will be visited in no order. Unless they are few, they get huge pages, which spare the TLB."""
    size = 4 * math.prod(shape)
    if size < _HUGE_PAGE // 8:
        return empty(*shape)
    raw = empty(max(size, _HUGE_PAGE) + 2 * _HUGE_PAGE, dtype=torch.uint8)
    skip = -raw.data_ptr() % _HUGE_PAGE
    return raw[skip : skip + size].view(torch.float32).view(shape)


def odd_pitch(cells: int) -> int:
    """Floats in a row that is an odd number of cache lines long, so that a strip of columns uses all cache sets."""
    return (ceil_div(cells, LANES) | 1) * LANES
