"""What convolution and pooling share: a window that slides over images, which rows hold in (C, H, W) order."""

import math
from collections.abc import Sequence

from torch import Tensor

from snn.kernels.links.base import LinkKind

Pair = tuple[int, int]
"""A size along the height, then along the width."""


def pair(name: str, value: int | Sequence[int], least: int = 1) -> Pair:
    """One number stands for both axes."""
    sizes = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(sizes) != 2 or not all(isinstance(n, int) and n >= least for n in sizes):
        raise ValueError(f"{name} must be one or two whole numbers of at least {least}; got {value!r}")
    return sizes[0], sizes[1]


class Windowed(LinkKind):
    """The source is an image of `shape`, and the cells are one of `out_shape`. Both are (channels, height, width)."""

    capturable = True

    def __init__(
        self, shape: Sequence[int], channels: int | None, size: Pair, stride: Pair, padding: Pair, dilation: Pair
    ) -> None:
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"the source's shape must be (channels, height, width); got {tuple(shape)}")
        self.shape = shape[0], shape[1], shape[2]
        image = tuple(n + 2 * margin for n, margin in zip(shape[1:], padding, strict=True))
        self.stride = min(stride[0], image[0]), min(stride[1], image[1])  # a longer one leaves the same single window
        self.padding, self.dilation = padding, dilation
        span = tuple(gap * (n - 1) + 1 for n, gap in zip(size, dilation, strict=True))
        height, width = ((n - window) // step + 1 for n, window, step in zip(image, span, stride, strict=True))
        if min(height, width) < 1:
            raise ValueError(f"a window that spans {span} does not fit an image of {image}, with its padding")
        self.out_shape = channels or shape[0], height, width

    def check_widths(self, sources: int, cells: int) -> None:
        if (sources, cells) != (math.prod(self.shape), math.prod(self.out_shape)):
            raise ValueError(
                f"a {type(self).__name__} from {self.shape} to {self.out_shape} "
                f"cannot join {sources} sources to {cells} cells"
            )

    def source_images(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.shape)

    def cell_images(self, d_drive: Tensor) -> Tensor:
        return d_drive.unflatten(1, self.out_shape)
