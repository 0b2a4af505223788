"""A two-dimensional convolution."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from snn.kernels.links.windows import Windowed, pair


class Conv2d(Windowed):
    """As `torch.nn.functional.conv2d`, with a weight of (channels, source channels / groups, *kernel_size)."""

    def __init__(
        self,
        shape: Sequence[int],
        channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> None:
        self.channels, self.kernel_size, self.groups = channels, pair("kernel_size", kernel_size), groups
        steps = pair("stride", stride), pair("padding", padding, 0), pair("dilation", dilation)
        super().__init__(shape, channels, self.kernel_size, *steps)
        if min(channels, groups) < 1 or shape[0] % groups or channels % groups:
            raise ValueError(f"{shape[0]} source channels and {channels} channels cannot be cut into {groups} groups")
        self._options = *steps, groups

    def weight_shape(self, sources: int, cells: int) -> tuple[int, ...]:
        self.check_widths(sources, cells)
        return self.channels, self.shape[0] // self.groups, *self.kernel_size

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        with cudnn_settings(x.device):
            return torch.nn.functional.conv2d(self.source_images(x), weight, None, *self._options).flatten(1)

    def transpose(self, d_drive: Tensor, weight: Tensor) -> Tensor:
        shape = len(d_drive), *self.shape
        with cudnn_settings(d_drive.device):
            return conv2d_input(shape, weight, self.cell_images(d_drive), *self._options).flatten(1)

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Tensor) -> Tensor:
        images, d_images = self.source_images(x), self.cell_images(d_drive)
        with cudnn_settings(x.device):
            return conv2d_weight(images, weight.shape, d_images, *self._options)


@contextmanager
def cudnn_settings(device: torch.device) -> Iterator[None]:
    """Makes cuDNN repeatable, and as precise as the user has asked matrix products to be.

    Left alone, it rounds its operands to TF32, which has 10 bits of mantissa.
    """
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.deterministic
    cudnn.conv.fp32_precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    cudnn.deterministic = True
    try:
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.deterministic = before
