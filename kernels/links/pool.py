"""Pooling: the maximum, the sum or the mean of each window of each channel."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from snn.kernels.links.windows import Windowed, pair

_OPERATIONS = ("max", "sum", "mean")


class Pool2d(Windowed):
    """It has no weight and no padding. The stride is by default the size, and a window that does not fit is left out.

    The gradient of a maximum goes to the first source that has it, line by line, as in PyTorch.
    """

    def __init__(
        self, shape: Sequence[int], size: int | Sequence[int], operation: str, stride: int | Sequence[int] | None = None
    ) -> None:
        if operation not in _OPERATIONS:
            raise ValueError(f"a pooling's operation must be one of {', '.join(_OPERATIONS)}; got {operation!r}")
        self.size, self.operation = pair("size", size), operation
        super().__init__(shape, None, self.size, pair("stride", size if stride is None else stride), (0, 0), (1, 1))
        self.linear, self.keeps_spikes = operation != "max", operation == "max"
        self.divisor = self.size[0] * self.size[1] if operation == "mean" else 1

    def weight_shape(self, sources: int, cells: int) -> None:
        self.check_widths(sources, cells)

    def product(self, x: Tensor, weight: None) -> Tensor:
        if self.linear:
            return avg_pool2d(self.source_images(x), self.size, self.stride, divisor_override=self.divisor).flatten(1)
        return max_pool2d(self.source_images(x), self.size, self.stride).flatten(1)

    def transpose(self, d_drive: Tensor, weight: None) -> Tensor:
        if not self.linear:
            raise TypeError("the transpose of a maximum depends on the source: use transpose_at")
        like = d_drive.new_empty(()).expand(len(d_drive), *self.shape)
        options = self.size, self.stride, self.padding, False, True, self.divisor
        return torch.ops.aten.avg_pool2d_backward(self.cell_images(d_drive), like, *options).flatten(1)

    def transpose_at(self, x: Tensor, d_drive: Tensor, weight: None) -> Tensor:
        images = self.source_images(x)
        _, winners = max_pool2d(images, self.size, self.stride, return_indices=True)
        options = self.size, self.stride, self.padding, self.dilation, False, winners
        return torch.ops.aten.max_pool2d_with_indices_backward(self.cell_images(d_drive), images, *options).flatten(1)

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: None) -> Tensor:
        raise TypeError("a pooling has no weight")
