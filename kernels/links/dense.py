"""Every source reaches every cell."""

from torch import Tensor

from snn.kernels.links.base import LinkKind


class Dense(LinkKind):
    """The weight is a (sources, cells) matrix."""

    capturable = True

    def weight_shape(self, sources: int, cells: int) -> tuple[int, ...]:
        return sources, cells

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    def transpose(self, d_drive: Tensor, weight: Tensor) -> Tensor:
        return d_drive @ weight.T

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Tensor) -> Tensor:
        return x.T @ d_drive
