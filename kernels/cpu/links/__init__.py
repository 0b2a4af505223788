"""The kinds of link that the CPU speeds up, one a file. Any other kind runs its PyTorch form."""

from snn.kernels.cpu.links.base import CpuLink
from snn.kernels.cpu.links.conv import CpuConv2d
from snn.kernels.cpu.links.dense import CpuDense
from snn.kernels.cpu.links.identity import CpuIdentity
from snn.kernels.cpu.links.interpolated import CpuInterpolated
from snn.kernels.cpu.links.masked import CpuMasked
from snn.kernels.cpu.links.plastic import CpuPlastic
from snn.kernels.cpu.links.poisson import CpuPoisson
from snn.kernels.cpu.links.pool import CpuPool2d
from snn.kernels.cpu.links.select import CpuScatter, CpuSelect
from snn.kernels.cpu.links.sparse import CpuSparse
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

FAST_FORMS: dict[type[LinkKind], type[CpuLink]] = {
    Dense: CpuDense,
    Masked: CpuMasked,
    Identity: CpuIdentity,
    Sparse: CpuSparse,
    Poisson: CpuPoisson,
    Interpolated: CpuInterpolated,
    Conv2d: CpuConv2d,
    Pool2d: CpuPool2d,
    Select: CpuSelect,
    Scatter: CpuScatter,
    Plastic: CpuPlastic,
}
"""By exact type, since a subclass may compute something else."""
