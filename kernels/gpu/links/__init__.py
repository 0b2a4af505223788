"""The kinds of link that the GPU speeds up, one a file. Any other kind runs its PyTorch form."""

from snn.kernels.gpu.links.base import GpuLink
from snn.kernels.gpu.links.conv import GpuConv2d
from snn.kernels.gpu.links.dense import GpuDense
from snn.kernels.gpu.links.identity import GpuIdentity
from snn.kernels.gpu.links.interpolated import GpuInterpolated
from snn.kernels.gpu.links.masked import GpuMasked
from snn.kernels.gpu.links.poisson import GpuPoisson
from snn.kernels.gpu.links.pool import GpuPool2d
from snn.kernels.gpu.links.sparse import GpuSparse
from snn.kernels.links import Conv2d, Dense, Identity, Interpolated, LinkKind, Masked, Poisson, Pool2d, Sparse

FAST_FORMS: dict[type[LinkKind], type[GpuLink]] = {
    Dense: GpuDense,
    Masked: GpuMasked,
    Identity: GpuIdentity,
    Sparse: GpuSparse,
    Interpolated: GpuInterpolated,
    Poisson: GpuPoisson,
    Conv2d: GpuConv2d,
    Pool2d: GpuPool2d,
}
"""By exact type, since a subclass may compute something else."""


def fast_form(kind: LinkKind) -> GpuLink | None:
    return FAST_FORMS[type(kind)](kind) if type(kind) in FAST_FORMS else None
