"""Captures a call as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

from snn.kernels.private import pytorch

_capturing = threading.RLock()


@cache
def _largest(device: int) -> int:
    """A capture holds on to its buffers. Past this size, launching is a small part of the time anyway."""
    return min(512 << 20, torch.cuda.get_device_properties(device).total_memory // 64)


def conditions(device: torch.device, size: int) -> Hashable | None:
    index = device.index
    if pytorch.cuda_device() != index or size > _largest(index) or torch.cuda.is_current_stream_capturing():
        return None
    return index, pytorch.cuda_stream(index)


def copies(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    floats = [x for x in tensors if x is not None and x.dtype is torch.float32]
    made = iter(pytorch.scaled(floats, 1.0) if floats else ())  # one launch for all
    return [None if x is None else next(made) if x.dtype is torch.float32 else x.clone() for x in tensors]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs `function`, and returns a function that repeats what it did, on the same memory.

    Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache.
    """
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    with _capturing, torch.cuda.stream(_side_stream(device)):
        torch.cuda.current_blas_handle()  # its workspace must not be made during the capture
        graph.capture_begin(capture_error_mode="thread_local")
        gc.disable()  # freeing another graph would spoil this capture
        try:
            function()
        finally:
            try:
                graph.capture_end()
            finally:
                if collecting:
                    gc.enable()
    graph.replay()
    return graph.replay
