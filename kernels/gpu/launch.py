"""Compiles a Triton function once for given constants, and launches it cheaply.

No integer argument is specialised on, so a new length or batch size never compiles anything.
"""

import tempfile
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from snn.kernels.fused.padding import ceil_div
from snn.kernels.private.triton import INTERPRETED, ASTSource, cache_settings, load

HALF = torch.float32 if INTERPRETED else torch.bfloat16
"""Spikes and split floats are stored as this. The interpreter has no bfloat16 arithmetic."""

_POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


@cache
def chip(device: torch.device | int) -> Any:
    return torch.cuda.get_device_properties(device)


def multiprocessors(device: torch.device) -> int:
    return chip(device).multi_processor_count if device.type == "cuda" else 1


def shared_bytes(device: torch.device) -> int:
    """The shared memory that one program may use. Without a GPU, it is that of an H100."""
    return chip(device).shared_memory_per_block_optin if device.type == "cuda" else 227 << 10


class Kernel:
    """A function with its constants. Pointers are 16-byte aligned unless named `loose_*`; `*_stride` is 64-bit."""

    def __init__(self, function: Any, constants: dict[str, Any], **options: Any) -> None:
        self.function, self.constants = function, constants
        # Without contraction, a value is the same wherever it is computed: forward, recomputed or in the adjoint.
        self.options = {"enable_fp_fusion": False, **options}
        self._loaded: dict[int, Any] = {}

    def compile(self, args: Sequence[Tensor | int], target: Any = None) -> Any:
        signature, aligned = {}, {}
        for i, (name, arg) in enumerate(zip(self.function.arg_names, args, strict=False)):
            if isinstance(arg, Tensor):
                signature[name] = _POINTERS[arg.dtype]
                aligned[i,] = [] if name.startswith("loose_") else [["tt.divisibility", 16]]
            else:
                signature[name] = "i64" if name.endswith("_stride") else "i32"
        source = ASTSource(
            self.function, signature | dict.fromkeys(self.constants, "constexpr"), self.constants, aligned
        )
        return triton.compile(source, target=target, options=self.options)

    def _load(self, args: Sequence[Tensor | int]) -> Any:
        device = torch.cuda.current_device()
        if device not in self._loaded:
            try:
                compiled = load(self.compile(args))
            except (OSError, ValueError, RuntimeError, ImportError):  # Triton's cache may be damaged or read-only
                with tempfile.TemporaryDirectory() as folder, cache_settings.scope():
                    cache_settings.dir = folder
                    compiled = load(self.compile(args))
            self._loaded[device] = compiled
        return self._loaded[device]

    def capacity(self, args: Sequence[Tensor | int]) -> int:
        """How many programs are sure to run at the same time."""
        if INTERPRETED:
            return 1
        compiled, limits = self._load(args), chip(torch.cuda.current_device())
        threads = 32 * compiled.metadata.num_warps
        each = min(
            limits.regs_per_multiprocessor // (threads * ceil_div(compiled.n_regs, 8) * 8),
            limits.shared_memory_per_multiprocessor // (compiled.metadata.shared + 2048),
            limits.max_threads_per_multi_processor // threads,
        )
        return max(each, 1) * limits.multi_processor_count

    def __call__(self, programs: int, *args: Tensor | int) -> None:
        if INTERPRETED:
            with np.errstate(all="ignore"):  # padding holds whatever was in memory
                self.function[programs,](*args, **self.constants)
        else:
            addresses = [arg if isinstance(arg, int) else arg.data_ptr() for arg in args]
            self._load(args)[programs, 1, 1](*addresses, *self.constants.values())
