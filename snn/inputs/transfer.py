"""Sends arrays to a device without waiting for it."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor


def send(values: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    """`values` on `device`. A copy to a GPU from memory that is not pinned may wait for the work queued there."""
    tensor, device = torch.from_numpy(values) if isinstance(values, np.ndarray) else values, torch.device(device)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def encodes_with_triton(device: torch.device) -> bool:
    """Any other device gets spikes that the CPU has made."""
    return device.type == "cuda" and find_spec("triton") is not None
