"""Which backend can run tensors of a given device and float type."""

import os
import shutil
import sysconfig
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from snn.kernels.program import KernelError

BACKENDS = ("auto", "cpu", "triton", "reference")


@cache
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that runs tensors of this kind. One that was asked for by name runs or raises.

    The answer is cached, so an accelerator without fused kernels is reported once.
    """
    if requested not in BACKENDS:
        raise KernelError(f"backend must be one of {', '.join(BACKENDS)}; got {requested!r}")
    if requested == "auto":
        fused = "cpu" if device.type == "cpu" else "triton"
        if not (reason := obstacle(fused, device, dtype)):
            return fused
        if device.type != "cpu":
            warnings.warn(
                f"a model on {device} runs as a slow Python loop, since backend 'triton' {reason}. "
                "In float32 on the CPU it would run on fused kernels",
                stacklevel=2,
            )
        return "reference"
    if requested != "reference" and (reason := obstacle(requested, device, dtype)):
        raise KernelError(f"backend {requested!r} {reason}; backend='reference' runs on any device and float type")
    return requested


def obstacle(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a fused backend cannot run such tensors, as the rest of a sentence that starts with its name."""
    if dtype.itemsize > 4:
        return f"computes in float32, and would lose the precision of {dtype}"
    if dtype != torch.float32:
        return f"computes in float32, not {dtype}"
    if backend == "cpu":
        return None if device.type == "cpu" else f"needs CPU tensors, not {device}"
    if find_spec("triton") is None:
        return "needs the triton package, which is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1" and device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.cuda is None:
        return f"needs tensors on an NVIDIA GPU, not {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "needs a GPU of compute capability 8.0 or later, and this one has {}.{}".format(*capability)
    from snn.kernels.private.triton import private  # only now, since it imports Triton

    if private.missing:
        return f"needs {private.missing[0]}, which this release of Triton lacks"
    return _missing_build_tool()


def _missing_build_tool() -> str | None:
    """Triton builds a small C extension at its first launch. This looks where Triton will look."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"needs a C compiler, and {' or '.join(compilers)} was not found"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        return "needs Python's C headers (python3-dev on Debian and Ubuntu), which are not installed"
    return None
