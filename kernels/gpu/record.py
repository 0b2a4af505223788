"""Captures a call as a CUDA graph."""

import gc
from collections.abc import Callable
from functools import cache

import torch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def record(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    with torch.cuda.stream(_side_stream(device)):
        torch.cuda.current_blas_handle()  # its workspace must not be made during the capture
        graph.capture_begin(capture_error_mode="thread_local")
        gc.disable()  # freeing another graph would spoil this capture
        try:
            function()
        finally:
            graph.capture_end()
            if collecting:
                gc.enable()
    return graph.replay
