"""How wide rows are in memory, and the rounding that such sizes need."""

from torch import Tensor

LANES = 16
"""Rows are padded to a multiple of this many floats: one cache line, one CPU vector, one matrix tile."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(width: int) -> int:
    return ceil_div(width, LANES) * LANES


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << (n - 1).bit_length()


def unpadded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else x[..., :width]


def fill(target: Tensor, values: Tensor | None) -> None:
    """Copies `values`, with zeros for what they lack."""
    if values is None or values.shape[-1] < target.shape[-1]:
        target.zero_()
    if values is not None:
        unpadded(target, values.shape[-1]).copy_(values)
