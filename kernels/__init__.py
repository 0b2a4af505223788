"""Step functions in, fused scans out. This package knows tensors, not graphs."""

from snn.kernels.backends import BACKENDS, choose_backend
from snn.kernels.links import (
    Conv2d,
    Dense,
    Identity,
    Interpolated,
    LinkKind,
    Masked,
    Plastic,
    Poisson,
    Pool2d,
    Scatter,
    Select,
    Sparse,
)
from snn.kernels.program import Group, KernelError, Link, Program, Result, Step, Stream
from snn.kernels.scan import scan

__all__ = [
    "BACKENDS",
    "Conv2d",
    "Dense",
    "Group",
    "Identity",
    "Interpolated",
    "KernelError",
    "Link",
    "LinkKind",
    "Masked",
    "Plastic",
    "Poisson",
    "Pool2d",
    "Program",
    "Result",
    "Scatter",
    "Select",
    "Sparse",
    "Step",
    "Stream",
    "choose_backend",
    "scan",
]
