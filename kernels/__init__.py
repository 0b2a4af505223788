"""Step functions in, fused scans out. This package knows tensors, not graphs."""

from snn.kernels.backends import BACKENDS, choose_backend
from snn.kernels.links import Dense, Identity, Interpolated, LinkKind, Masked, Poisson, Sparse
from snn.kernels.program import Group, KernelError, Link, Program, Result, Step, Stream
from snn.kernels.scan import scan

__all__ = [
    "BACKENDS",
    "Dense",
    "Group",
    "Identity",
    "Interpolated",
    "KernelError",
    "Link",
    "LinkKind",
    "Masked",
    "Poisson",
    "Program",
    "Result",
    "Sparse",
    "Step",
    "Stream",
    "choose_backend",
    "scan",
]
