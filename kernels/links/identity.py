"""The source is the drive itself."""

from torch import Tensor

from snn.kernels.links.base import LinkKind


class Identity(LinkKind):
    """It has no weight. The source is as wide as the group, or is one value that is broadcast to every cell."""

    capturable = True

    def weight_shape(self, sources: int, cells: int) -> None:
        if sources not in (1, cells):
            raise ValueError(f"an identity link cannot join {sources} sources to {cells} cells")

    def product(self, x: Tensor, weight: None) -> Tensor:
        return x

    def transpose(self, d_drive: Tensor, weight: None) -> Tensor:
        return d_drive

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: None) -> Tensor:
        raise TypeError("an identity link has no weight")
