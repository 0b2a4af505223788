"""Views a (time, batch, ...) tensor as the (time, rows, width) that a scan takes, without moving its values.

Cells that are not connected can run in any order, and in rows of any width. So the axes stay in the order that they
have in memory, such as channels last, and a large sample is cut into short rows. A row's state then stays in the
processor's cache for all steps, and threads can share a small batch.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from snn.kernels.fused.padding import LANES

_LEAST_WIDTH = 512  # shorter rows spend more time on their addresses than they save


class Rows(NamedTuple):
    """One way to lay out a layer's cells as rows."""

    shape: tuple[int, ...]
    """Of the cells: the axes after time and batch."""
    order: tuple[int, ...]
    """Those axes, from the outermost in memory to the innermost."""
    width: int

    @classmethod
    def of(cls, x: Tensor, constants: Iterable[tuple[int, ...]], *, cut: bool) -> "Rows":
        """The rows of `x`. `constants` are the aligned shapes of its cells' constants, which every row must share."""
        shape, strides = tuple(x.shape[2:]), x.stride()[2:]
        axes = range(len(shape))
        order = tuple(sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes)
        whole = cls(shape, order, math.prod(shape))
        # A step whose samples lie apart, as in a transposed batch-first tensor, can be viewed only as whole samples.
        if not cut or not whole._in_memory_order(x)[0].is_contiguous():
            return whole
        period = max((math.prod(whole._repeating(constant)) for constant in constants), default=1)
        return whole._replace(width=_width(whole.width, period))

    def fold(self, x: Tensor) -> Tensor:
        """(time, batch, *shape) as (time, rows, width)."""
        return self._in_memory_order(x).reshape(len(x), -1, self.width)

    def unfold(self, rows: Tensor) -> Tensor:
        """The inverse of `fold`."""
        x = rows.reshape(len(rows), -1, *(self.shape[axis] for axis in self.order))
        return x.permute(0, 1, *(2 + self.order.index(axis) for axis in range(len(self.shape))))

    def spread(self, constant: Tensor) -> Tensor:
        """A constant of an aligned shape, as one number or as a value for each cell of a row."""
        if constant.numel() == 1:
            return constant.reshape(())
        pattern = constant.permute(self.order).expand(self._repeating(constant.shape)).flatten()
        return pattern.repeat(self.width // len(pattern))

    def _in_memory_order(self, x: Tensor) -> Tensor:
        return x.permute(0, 1, *(2 + axis for axis in self.order))

    def _repeating(self, constant: tuple[int, ...]) -> list[int]:
        """The block of cells after which a constant's values repeat, in memory order."""
        first = next((i for i, axis in enumerate(self.order) if constant[axis] > 1), len(self.order))
        return [1 if i < first else self.shape[axis] for i, axis in enumerate(self.order)]


@cache
def _width(cells: int, period: int) -> int:
    """The shortest good row that divides the cells and holds whole periods. A row of whole vectors needs no padding."""
    count = cells // period
    divisors = {d for k in range(1, math.isqrt(count) + 1) if count % k == 0 for d in (k, count // k)}
    widths = [period * d for d in divisors if period * d >= _LEAST_WIDTH]
    return min(widths, key=lambda width: (width % LANES != 0, width), default=cells)
