"""The interface of a kind of link."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

Weight = Any
"""A tensor, or None for a kind that has no weight."""


class LinkKind(ABC):
    """A map, usually linear, from the values of a source to the drive of a group's cells.

    The methods work on rows. A row is one step of one sample, and any number of rows may come at once, in any order.
    They get float tensors on the run's device, which may be strided views, and must not change them.

    These methods are all that a kind needs. An engine that has a faster form lists it in its own `links` folder.
    """

    capturable: ClassVar[bool] = False
    """Whether the methods, and any fast forms, make the same calls whatever the values, and can be captured."""
    spread: int = 0
    """How many steps later than the link's delay its slowest connection is.

    If it is not 0, what a method reads across time has an axis of `spread + 1` taps after its rows. Tap `k` of `x` is
    the source `k` steps earlier. In `transpose`, tap `k` of `d_drive` is that gradient `k` steps later.
    """
    linear: bool = True
    """If not, the engines call `transpose_at` in place of `transpose`. Such a kind has no spread."""
    keeps_spikes: bool = False
    """Whether the product of zeros and ones is zeros and ones. A group that only relays it then emits spikes."""

    @abstractmethod
    def weight_shape(self, sources: int, cells: int) -> tuple[int, ...] | None:
        """The shape of the weight between a source and a group of these widths, or None if there is no weight."""

    def prepare(self, weight: Weight) -> Weight:
        """The weight as `product` and `transpose` get it. This runs once a call, rather than once a step."""
        return weight

    @abstractmethod
    def product(self, x: Tensor, weight: Weight) -> Tensor:
        """The (rows, cells) drive from (rows, sources) values. A single column is broadcast to all cells."""

    @abstractmethod
    def transpose(self, d_drive: Tensor, weight: Weight) -> Tensor:
        """The (rows, sources) gradient of `x`, from the (rows, cells) gradient of the drive."""

    def transpose_at(self, x: Tensor, d_drive: Tensor, weight: Weight) -> Tensor:
        """`transpose` for a kind that is not `linear`, whose derivative depends on the `x` that the product got."""
        return self.transpose(d_drive, weight)

    @abstractmethod
    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Weight) -> Tensor:
        """The gradient of the weight, summed over the rows. Here `weight` is as it was given, not as prepared."""
