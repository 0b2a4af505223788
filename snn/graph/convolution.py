"""Windows that slide over a (channels, height, width) signal: convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from snn import kernels
from snn.dynamics.keywords import refuse_unknown
from snn.errors import SnnError
from snn.graph.codec import Stored
from snn.graph.connectivity import Connectivity
from snn.graph.rules import MOST_CELLS, Rows
from snn.graph.shapes import CellShape
from snn.graph.weights import FromArray, Initializer
from snn.settings import whole_number
from snn.storage import check_size

Pair = tuple[int, int]
"""(height, width)."""


def _pair(value: Any, what: str, low: int = 1) -> Pair:
    both = value if isinstance(value, Sequence) and not isinstance(value, str) else (value, value)
    if len(both) != 2:
        raise SnnError(f"{what}: expected one whole number, or (height, width), got {value!r}")
    return whole_number(both[0], what, low, MOST_CELLS), whole_number(both[1], what, low, MOST_CELLS)


def _shown(pair: Pair) -> str:
    return str(pair[0]) if pair[0] == pair[1] else str(pair)


def _places(source: CellShape, span: Pair, stride: Pair, padding: Pair, window: str, what: str) -> Pair:
    """How many places a window that covers `span` has down and across a source."""
    if len(source) != 3:
        raise SnnError(f"{what}: {window} needs a source shaped (channels, height, width), got {source}")
    room = tuple(size + 2 * margin for size, margin in zip(source[1:], padding, strict=True))
    if span[0] > room[0] or span[1] > room[1]:
        padded = f", or {room[0]} x {room[1]} with its padding" * any(padding)
        raise SnnError(f"{what}: {window} covers {span[0]} x {span[1]}, which does not fit the source {source}{padded}")
    return (room[0] - span[0]) // stride[0] + 1, (room[1] - span[1]) // stride[1] + 1


@dataclass(frozen=True, repr=False)
class Conv2d(Stored, stored_as="Conv2d"):
    """Connects as `torch.nn.Conv2d` does. The source and the target give the numbers of channels.

    Each size is a number, or (height, width). `padding` may also be "valid", for none, or "same", to keep the size.
    """

    kernel_size: Any
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1

    def __new__(cls, *args: Any, **keywords: Any) -> "Conv2d":
        refuse_unknown(keywords, ["kernel_size", "stride", "padding", "dilation", "groups"], "Conv2d")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("kernel_size", "stride", "dilation"):
            object.__setattr__(self, name, _pair(getattr(self, name), f"Conv2d({name}=)"))
        padding: Any = 0 if isinstance(self.padding, str) and self.padding == "valid" else self.padding
        if isinstance(padding, str) and padding == "same":
            if self.stride != (1, 1) or not all(size % 2 for size in self.span):
                got = f"a stride of {_shown(self.stride)} and a span of {_shown(self.span)}"
                raise SnnError(f"Conv2d(padding='same') needs a stride of 1 and a kernel of odd span, got {got}")
            padding = [size // 2 for size in self.span]
        object.__setattr__(self, "padding", _pair(padding, "Conv2d(padding=)", low=0))
        object.__setattr__(self, "groups", whole_number(self.groups, "Conv2d(groups=)"))

    def __repr__(self) -> str:
        defaults = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)}
        changed = [f"{key}={_shown(vars(self)[key])}" for key, value in defaults.items() if vars(self)[key] != value]
        changed += [f"groups={self.groups}"] * (self.groups > 1)
        return f"Conv2d({', '.join([_shown(self.kernel_size), *changed])})"

    @property
    def span(self) -> Pair:
        """The height and the width that the dilated kernel covers."""
        height, width = (gap * (size - 1) + 1 for size, gap in zip(self.kernel_size, self.dilation, strict=True))
        return height, width


@dataclass(frozen=True, eq=False)
class Convolution(Connectivity, stored_as="Convolution"):
    """A `Conv2d` between two shapes. The weight is a kernel, [out, in / groups, height, width]."""

    window: Conv2d
    source_shape: CellShape
    out_shape: CellShape
    skip_autapses: bool = False
    """The tap through which a cell would reach itself counts as zero."""

    weight_axes: ClassVar[str] = "as [out, in / groups, height, width]"

    def check(self, what: str) -> None:
        window, source, target = self.window, self.source_shape, self.out_shape
        height, width = _places(source, window.span, window.stride, window.padding, repr(window), what)
        if len(target) != 3 or target[1:] != (height, width):
            raise SnnError(
                f"{what}: {window!r} on a source of shape {source} needs a target of shape "
                f"({target[0] if len(target) == 3 else 'channels'}, {height}, {width}), got {target}"
            )
        if source[0] % window.groups or target[0] % window.groups:
            channels = f"{source[0]} and {target[0]}"
            raise SnnError(f"{what}: groups={window.groups} must divide the channels of both sides, got {channels}")
        if (self.sources, self.targets) != (math.prod(source), math.prod(target)):
            raise SnnError(f"{what}: the shapes {source} and {target} do not have its numbers of sources and targets")
        if self.skip_autapses and window.stride != (1, 1):
            raise SnnError(f"{what}: with a stride, no one tap joins each cell to itself; pass allow_autapses=True")
        check_size(f"the kernel of {what}", self.size())

    def describe(self) -> str:
        return repr(self.window)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_shape[0], self.source_shape[0] // self.window.groups, *self.window.kernel_size

    @cached_property
    def _own_tap(self) -> Pair | None:
        """The place in the kernel that reads a cell's own position, if it must be left out."""
        pairs = zip(self.window.padding, self.window.dilation, strict=True)
        (row, row_missed), (column, column_missed) = (divmod(margin, gap) for margin, gap in pairs)
        return (row, column) if self.skip_autapses and not row_missed and not column_missed else None

    @property
    def count(self) -> int:
        return math.prod(self.weight_shape) - (self.out_shape[0] if self._own_tap else 0)

    @property
    def mean_fan_in(self) -> float:
        return self.fan_in()

    def fan_in(self) -> int:
        """That of a cell whose window lies clear of the padding."""
        return max(1, self.count // self.out_shape[0])

    def draw(self, initializer: Initializer, generator: torch.Generator) -> Tensor:
        if isinstance(initializer, FromArray):
            return super().draw(initializer, generator)
        channels, *taps = self.weight_shape
        values = initializer.draw((math.prod(taps), channels), generator)  # an initialiser expects the sources first
        values = values.T.reshape(self.weight_shape).contiguous()
        return values / self.fan_in() if initializer.scaling == "fan_in" else values

    def zero_absent_(self, weight: Tensor) -> None:
        if self._own_tap:
            by_group = weight[:, :, self._own_tap[0], self._own_tap[1]].unflatten(0, (self.window.groups, -1))
            by_group.diagonal(dim1=1, dim2=2).zero_()

    def link_weight(self, weight: Tensor) -> Tensor:
        if self._own_tap:
            self.zero_absent_(present := torch.ones_like(weight))
            return weight * present
        return weight

    def without_autapses(self) -> Connectivity:
        return replace(self, skip_autapses=True)

    def to_dense(self, weight: Tensor) -> Tensor:
        floats = self.sources * (self.sources + self.targets)
        check_size(f"a dense matrix of {self.describe()}", weight.itemsize * floats)
        each_source = torch.eye(self.sources).to(weight).view(-1, *self.source_shape)
        window = self.window
        settings = window.stride, window.padding, window.dilation, window.groups
        return functional.conv2d(each_source, self.link_weight(weight), None, *settings).flatten(1)

    def rows(self) -> Rows:
        raise SnnError(f"the connections of {self.describe()} share one kernel, and are not listed one by one")

    def link_kind(self) -> kernels.LinkKind:
        window, (channels, height, width) = self.window, self.source_shape
        sizes = window.kernel_size, window.stride, window.padding, window.dilation, window.groups
        return kernels.Conv2d((channels, height, width), self.out_shape[0], *sizes)


@dataclass(frozen=True)
class Pooling(Stored, stored_as="Pooling"):
    """The "max", "sum" or "mean" of each window of each channel. Rows and columns that fill no window are dropped."""

    operation: str
    size: Pair
    stride: Pair

    @classmethod
    def checked(cls, operation: Any, size: Any, stride: Any, what: str) -> "Pooling":
        """From a user's keywords. Without a stride, the windows lie side by side."""
        if operation not in ("max", "sum", "mean"):
            raise SnnError(f"{what}: operation must be 'max', 'sum' or 'mean', got {operation!r}")
        size = _pair(size, f"the size of {what}")
        return cls(operation, size, size if stride is None else _pair(stride, f"the stride of {what}"))

    @property
    def area(self) -> int:
        return math.prod(self.size)

    def describe(self) -> str:
        stride = f", stride {_shown(self.stride)}" if self.stride != self.size else ""
        return f"{self.operation} pool {_shown(self.size)}{stride}"

    def out_shape(self, source: CellShape, what: str) -> CellShape:
        return source[0], *_places(source, self.size, self.stride, (0, 0), "the pooling window", what)

    def link_kind(self, source: CellShape) -> kernels.LinkKind:
        channels, height, width = source
        return kernels.Pool2d((channels, height, width), self.size, self.operation, self.stride)
