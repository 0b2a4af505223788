"""What the folders above `snn` need of `kernels/private`, which they do not import themselves."""

from snn.kernels.private import PrivateNames
from snn.kernels.private.pytorch import norms, scale_

__all__ = ["PrivateNames", "norms", "scale_"]
