"""The kinds of link that the CPU speeds up, one a file. Any other kind runs its PyTorch form."""

from snn.kernels.cpu.links.base import CpuLink
from snn.kernels.cpu.links.dense import CpuDense
from snn.kernels.cpu.links.identity import CpuIdentity
from snn.kernels.cpu.links.interpolated import CpuInterpolated
from snn.kernels.cpu.links.masked import CpuMasked
from snn.kernels.cpu.links.poisson import CpuPoisson
from snn.kernels.cpu.links.sparse import CpuSparse
from snn.kernels.links import Dense, Identity, Interpolated, LinkKind, Masked, Poisson, Sparse

FAST_FORMS: dict[type[LinkKind], type[CpuLink]] = {
    Dense: CpuDense,
    Masked: CpuMasked,
    Identity: CpuIdentity,
    Sparse: CpuSparse,
    Poisson: CpuPoisson,
    Interpolated: CpuInterpolated,
}
"""By exact type, since a subclass may compute something else."""
