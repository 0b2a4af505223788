"""When a call may be captured, and what must stay the same for its capture to be valid."""

import os
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import Parameter

from snn.kernels.capture import cpu, cuda
from snn.kernels.private import pytorch


def conditions(device: torch.device, size: int = 0) -> Hashable | None:
    """What a capture depends on besides its arguments, or None if work on `size` bytes is to run as it is written.

    That is so for large work, and wherever something else watches or changes PyTorch's operations.
    """
    if os.environ.get("SNN_CAPTURE") == "0" or not pytorch.CAN_CAPTURE or pytorch.operations_are_watched():
        return None
    if device.type == "cpu":
        return cpu.conditions(size)
    return cuda.conditions(device, size) if device.type == "cuda" else None


def outline(x: Tensor) -> Hashable:
    """What must recur of an argument. A capture reads a parameter where it is, so its address must too."""
    if type(x) is Parameter and x.layout is torch.strided:
        return x.data_ptr(), x.stride(), x.shape, x.dtype, x.requires_grad
    return type(x), x.device, x.layout, x.shape, x.dtype, x.requires_grad
