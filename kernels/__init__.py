"""Step functions in, fused scans out. This package knows tensors, not graphs."""

from snn.kernels.backends import BACKENDS, choose_backend
from snn.kernels.links import Conv2d, Dense, Identity, Interpolated, LinkKind, Masked, Poisson, Pool2d, Sparse
from snn.kernels.links.plastic import Plastic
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
    "Sparse",
    "Step",
    "Stream",
    "choose_backend",
    "scan",
]
