"""The kinds of link, one a file. Each says in plain PyTorch what it computes."""

from snn.kernels.links.base import LinkKind
from snn.kernels.links.conv import Conv2d
from snn.kernels.links.dense import Dense
from snn.kernels.links.identity import Identity
from snn.kernels.links.interpolated import Interpolated
from snn.kernels.links.masked import Masked
from snn.kernels.links.plastic import Plastic
from snn.kernels.links.poisson import Poisson
from snn.kernels.links.pool import Pool2d
from snn.kernels.links.select import Scatter, Select
from snn.kernels.links.sparse import Sparse

__all__ = [
    "Conv2d",
    "Dense",
    "Identity",
    "Interpolated",
    "LinkKind",
    "Masked",
    "Plastic",
    "Poisson",
    "Pool2d",
    "Scatter",
    "Select",
    "Sparse",
]
